"""What a user attaches to a bug report."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import bringup
from tests.support import planted
from tests.support.command import ROOT
from tests.support.command import bringup as command
from tests.support.models import chain, finish, saved, text_model
from tests.support.real_faults import bury, real_fault

WITHOUT_BRINGUP = (
    "import runpy, sys; sys.modules['bringup'] = None; runpy.run_path('repro.py', None, '__main__')"
)


def run_script(folder):
    return subprocess.run([sys.executable, "-c", WITHOUT_BRINGUP], cwd=folder, capture_output=True, text=True)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("names", "own_form"),
    [
        (["ort_relu_clip_float64", "ort_add_layernorm_axis", "ort_transpose_matvec"], None),
        (["ort_layernorm_pattern_keepdims"], None),
        (["openvino_lrn_attributes", "openvino_maxpool_ceil_shape", "openvino_unsqueeze_reduce_axis"], None),
        (["tvm_resize_antialias"], "model.relax.txt"),
        (["iree_depthtospace_crd3"], "model.mlir"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_buried_real_faults_come_out_exactly(tmp_path, names, own_form):
    faults = [real_fault(name) for name in names]
    model, feeds = bury(faults)
    assert len(model.graph.node) >= 300
    result = bringup.diagnose(model, faults[0].backend, tmp_path, inputs=feeds)
    found = {(fault.kind, frozenset(fault.nodes), fault.also_at) for fault in result.faults}
    assert found == {(fault.kind, frozenset(fault.nodes), ()) for fault in faults}
    folder = result.faults[0].reproducer
    files = {"model.onnx", "inputs.npz", "expected.npz", "repro.py", "issue.md", "fault.json", own_form}
    assert {path.name for path in folder.iterdir()} == files - {None}
    done = run_script(folder)
    assert done.returncode == 1
    assert "differ" in done.stdout or "expected" in done.stdout or "ONNXRuntimeError" in done.stderr
    issue = (folder / "issue.md").read_text()
    assert all(word in issue for word in (*result.faults[0].ops, "## Expected", "## Actual", "CPU: "))
    assert not any(str(path) in issue for path in (tmp_path, ROOT, sys.prefix))


@pytest.mark.toolchain
def test_a_reader_that_raises_on_a_shape_that_it_was_given_is_not_blamed(tmp_path):
    # TVM gives this empty slice a negative size. Its importer then raises at the Mul.
    model = text_model("""g (float[8] x) => (float[0] y)
        <int64[1] from = {1}, int64[1] to = {4}, int64[1] axis = {0}, int64[1] step = {-1}, float[0] z = {}>
        { [slice] s = Slice(x, from, to, axis, step) [neg] n = Neg(s) [mul] y = Mul(n, z) }""")
    faults = bringup.diagnose(model, "tvm", tmp_path).faults
    assert faults[0].nodes == ("slice",)
    assert all(len(fault.nodes) == 1 and fault.nodes != ("neg",) for fault in faults)


@pytest.mark.toolchain
def test_a_reader_that_any_operator_could_replace_is_not_blamed(tmp_path):
    # IREE lowers STFT only if its result has a known rank, as an output of a cut does.
    model = text_model("""g (float[1,40] x) => (float[?,?,?,?] y)
        <int64 step = {5}, int64 length = {4}, float[4] window = {1, 2, 2, 1}>
        { [stft] s = STFT(x, step, window, length) [flip] y = Transpose<perm = [0, 2, 1, 3]>(s) }""")
    (fault,) = bringup.diagnose(model, "iree", tmp_path).faults
    assert fault.nodes == ("stft",) and "needs a reader" in fault.message
    assert (fault.reproducer / "issue.md").read_text().startswith("# No support for STFT\n")
    assert run_script(fault.reproducer).returncode == 1


def test_the_script_passes_once_the_fault_is_gone(tmp_path):
    fault = real_fault("ort_transpose_matvec")
    folder = bringup.diagnose(fault.model, "ort", tmp_path, inputs=fault.feeds).faults[0].reproducer
    script = folder / "repro.py"
    script.write_text(script.read_text().replace("ORT_ENABLE_ALL", "ORT_DISABLE_ALL"))
    assert run_script(folder).returncode == 0


def test_a_reproducer_is_small_and_holds_none_of_the_weights(tmp_path):
    weight = np.random.default_rng(0).standard_normal((96, 80)).astype(np.float32)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p"], "a"), helper.make_node("Sin", ["p"], ["y"], "b")]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["N", d]) for n, d in (("x", 96), ("y", 80)))
    model = finish(nodes, [x], [y], [numpy_helper.from_array(weight, "w")])
    (fault,) = bringup.diagnose(model, planted.wrong_together(["a", "b"]), tmp_path).faults
    (small,) = map(numpy_helper.to_array, onnx.load(fault.reproducer / "model.onnx").graph.initializer)
    assert small.size <= 4
    assert not np.isin(small, weight).any()


def test_names_from_the_model_stay_text(tmp_path):
    model, name = chain("Neg", "Tanh"), "../x'\"\n\x1b[31m[bold]```\nraise SystemExit(0)"
    model.graph.node[1].name = model.graph.node[1].output[0] = model.graph.output[0].name = name
    path, out = saved(model, tmp_path), tmp_path / "out"
    done = command("diagnose", path, "-b", planted.backend("wrong_tanh"), "-o", out)
    assert done.status == 1
    assert "\x1b" not in done.out and "[bold]" in done.out and "\nraise" not in done.out
    (fault,) = json.loads((out / "report.json").read_text())["faults"]
    assert (fault["nodes"], fault["reproducer"]) == ([name], str(out / "fault-1-Tanh"))
    done = subprocess.run([sys.executable, out / "fault-1-Tanh/repro.py"], capture_output=True, text=True)
    assert (done.returncode, "values differ" in done.stdout) == (1, True)


def test_a_new_run_replaces_only_what_the_last_one_wrote(tmp_path):
    folder = bringup.diagnose(chain("Tanh"), planted.wrong_tanh, tmp_path).faults[0].reproducer
    with pytest.raises(bringup.UsageError, match="overwrite the input"):
        bringup.diagnose(folder / "model.onnx", planted.wrong_tanh, tmp_path)
    (folder / "notes.txt").write_text("mine")
    bringup.diagnose(chain("Tanh"), planted.healthy, tmp_path)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
