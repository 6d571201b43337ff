"""Faults planted in FX backends come out as exactly their calls, with their lines of Python."""

import linecache
import subprocess
import sys

import pytest

import bringup
from tests.support import planted, planted_fx, torch_models
from tests.support.command import bringup as command

pytestmark = pytest.mark.toolchain

CONV, NORM = "aten.conv2d.default", "aten.batch_norm.default"
LINEAR, GELU = "aten.linear.default", "aten.gelu.default"


def line_at(source):
    file, _, number = source.rpartition(":")
    assert file == torch_models.__file__
    return linecache.getline(file, int(number))


def script_status(folder):
    code = "import runpy, sys; sys.modules['bringup'] = None; runpy.run_path('repro.py', None, '__main__')"
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True).returncode


@pytest.mark.parametrize(
    ("model", "fault", "kind", "ops"),
    [
        ("resnet18", "wrong_value", "wrong-value", (CONV,)),
        ("resnet18", "compile_error", "compile-error", (CONV,)),
        ("resnet18", "crash", "crash", (CONV,)),
        ("resnet18", "fusion", "wrong-value", (CONV, NORM)),
        ("transformer", "wrong_value", "wrong-value", (LINEAR,)),
        ("transformer", "compile_error", "compile-error", (LINEAR,)),
        ("transformer", "crash", "crash", (LINEAR,)),
        ("transformer", "fusion", "wrong-value", (LINEAR, GELU)),
    ],
)
def test_a_planted_fault_is_narrowed_to_its_calls(tmp_path, model, fault, kind, ops):
    result = bringup.diagnose(getattr(torch_models, model)(), planted_fx.backend(fault), tmp_path)
    (found,) = result.faults
    assert (found.kind, found.ops, found.also_at, result.doubts) == (kind, ops, (), ())
    module, call = ("layer3.0.conv1", "self.conv1(x)") if model == "resnet18" else ("widen", "self.widen(")
    assert found.module == module
    assert call in line_at(found.source)
    if fault == "wrong_value":
        assert found.probes_to_locate <= 10
        assert script_status(found.reproducer) == 1


def test_two_faults_are_both_found_and_the_summary_shows_their_lines(tmp_path):
    model = f"{torch_models.__file__}:transformer"
    done = command("diagnose", model, "-b", planted_fx.backend("two_faults"), "-o", tmp_path)
    assert (done.status, "2 faults" in done.out) == (1, True)
    assert "scores.softmax(-1)" in done.out and "wide = self.widen(" in done.out


def test_a_graph_module_keeps_its_own_nodes(tmp_path):
    result = bringup.diagnose(torch_models.traced_resnet18(), planted_fx.backend("fusion"), tmp_path)
    assert [fault.nodes for fault in result.faults] == [("layer3_0_conv1", "layer3_0_bn1")]


def test_a_fault_through_onnx_has_its_line_too(tmp_path):
    (fault,) = bringup.diagnose(torch_models.tanh_in_the_middle(), planted.wrong_tanh, tmp_path).faults
    assert (fault.ops, fault.module) == (("Tanh",), "inner.1")
    assert "self.inner(x)" in line_at(fault.source)
    assert torch_models.__file__.encode() not in (fault.reproducer / "model.onnx").read_bytes()
