"""A written model takes what the original took, and says the same about it."""

import numpy as np
import onnx
import onnxruntime
import pytest

import bringup
from bringup import graph
from tests.support import planted
from tests.support.models import text_model

X = np.float32([[1, -2], [3, 0.5]])
DEFAULTS = """g (float[2,2] x, float[2] gain, int64[2] sizes, bool c, float spare)
    => (float[?,?] y, int64[2] s)
    <float[2] gain = {2, 3}, int64[2] sizes = {1, 4}, float spare = {1}, float two = {2}> {
    four = Mul(two, two)  k = Mul(gain, four)
    b = If(c) <then_branch = t () => (float[2] p) { p = Neg(gain) },
               else_branch = e () => (float[2] q) { q = Abs(gain) }>
    [sum] z = Sum(x, k, b)  y = Reshape(z, sizes)  s = Shape(y) }"""


def assert_same_when_overridden(original, path):
    feeds = {"x": X, "c": np.array(True), "gain": np.float32([5, 7]), "sizes": np.int64([4, 1])}
    assert onnx.load(path).graph.input == original.graph.input
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = (onnxruntime.InferenceSession(one, options) for one in (path, original.SerializeToString()))
    for actual, expected in zip(*(session.run(None, feeds) for session in sessions), strict=True):
        np.testing.assert_allclose(actual, expected, strict=True)


def test_rewrite_folds_constants_and_no_default(tmp_path):
    model = text_model(DEFAULTS)
    result = bringup.rewrite(model, output=tmp_path / "out.onnx")
    assert len(result.fired) == 1 and "'gain'" in result.notes[0]
    assert_same_when_overridden(model, tmp_path / "out.onnx")


def test_repair_keeps_inputs_with_defaults(tmp_path):
    def lacks_pow(path, feeds):
        if any(node.op_type == "Pow" for node in onnx.load(path).graph.node):
            raise NotImplementedError("Pow is not supported")
        return planted.healthy(path, feeds)

    text = "g (float[2,2] x, float n) => (float[2,2] y) <float n = {2}> { y = Pow(x, n) }"
    result = bringup.repair(text_model(text), lacks_pow, tmp_path / "out")
    written = [onnx.load(path).graph for path in (tmp_path / "out").glob("repaired.onnx")]
    assert all([info.name for info in one.input] == ["x", "n"] for one in written)
    assert "pow-to-muls" not in repr(result)


def test_the_weights_of_an_old_model_stay_weights_at_another_opset():
    model = graph.from_text("""<ir_version: 3, opset_import: ["" : 8]>
        g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }""")
    assert [value.name for value in graph.convert_opset(model, 17).graph.inputs] == ["x"]


@pytest.mark.parametrize(
    "options", [{"opset": 21}, {"opset": 13, "dims": {"N": 2}}, {"shapes": {"x": [2, 3]}}]
)
def test_convert_keeps_denotations(tmp_path, options):
    model = text_model("g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }")
    for info in (*model.graph.input, *model.graph.output):
        info.type.denotation = "IMAGE"
        info.type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
        info.metadata_props.add(key="unit", value="lux")
    bringup.convert(model, tmp_path / "out.onnx", **options)
    written = onnx.load(tmp_path / "out.onnx").graph
    for info in (*written.input, *written.output):
        axes = [dim.denotation for dim in info.type.tensor_type.shape.dim]
        assert (info.type.denotation, axes, len(info.metadata_props)) == ("IMAGE", ["DATA_BATCH", ""], 1)


@pytest.mark.parametrize(("given", "written"), [(6, 8), (8, 8), (9, 9), (10, 10)])
def test_offload_raises_the_ir_version_only_as_far_as_functions_need(tmp_path, given, written):
    model = text_model("g (float[2,2] x) => (float[2,2] y) { p = Relu(x) q = Add(p, x) y = Erf(q) }", 11)
    model.ir_version = given
    bringup.offload(model, "nnapi", output=tmp_path / "out.onnx")
    parts = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(parts, full_check=True)
    assert parts.ir_version == written
    assert {one.key for one in parts.functions[0].metadata_props} == {"bringup.target"}
    assert [info.name for info in parts.graph.value_info if "::" in info.name] == []
