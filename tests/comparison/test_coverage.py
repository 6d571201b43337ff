"""A pass covers all that was asked."""

import numpy as np
import pytest

import bringup
from bringup.results.verdict import Coverage, Verdict
from bringup.testing import assert_agrees
from tests.support import planted
from tests.support.models import text_model

COUNTING = """g (float[4] x, float[4] state) => (float[4] y, float[4] next) {
    next = Add(state, x) y = Tanh(next) }"""
STEPS = {"steps": 30, "feed": {"next": "state"}}


@pytest.mark.parametrize(
    ("verdict", "word"),
    [
        (Verdict(), "undecided"),
        (Verdict((Coverage("sample", 0, 0),)), "undecided"),
        (Verdict((Coverage("sample", 2, 1),)), "undecided"),
        (Verdict((Coverage("sample", 2, 2),)).doubting("Perhaps."), "undecided"),
        (Verdict((Coverage("sample", 2, 1),), fails=True), "fail"),
        (Verdict((Coverage("sample", 2, 2), Coverage("row", 0, 0))), "pass"),
    ],
)
def test_a_pass_needs_evidence(verdict, word):
    assert verdict.word("pass", "fail") == word


def test_an_output_that_is_always_empty_was_not_compared_and_one_that_is_sometimes_was():
    model = text_model(
        """g (float[4] x) => (int64[1,N] found, float[4] y) <float least = {50}> {
        over = Greater(x, least) found = NonZero(over) y = Neg(x) }"""
    )
    result = bringup.check(model)
    assert (result.verdict, [one.output for one in result.not_compared]) == ("undecided", ["found"])
    assert bringup.check(model, judge="y")
    assert bringup.check(model, inputs=[{"x": np.float32([0, 0, 0, top])} for top in (0, 99)])


def test_a_random_output_is_not_asked_for():
    model = text_model("g (float[4] x) => (float[4] r, float[4] y) { r = RandomNormalLike(x) y = Neg(x) }")
    result = bringup.check(model)
    assert result and [one.output for one in result.not_compared] == ["r"]


def test_every_sample_runs_every_step():
    inputs = [{"x": np.full(4, 1.0 if at == 11 else 0.01, np.float32)} for at in range(12)]
    wrong = planted.backend("wrong_tanh_above_five")
    assert not bringup.check(text_model(COUNTING), wrong, inputs=inputs, **STEPS)
    assert len(bringup.check(text_model(COUNTING), inputs=inputs, **STEPS).samples) == 12 * 30


def test_a_threshold_is_for_all_steps_together():
    options = {"inputs": {"x": np.float32([1, 0, 0, -1])}, "metric": "cosine", "judge": "y", **STEPS}
    result = bringup.check(
        text_model(COUNTING), planted.backend("wrong_tanh_above_five"), at_least=0.9, **options
    )
    assert (result.verdict, len(result.samples)) == ("fail", 30)


def test_drift_quotes_the_worst_sample(tmp_path):
    model = text_model("g (float[4] x) => (float[4] y) { a = Exp(x) y = Exp(a) }")
    inputs = [{"x": np.float32([0.1, 0.2, 0.3, top])} for top in (0.4, 2.2, 0.5)]
    result = bringup.diagnose(model, "sim:format=float16", tmp_path, inputs=inputs, rtol=1e-5, atol=0)
    assert result.verdict == "drift" and result.drift.message.endswith(f"(on {result.samples[1].label})")


def test_allow_drift_allows_rounding_and_no_more():
    def model(gain):
        body = "{ a = Mul(x, g) s = Mul(a, a) y = Div(s, g) }"
        return text_model(f"g (float[8] x) => (float[8] y) <float g = {{{gain}}}> {body}")

    strict = {"allow_drift": True, "rtol": 1e-6, "atol": 1e-9}
    assert_agrees(model(3), "sim:format=float16", **strict)
    with pytest.raises(AssertionError, match=r"does not cover this: .*overflow"):
        assert_agrees(model(3000), "sim:format=float16", **strict)
    with pytest.raises(AssertionError, match="does not cover this: metric"):
        assert_agrees(model(3), "sim:format=float16", metric="sqnr", at_least=120, **strict)
