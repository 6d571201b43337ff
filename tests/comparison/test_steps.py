"""Models that carry state from step to step."""

import os
import subprocess
import sys
import weakref

import numpy as np
import pytest

import bringup
from bringup.comparison import step_pairs, steps
from tests.support import lanes
from tests.support.command import ROOT
from tests.support.command import bringup as command
from tests.support.models import chain, saved, text_model

# One head of attention. `present.0.key` grows by the step's tokens.
DECODER = text_model("""
g (int64[b,n] input_ids, int64[b,total] attention_mask, int64[b,n] position_ids,
   float[b,past,2] "past_key_values.0.key")
  => (float[b,n,3] logits, float[b,total,2] "present.0.key")
  <float[3,2] table = {1, 0.5, -1, 2, 0.25, -1.5}, float[2,3] head = {-1, 2, 0.5, 1, -1, 0.25},
   int64[1] one = {1}, int64[1] two = {2}> {
    words = Gather(table, input_ids)
    place = Cast<to = 1>(position_ids)  column = Unsqueeze(place, two)
    wave = Sin(column)  q = Add(words, wave)
    "present.0.key" = Concat<axis = 1>("past_key_values.0.key", q)
    keys = Transpose<perm = [0, 2, 1]>("present.0.key")  scores = MatMul(q, keys)
    mask = Cast<to = 1>(attention_mask)  row = Unsqueeze(mask, one)  masked = Mul(scores, row)
    [attend] weights = Softmax(masked)
    mixed = MatMul(weights, "present.0.key")  logits = MatMul(mixed, head)
}""")
PROMPT = {"input_ids": np.int64([[0, 2, 1]])}
RECURRENT = text_model("g (float[2] x, float[2] h) => (float[2] next) { a = Add(x, h)  next = Tanh(a) }")


def test_run_decodes_as_a_loop_written_by_hand_does():
    ids, past, tokens = PROMPT["input_ids"], np.zeros((1, 0, 2), "f4"), []
    with bringup.Session(DECODER) as session:
        for _ in range(6):
            total = past.shape[1] + ids.shape[1]
            outputs = session.run(ids, np.ones((1, total), "i8"), np.arange(past.shape[1], total)[None], past)
            ids, past = outputs["logits"][:, -1:].argmax(-1), outputs["present.0.key"]
            tokens.append(ids.item())
    result = bringup.run(DECODER, inputs=PROMPT, steps=6).outputs
    assert result["tokens"].tolist() == [tokens] and len(set(tokens)) > 1
    np.testing.assert_array_equal(result["present.0.key"], past)


def test_a_healthy_backend_passes_every_step():
    result = bringup.check(DECODER, "ort", inputs=PROMPT, steps=25)
    assert (result.verdict, [sample.step for sample in result.samples]) == ("pass", list(range(25)))


def test_the_first_bad_step_is_searched_and_repaired(tmp_path):
    assert bringup.check(DECODER, lanes.softmax_past_20, inputs=PROMPT, steps=18).verdict == "pass"
    result = bringup.repair(DECODER, lanes.softmax_past_20, tmp_path, inputs=PROMPT, steps=25)
    assert result.verdict == "repaired"
    assert bringup.check(result.result, lanes.softmax_past_20, inputs=PROMPT, steps=25).verdict == "pass"
    (fault,) = bringup.diagnose(
        DECODER, lanes.softmax_past_20, tmp_path / "d", inputs=PROMPT, steps=25
    ).faults
    assert (fault.nodes, fault.step) == (("attend",), 18)
    assert "from 21 on" in (fault.reproducer / "issue.md").read_text()


def test_an_error_that_builds_up_in_the_cache_is_drift_with_its_step(tmp_path):
    result = bringup.diagnose(DECODER, lanes.concat_decays, tmp_path, inputs=PROMPT, steps=20)
    assert (result.verdict, result.faults) == ("drift", ())
    assert 2 <= result.drift.step <= 6 and result.drift.by_step[19] > 10 * result.drift.by_step[0]
    assert (
        bringup.check(DECODER, lanes.concat_decays, inputs=PROMPT, steps=result.drift.step).verdict == "pass"
    )
    assert "over the steps" in (tmp_path / "report.html").read_text()


def test_feed_carries_any_state(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.float32([0.5, -1]))
    model = saved(RECURRENT, tmp_path)
    done = command(
        "run", model, "--inputs", "x.npz", "--steps", 2, "--feed", "next=h", "-o", "y.npz", cwd=tmp_path
    )
    assert done.status == 0
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npz")["next"], np.tanh(np.add([0.5, -1], np.tanh([0.5, -1]))), 1e-5
    )


def test_compare_takes_every_step():
    result = bringup.compare(RECURRENT, RECURRENT, steps=4, feed={"next": "h"})
    assert [sample.step for sample in result.samples] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 2}, "Name each pair"),
        ({"feed": {"next": "h"}}, "Give --steps"),
        ({"steps": 2, "feed": {"h": "next"}}, "no output 'h'"),
    ],
)
def test_steps_that_make_no_sense_are_refused(options, words):
    with pytest.raises(bringup.UsageError, match=words):
        bringup.check(RECURRENT, "ort", **options)


def test_a_fault_of_the_second_run_has_a_reproducer_that_runs_twice(tmp_path):
    (fault,) = bringup.diagnose(chain("Neg", "Exp", "Sin"), lanes.StaleExp(), tmp_path).faults
    assert (fault.ops, fault.needs_second_run, fault.flaky) == (("Exp",), True, False)
    done = subprocess.run(
        [sys.executable, fault.reproducer / "repro.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "values differ" in done.stdout


def test_a_large_state_is_traced_back_to_the_step_at_which_it_passes_the_tolerance(tmp_path):
    body = "{ present = Add(past, x)  y = Neg(x) }"

    def first_bad_step(size):
        model = text_model(
            f"g (float[1] x, float[{size}] past) => (float[{size}] present, float[1] y) {body}"
        )
        inputs = {"x": np.float32([1])}
        return bringup.diagnose(model, lanes.concat_decays, tmp_path, inputs=inputs, steps=24).drift.step

    assert 3 < first_bad_step(70_000) == first_bad_step(7) < 20


def test_one_output_feeds_two_inputs_and_two_outputs_do_not_feed_one():
    model = text_model(
        "g (float[1] x, float[1] s, float[1] t) => (float[1] y, float[1] n) { n = Add(s, x) y = Add(t, x) }"
    )
    outputs = bringup.run(model, inputs={"x": [1.0]}, steps=3, feed={"n": ("s", "t")}).outputs
    assert (outputs["n"].item(), outputs["y"].item()) == (3, 3)
    with pytest.raises(bringup.UsageError, match="'s' is given both 'n' and 'y'"):
        bringup.run(model, steps=3, feed={"n": "s", "y": "s"})


@pytest.mark.parametrize("backend", ["ort", lanes.softmax_past_20, lanes.concat_decays])
def test_steps_in_short_stretches_give_the_same_result(monkeypatch, backend):
    whole = bringup.check(DECODER, backend, inputs=PROMPT, steps=25)
    monkeypatch.setattr(step_pairs, "_STRETCH_BYTES", 300)
    in_stretches = bringup.check(DECODER, backend, inputs=PROMPT, steps=25)
    assert (in_stretches.verdict, in_stretches.samples) == (whole.verdict, whole.samples)


def test_one_compile_serves_every_stretch(monkeypatch):
    class Wears(bringup.Backend):
        name = "wears"

        def compile(self, path):
            runs = iter(range(1000))
            return lambda feeds: [np.tanh(feeds["x"] + feeds["h"]) + np.float32(next(runs) == 30)]

    monkeypatch.setattr(step_pairs, "_STRETCH_BYTES", 16)
    assert bringup.check(RECURRENT, Wears(), steps=40, feed={"next": "h"}, samples=1).verdict == "fail"


def test_the_outputs_of_past_steps_are_not_held(monkeypatch):
    model = text_model(
        "g (float[1,8] x, float[n,8] h) => (float[m,8] next) { next = Concat<axis = 0>(h, x) }"
    )
    seen, alive = [], []
    judge = steps.compare_outputs

    def watching(expected, sample, actual, policy):
        seen.append(weakref.ref(actual["next"]))
        alive.append(sum(one() is not None for one in seen))
        return judge(expected, sample, actual, policy)

    monkeypatch.setattr(steps, "compare_outputs", watching)
    monkeypatch.setattr(step_pairs, "_STRETCH_BYTES", 100)
    result = bringup.check(model, inputs={"x": np.ones((1, 8))}, steps=50, feed={"next": "h"})
    assert (result.verdict, len(seen)) == ("pass", 50) and max(alive) < 6
