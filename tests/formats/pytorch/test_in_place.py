"""Writes, views and second calls are results too, and a fault that needs them gets a reproducer."""

import pytest
import torch

import bringup
from tests.formats.pytorch.test_planted_fx import script_status
from tests.support import in_place, planted_fx
from tests.support.command import bringup as command

pytestmark = pytest.mark.toolchain


def bare(fault):
    return {op.removeprefix("aten.").partition(".")[0] for op in fault.ops}


@pytest.mark.parametrize("name", in_place.CASES)
def test_a_fault_in_writes_or_views_is_narrowed_to_its_calls(tmp_path, name):
    program, backend, ops = in_place.CASES[name]
    result = bringup.diagnose(program, bringup.Fx(backend), tmp_path)
    assert ([bare(fault) for fault in result.faults], result.doubts) == ([ops], ())
    if isinstance(program[0], torch.nn.Module):
        assert result.faults[0].source.startswith(in_place.__file__)
    if name in ("buffer not updated", "output shares no memory"):
        assert script_status(result.faults[0].reproducer) == 1


@pytest.mark.parametrize("name", ["list half done", "stale second call", "write to a slice lost"])
def test_the_same_programs_pass_on_a_sound_backend(name):
    assert bringup.check(in_place.CASES[name][0], "fx:aot_eager").verdict == "pass"


def test_a_wrong_value_and_a_lost_write_are_two_faults(tmp_path):
    def both(module, inputs):
        return in_place.replacing("add_", in_place.on_a_copy)(planted_fx.wrong_tanh(module, inputs), inputs)

    result = bringup.diagnose(in_place.CASES["input not updated"][0], bringup.Fx(both), tmp_path)
    assert [bare(fault) for fault in result.faults] == [{"tanh"}, {"add_"}]


def test_a_foreach_call_can_be_cut_round(tmp_path):
    def program(x):
        y = x.cos()
        torch._foreach_add_([y], [x.flip(0)])
        return torch._foreach_mul([y, x], 2)[0].tanh()

    result = bringup.diagnose((program, torch.randn(3, 4)), planted_fx.backend("wrong_tanh"), tmp_path)
    assert ([bare(fault) for fault in result.faults], result.doubts) == ([{"tanh"}], ())


def test_inductor_reading_what_it_writes_has_a_reproducer_and_a_stage(tmp_path):
    def program(x):
        torch._foreach_add_([x], [x.flip(0)])
        return x.relu()

    (fault,) = bringup.diagnose((program, torch.randn(6, 8)), "inductor", tmp_path).faults
    assert bare(fault) == {"flip", "_foreach_add_"} and fault.passes
    assert script_status(fault.reproducer) == 1


@pytest.mark.parametrize("variable", ["TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"])
def test_a_backend_that_dynamo_would_not_call_is_an_error(variable):
    done = command("check", "examples/classifier.py:build", "-b", "fx:aot_eager", env={variable: "1"})
    assert done.status == 2 and variable in done.err


def test_a_program_that_dynamo_leaves_to_eager_has_not_passed():
    module = torch.nn.LSTM(2, 2)
    result = bringup.check((module, torch.randn(3, 2)), "fx:eager")
    assert result.verdict == "undecided" and any("compiled nothing" in note for note in result.notes)


def test_an_edited_file_is_read_anew(tmp_path):
    file = tmp_path / "model.py"
    for call, verdict in (("sinh", "pass"), ("tanh", "fail")):
        file.write_text(f"import torch\ndef build(): return (lambda x: x.{call}()), torch.ones(2)\n")
        assert bringup.check(f"{file}:build", planted_fx.backend("wrong_tanh")).verdict == verdict


def test_errors_that_only_add_up_in_a_program_are_drift(tmp_path):
    def program(x):
        return x.neg().neg_().neg().neg_().neg()

    def each_a_little_high(module, inputs):
        return in_place.replacing("neg", lambda call, x: call(x) * 1.00009)(module, inputs)

    result = bringup.diagnose((program, torch.ones(4)), bringup.Fx(each_a_little_high), tmp_path)
    assert (result.verdict, result.faults) == ("drift", ())
