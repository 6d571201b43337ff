"""Choosing and configuring backends, and that their adapters invent no fault."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import bringup
from bringup.backends.registry import resolve
from tests.support import planted
from tests.support.command import bringup as command
from tests.support.models import chain, saved, text_model
from tests.support.real_faults import real_fault

TYPES = "float double float16 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()


@pytest.mark.parametrize("backend", ["ort", "tvm", "iree", "openvino"])
def test_every_dtype_goes_in_and_comes_out(backend):
    inputs = ", ".join(f"{kind}[2,2] {kind}_in, {kind} {kind}_one" for kind in TYPES)
    outputs = ", ".join(f"{kind}[2,2] {kind}_out, {kind} {kind}_same" for kind in TYPES)
    body = " ".join(f"{k}_out = Transpose({k}_in) {k}_same = Identity({k}_one)" for k in TYPES)
    model = text_model(
        f"g (float[3] unused, {inputs}) => ({outputs}, int64[2] shape) {{ {body} shape = Shape(float_in) }}"
    )
    feeds = {"unused": np.zeros(3, np.float32)}
    for kind in TYPES:
        dtype = np.dtype("float32" if kind == "float" else kind)
        # The top bit shows a lost sign. OpenVINO holds wider integers in 32 signed bits.
        top = np.iinfo(dtype).max if dtype.kind in "iu" else 1.5
        top = min(top, 2**31 - 1) if backend == "openvino" else top
        feeds |= {f"{kind}_in": np.array([[0, top], [1, 0]], dtype), f"{kind}_one": np.array(top, dtype)}
    (sample,) = bringup.check(model, backend, inputs=feeds).samples
    assert (sample.kind, sample.message, len(sample.outputs)) == (None, "", 2 * len(TYPES) + 1)


@pytest.mark.parametrize("backend", ["ort", "tvm", "openvino"])
def test_bfloat16_goes_in_and_comes_out(backend):
    model = text_model(
        "g (bfloat16[4] a, float[4] b) => (float[4] x, bfloat16[4] y) "
        "{ x = Cast<to=1>(a) y = Cast<to=16>(b) }"
    )
    assert bringup.check(model, backend).verdict == "pass"


@pytest.mark.parametrize(
    "backend", ["tvm:target=llvm,pipeline=zero", "iree:device=local-sync,opset=18", "openvino:device=CPU"]
)
def test_options_are_taken(backend):
    result = bringup.check(chain("Tanh", "Neg"), backend)
    assert (result.verdict, result.backend) == ("pass", backend)


def test_an_option_reaches_the_compiler():
    fault = real_fault("ort_transpose_matvec")
    verdicts = [bringup.check(fault.model, backend).verdict for backend in ("ort", "ort:level=none")]
    assert verdicts == ["fail", "pass"]


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("tmv", "Did you mean 'tvm'"),
        ("ort:levle=all", "Did you mean 'level'"),
        ("ort:level", "key=value"),
        ("ort:provider=TvmExecutionProvider", "silently fall back"),
        ("ort:provider=azure", "would fall back to the CPU"),
        ("openvino:device=ABACUS", "Its devices are"),
        ("iree:device=abacus", "Its devices are"),
        ("tvm:pipeline=abacus", "TVM refuses"),
        ("missing.py:run", "does not exist"),
        (planted.backend("absent"), "has no function 'absent'"),
        ("cmd:no-such-tool {model} {inputs} {outputs}", "not a program"),
        ("cmd:true", "placeholders"),
    ],
)
def test_a_backend_that_cannot_work_is_bad_input_and_not_a_fault(backend, message):
    with pytest.raises(bringup.BackendError, match=message):
        bringup.check(chain("Tanh"), backend)


@pytest.mark.toolchain
def test_any_backend_can_be_the_reference(tmp_path):
    result = bringup.diagnose(chain("Neg", "Tanh", "Sin"), planted.wrong_tanh, tmp_path, reference="openvino")
    assert (result.reference, [fault.nodes for fault in result.faults]) == ("openvino", [("tanh1",)])


def test_a_command_is_a_backend(tmp_path):
    line = f"cmd:{sys.executable} {planted.__file__} wrong_tanh {{model}} {{inputs}} {{outputs}}"
    (fault,) = bringup.diagnose(chain("Neg", "Tanh"), line, tmp_path).faults
    assert (fault.kind, fault.nodes) == ("wrong-value", ("tanh1",))


@pytest.mark.toolchain
def test_an_entry_point_is_a_backend(tmp_path):
    info = tmp_path / "npu-1.2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: npu\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text("[bringup.backends]\nnpu = npu_plugin:wrong_tanh\n")
    with open(planted.__file__) as source:
        (tmp_path / "npu_plugin.py").write_text(source.read())
    env = {"PYTHONPATH": str(tmp_path)}
    listed = {
        info["name"]: info["version"] for info in command("backends", "--json", env=env).json["backends"]
    }
    assert listed["npu"] == "1.2"
    assert listed["tvm"].startswith("0.")
    assert command("check", saved(chain("Tanh"), tmp_path), "-b", "npu", env=env).status == 1


@pytest.mark.parametrize(
    "spec",
    [
        "ort",
        "reference",
        "qnn",
        "tvm",
        "iree",
        "openvino",
        planted.backend("healthy"),
        "cmd:true {model} {outputs}",
        "tvm:pipeline=tuned",
    ],
)
def test_a_backends_script_uses_no_name_that_it_lacks(spec):
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "-"]
    done = subprocess.run(lint, input=resolve(spec).script(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("backend", ["ort", "openvino"])
def test_four_bit_integers_go_in_and_come_out(backend):
    body = "{ x = Cast<to=1>(a) y = Cast<to=22>(b) }"
    model = text_model(f"g (int4[5] a, float[5] b) => (float[5] x, int4[5] y) {body}", 23)
    values = np.array([-8, -1, 0, 3, 7])
    with bringup.Session(model, backend) as session:
        outputs = session.run(values.astype(ml_dtypes.int4), values.astype(np.float32))
    assert [array.astype(int).tolist() for array in outputs.values()] == [values.tolist()] * 2
    assert outputs["y"].dtype == ml_dtypes.int4


@pytest.mark.toolchain
def test_a_constant_that_cannot_be_imported_is_one_fault_that_says_so(tmp_path):
    body = "{ s = Constant<value_ints=[6]>() r = Reshape(x, s) a = Constant<value_ints=[0]>() "
    body += "y = Unsqueeze(r, a) }"
    (fault,) = bringup.diagnose(
        text_model(f"g (float[6] x) => (float[1,6] y) {body}"), "tvm", tmp_path
    ).faults
    assert "raised at the Constant node" in fault.message and len(fault.also_at) == 1
