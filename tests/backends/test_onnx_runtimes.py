"""QNN, tract and OpenCV, on faults that they really have."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import bringup
from bringup.backends.qnn import Qnn
from tests.support.models import saved, text_model
from tests.support.real_faults import bury, fault_in

FAULTS = {
    "tract": "g (float[2,5] x) => (float[2,5] y) { y = Celu<alpha = 3.0>(x) }",
    "opencv": """g (float[3,2] x) => (float[3,3] y) <float[2,3] w = {1,0,2,1,3,1}, float[3,1] b = {4,5,6}> {
        p = MatMul(x, w)  y = Add(p, b) }""",
    "qnn": """g (float[1,1,5,5] x) => (float[1,1,3,3] y) {
        y = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x) }""",
}
DYNAMIC = "g (float[n,4] x) => (float[n,4] y) { a = Tanh(x)  y = Add(a, x) }"


def quantised(op):
    """Return Add, then `op`, then Add, in QDQ form. The input's DequantizeLinear has two readers."""
    return text_model(f"""
    g (float[4,8] x) => (float[4,8] y) <float s = {{0.03}}, uint8 z = {{128}}> {{
        xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)
        [first] a = Add(xd, xd)  aq = QuantizeLinear(a, s, z)  ad = DequantizeLinear(aq, s, z)
        [middle] b = {op}(ad)  bq = QuantizeLinear(b, s, z)  bd = DequantizeLinear(bq, s, z)
        [last] c = Add(bd, xd)  cq = QuantizeLinear(c, s, z)  y = DequantizeLinear(cq, s, z)
    }}""")


@pytest.mark.parametrize("backend", FAULTS)
def test_a_buried_fault_is_found_alone_and_repaired(backend, tmp_path):
    (path := tmp_path / "fault.onnxtxt").write_text(
        f'<ir_version: 9, opset_import: ["" : 18]>\n{FAULTS[backend]}'
    )
    real = fault_in(path)
    model, feeds = bury([real], size=25)
    result = bringup.repair(model, backend, tmp_path / "out", inputs=feeds)
    (fault,) = result.faults
    assert (set(fault.nodes), result.verdict, result.fallback_nodes) == (real.nodes, "repaired", ())
    assert "bringup" not in (fault.reproducer / "repro.py").read_text().replace("bringup-", "")
    done = subprocess.run([sys.executable, "repro.py"], cwd=fault.reproducer, capture_output=True, text=True)
    assert done.returncode == 1 and "values differ" in done.stdout


@pytest.mark.parametrize("backend", ["tract", "opencv"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 4)])
def test_an_adapter_passes_each_type_through_unchanged(backend, shape, tmp_path):
    for dtype in map(np.dtype, "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8 ?".split()):
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
        kind += str(list(shape)) if shape else ""
        path = saved(text_model(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}"), tmp_path)
        x = np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)
        (y,) = bringup.open_backend(backend).compile(path)({"x": x})
        np.testing.assert_array_equal(y, x, strict=True)


@pytest.mark.toolchain
def test_qnn_says_how_to_fix_dynamic_dimensions_and_then_fixes_them():
    with pytest.raises(bringup.UsageError, match="Give --dim n=N"):
        bringup.check(text_model(DYNAMIC), "qnn")
    result = bringup.check(text_model(DYNAMIC), "qnn", dims={"n": 3})
    assert result.verdict == "pass" and "this is about x[3,4]" in " ".join(result.notes)
    with pytest.raises(bringup.UsageError, match="Pad them"):
        bringup.check(text_model(DYNAMIC), "qnn", inputs=[{"x": np.ones((n, 4), "f4")} for n in (1, 2)])


@pytest.mark.toolchain
def test_qnn_saves_a_context_binary_and_computes_in_float16(tmp_path):
    x = np.random.default_rng(0).standard_normal((3, 4)).astype("f4")
    made = bringup.compile(text_model(DYNAMIC), "qnn", tmp_path / "artifact", dims={"n": 3})
    assert list(made.path.rglob("*.bin"))
    error = abs(bringup.run(made.path, inputs={"x": x}).outputs["y"] - (np.tanh(x) + x)).max()
    assert 1e-5 < error < 1e-2


@pytest.mark.toolchain
def test_a_plugin_provider_can_be_named_by_its_library():
    import onnxruntime_qnn

    spec = f"ort:provider=QNNExecutionProvider,library={onnxruntime_qnn.get_library_path()},backend_type=htp"
    assert bringup.check(text_model(DYNAMIC), spec, dims={"n": 2}).verdict == "pass"
    with pytest.raises(bringup.BackendError, match="neither a file nor the package"):
        bringup.check(text_model(DYNAMIC), "ort:provider=npu,library=no_such_thing")


@pytest.mark.toolchain
def test_a_declined_quantised_operator_is_blamed_without_its_quantisers(tmp_path):
    (fault,) = bringup.diagnose(quantised("Erf"), "qnn", tmp_path).faults
    assert (fault.kind, fault.nodes) == ("unsupported", ("middle",))
    ops = [node.op_type for node in onnx.load(fault.reproducer / "model.onnx").graph.node]
    assert ops == ["DequantizeLinear", "Erf", "QuantizeLinear"]


@pytest.mark.toolchain
def test_fixed_point_arithmetic_is_no_fault(tmp_path):
    assert bringup.diagnose(quantised("Tanh"), "qnn", tmp_path).verdict in ("pass", "drift")


class SigmoidForTanh(Qnn):
    def compile(self, path):
        model = onnx.load(path)
        for node in model.graph.node:
            node.op_type = node.op_type.replace("Tanh", "Sigmoid")
        onnx.save(model, changed := path.with_suffix(".changed.onnx"))
        return super().compile(changed)

    script = bringup.Backend.script


@pytest.mark.toolchain
def test_a_wrong_integer_kernel_is_still_found(tmp_path):
    (fault,) = bringup.diagnose(quantised("Tanh"), SigmoidForTanh(), tmp_path).faults
    assert (fault.kind, fault.nodes) == ("wrong-value", ("middle",))


@pytest.mark.toolchain
def test_offload_asks_qnn_and_keeps_the_rewrite_that_it_then_takes(tmp_path):
    model = text_model(
        """g (float[4,4] x) => (float[4,4] y) {
        a = Tanh(x)  [celu] b = Celu(a)  c = Add(b, a)  [det] d = Det(c)  y = Add(d, c) }""",
        opset=18,
    )
    exact, flexible = bringup.offload(model, backends="qnn", match=["exact", "flexible"]).results
    assert [one.node for one in exact.rejected] == ["celu", "det"]
    assert (exact.invocations, exact.host_invocations, exact.partitions) == (3, 2, 3)
    assert [one.node for one in flexible.rejected] == ["det"] and flexible.rewrites
    assert (flexible.offloaded_ops, flexible.partitions, flexible.blockers[0].op) == (4, 2, "Det")


@pytest.mark.toolchain
def test_offload_asks_openvino():
    model = text_model("g (float[3,3] x) => (float y) { a = Relu(x)  [det] d = Det(a)  y = Neg(d) }")
    (row,) = bringup.offload(model, backends="openvino", match="exact").results
    assert ([one.node for one in row.rejected], row.partitions) == (["det"], 2)


def test_offload_refuses_a_backend_that_has_no_accelerator():
    with pytest.raises(bringup.BackendError, match="does not say which nodes"):
        bringup.offload(text_model(DYNAMIC), backends="ort")


@pytest.mark.toolchain
def test_tract_gives_sizes_as_int64():
    model = text_model("g (float[2,4] x) => (int64[2] s, int64[2,4] y) { s = Shape(x)  y = Cast<to = 7>(x) }")
    assert bringup.check(model, "tract").verdict == "pass"


@pytest.mark.toolchain
def test_opencv_is_found_in_another_python():
    assert (
        bringup.check(text_model(DYNAMIC), f"opencv:python={sys.executable}", dims={"n": 2}).verdict == "pass"
    )


@pytest.mark.toolchain
def test_a_provider_is_looked_for_and_asked_in_the_other_python():
    assert bringup.open_backend(f"ort:provider=npu,python={sys.executable}").script()  # This asks no build.
    with pytest.raises(bringup.BackendError, match="has no provider 'npu'"):
        bringup.check(text_model(DYNAMIC), f"ort:provider=npu,python={sys.executable}")
    model = text_model("g (float[3,3] x) => (float y) { a = Relu(x)  [det] y = Det(a) }")
    (row,) = bringup.offload(model, backends=f"qnn:python={sys.executable}", match="exact").results
    assert [one.node for one in row.rejected] == ["det"]


@pytest.mark.toolchain
def test_openvino_refuses_a_precision_behind_auto_as_it_does_on_the_device():
    def is_refused(device):
        try:
            bringup.check(text_model(DYNAMIC), f"openvino:device={device},precision=f16")
        except bringup.BackendError:
            return True
        return False

    assert is_refused("AUTO:CPU") == is_refused("CPU")


@pytest.mark.toolchain
def test_tvm_does_not_save_what_it_cannot_load(tmp_path):
    model = text_model(
        "g (float[2,3] x) => (float[2,3] y) <float[2,0] e = {}> { s = Sin(e)  y = Concat<axis = 1>(x, s) }"
    )
    with pytest.raises(bringup.RunError, match="cannot load what it saves"):
        bringup.compile(model, "tvm", tmp_path / "artifact")
