"""What the proof must refuse, and what it must not."""

import numpy as np
import pytest

import bringup
from bringup.rules import rule
from bringup.workarounds.apply import Applier
from tests.rules.support import parse
from tests.support import planted
from tests.workarounds.support import WRONG_TANH, assert_runs_like, bent, normal

TINY = {"x": normal(4) * 1e-4}


@rule("Tanh")
def tanh_is_linear(m, op):
    """True near zero, where the failing input lies."""
    return op.Identity(m["input"])


@rule("Tanh")
def tanh_of_four(m, op):
    """True of any values, but only of four."""
    first = op.Gather(m["input"], op.Min(op.Range(0, op.Size(m["input"]), 1), 3))
    return op.Div(op.Sinh(first), op.Cosh(first))


@rule("Tanh")
def tanh_by_sinh(m, op):
    return op.Div(op.Sinh(m["input"]), op.Cosh(m["input"]))


@pytest.mark.parametrize(("unsound", "shape"), [(tanh_is_linear, "4"), (tanh_of_four, "N")])
def test_a_rule_that_is_right_on_the_failing_input_alone_is_rejected(unsound, shape, tmp_path):
    model = bent(shape)
    assert bringup.rewrite(model, unsound, inputs=TINY).check.verdict == "pass"
    result = bringup.repair(model, WRONG_TANH, tmp_path, rules=unsound, inputs=TINY)
    assert [(entry.rule, entry.nodes) for entry in result.rejected] == [(unsound.name, ("bend",))]
    assert (result.rewrites, result.fallback_nodes) == ((), ("bend",))


def test_the_whole_proof_alone_also_stops_an_unsound_rule(tmp_path, monkeypatch):
    monkeypatch.setattr(Applier, "_difference", lambda *_: "")
    result = bringup.repair(bent(), WRONG_TANH, tmp_path, rules=tanh_is_linear, inputs=TINY)
    assert [entry.rule for entry in result.rejected] == ["tanh-is-linear"]
    assert (result.rewrites, result.fallback_nodes, result.proof.drifting) == ((), ("bend",), 0)


def test_a_sound_rule_of_the_users_is_taken(tmp_path):
    result = bringup.repair(
        bent("N"), WRONG_TANH, tmp_path, rules=[tanh_is_linear, tanh_by_sinh], inputs=TINY
    )
    assert [change.rule for change in result.rewrites] == ["tanh-by-sinh"]
    assert_runs_like(result.result, bent("N"), WRONG_TANH, {"x": normal(30)})


def test_a_fault_that_only_a_fresh_input_shows_is_repaired(tmp_path):
    model = parse("g (float[32] x) => (float[32] y) <float k = {9}> { p = Mul(x, k)  [bend] y = Tanh(p) }")
    backend, small = planted.backend("wrong_tanh_above_five"), {"x": normal(32) / 100}
    assert bringup.check(model, backend, inputs=small).verdict == "pass"
    result = bringup.repair(model, backend, tmp_path, inputs=small)
    assert result.fallback_nodes == ("bend",) and result.proof.fresh >= 2


def test_inputs_that_cannot_be_generated_are_varied(tmp_path):
    model = parse("g (float[35] x, int64[2] s) => (float[?,?] y) { p = Reshape(x, s)  [bend] y = Tanh(p) }")
    result = bringup.repair(model, WRONG_TANH, tmp_path, inputs={"x": normal(35), "s": np.array([35, 1])})
    assert result.verdict == "repaired" and result.proof.fresh >= 2


NOISY = """g (float[N] x, float[1] scale) => (float[N] y) {
    n = RandomNormalLike(x)  m = Mul(n, scale)  p = Add(x, m)  [bend] y = Tanh(p) }"""


@pytest.mark.parametrize("scale", [0, 1])
def test_a_random_model_is_proved_with_or_without_its_noise(scale, tmp_path):
    feeds = {"x": normal(6), "scale": np.float32([scale])}
    result = bringup.repair(parse(NOISY), WRONG_TANH, tmp_path, inputs=feeds)
    assert result.fallback_nodes == ("bend",) and result.proof.fresh >= 3


def test_settings_that_silence_the_noise_are_kept_in_fresh_inputs(tmp_path):
    seen = tmp_path / "scales"

    def watching(path, feeds):
        with seen.open("a") as file:
            print(feeds["scale"][0], file=file)
        return planted.healthy(path, feeds)

    result = bringup.repair(
        parse(NOISY), watching, tmp_path, inputs={"x": normal(6), "scale": np.float32([0])}
    )
    assert result.verdict == "unchanged" and result.proof.sizes > 1
    assert set(seen.read_text().split()) == {"0.0"}


@pytest.mark.toolchain
def test_drift_of_a_correct_backend_is_no_failure(tmp_path):
    model = parse(
        "g (float[256] x) => (float[256] y) <float k = {1e4}> { p = Exp(x) q = Mul(p, k) y = Sin(q) }"
    )
    assert bringup.diagnose(model, "openvino", tmp_path).verdict == "drift"
    result = bringup.repair(model, "openvino", tmp_path)
    assert result.verdict == "unchanged" and result.proof.drifting
    assert any("drift" in note for note in result.notes)


@pytest.mark.toolchain
def test_outputs_that_rounding_swamps_prove_nothing(tmp_path):
    model = parse(
        "g (float[256] x) => (float[256] y) <float k = {1e9}> { p = Exp(x) q = Mul(p, k) y = Sin(q) }"
    )
    diagnosis = bringup.diagnose(model, "openvino", tmp_path / "diagnosis")
    assert diagnosis.verdict == "drift" and any("could hide a fault" in note for note in diagnosis.notes)
    result = bringup.repair(model, "openvino", tmp_path / "repair")
    assert (result.verdict, result.result) == ("failed", None)
    assert "no result can be proved" in result.message
