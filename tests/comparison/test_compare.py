"""Every job answers "does it agree?" alike: for random outputs, for NaN, and for what it could not see."""

import numpy as np
import onnx
import pytest

import bringup
from bringup import graph
from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.recording import record
from bringup.comparison.runner import open_reference
from tests.support import planted
from tests.support.command import bringup as command
from tests.support.models import saved, text_model

ALL_NAN = """g (float[4] x) => (float[4] y) <float k = {-1}> { a = Abs(x) o = Neg(k) n = Sub(k, a)
    s = Sqrt(n) y = Mul(s, o) }"""
UNTAKEN = """g (float[4] x) => (float[4] y) <bool train = {0}> { [choose] y = If(train) <
    then_branch = t () => (float[4] a) { n = RandomNormalLike(x) a = Add(x, n) },
    else_branch = e () => (float[4] b) { b = Sigmoid(x) }> }"""
IN_FUNCTION = """<ir_version: 8, opset_import: ["" : 17, "l" : 1]>
    g (float[64] x) => (float[64] y, float[64] z) <bool mode = {%d}, float r = {0.5}>
    { [block] y, z = l.Block(x, r, mode) }
    <domain: "l", opset_import: ["" : 17]>
    Block (x, r, t) => (y, z) { y = Dropout(x, r, t) z = Sigmoid(x) }"""


def wrong_on_bodies(path, feeds):
    has_body = any(node.op_type in ("If", "Block") for node in onnx.load(path).graph.node)
    return (planted.always_off if has_body else planted.healthy)(path, feeds)


def test_outputs_that_are_all_nan_decide_nothing_in_any_job(tmp_path):
    path = saved(text_model(ALL_NAN), tmp_path)
    for job in (["check"], ["diagnose"], ["rewrite", "-o", "new.onnx"]):
        done = command(job[0], path, *job[1:], "--json", cwd=tmp_path)
        assert (done.status, done.json["verdict"]) == (3, "undecided"), job
    assert [entry.output for entry in bringup.check(path).not_compared] == ["y"]
    assert bringup.repair(path, "ort", tmp_path / "out").verdict == "undecided"
    assert bringup.convert(path, tmp_path / "new.onnx", opset=18).verified is False


def test_fresh_samples_do_not_excuse_a_model_whose_given_inputs_decide_nothing(tmp_path):
    model = text_model("g (float[2] x) => (float[2] y) { y = Sin(x) }")
    blind, finite = {"x": np.float32([np.inf, -np.inf])}, {"x": np.float32([1, 2])}
    result = bringup.repair(model, "ort", tmp_path, inputs=blind)
    assert (result.verdict, result.result) == (
        "undecided",
        None,
    ) and "Nothing could be compared" in result.message
    assert bringup.repair(model, "ort", tmp_path, inputs=[blind] * 9 + [finite]).verdict == "unchanged"


def test_an_output_with_some_nan_is_compared_and_listed():
    model, feeds = text_model("g (float[2] x) => (float[2] y) { y = Sqrt(x) }"), {"x": np.float32([-1, 4])}
    result = bringup.check(model, inputs=feeds)
    assert (result.verdict, [entry.output for entry in result.not_compared]) == ("pass", ["y"])
    assert bringup.check(model, planted.always_off, inputs=feeds).verdict == "fail"


def test_a_model_that_only_draws_numbers_is_undecided():
    result = bringup.check(text_model("g (float[4] x) => (float[4] y) { y = RandomUniformLike(x) }"))
    assert result.verdict == "undecided" and "Random" in result.not_compared[0].reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "node", "hidden"),
    [
        (text_model(UNTAKEN), "choose", []),
        (onnx.parser.parse_model(IN_FUNCTION % 0), "block", []),
        (onnx.parser.parse_model(IN_FUNCTION % 1), "block", ["y"]),
    ],
    ids=["untaken-branch", "dropout-off", "dropout-on"],
)
def test_a_random_node_in_a_body_hides_only_what_it_affects(model, node, hidden, tmp_path):
    right = bringup.check(model, planted.healthy)
    assert (right.verdict, [entry.output for entry in right.not_compared]) == ("pass", hidden)
    assert bringup.check(model, wrong_on_bodies).verdict == "fail"
    assert [fault.nodes for fault in bringup.diagnose(model, wrong_on_bodies, tmp_path).faults] == [(node,)]


def test_a_draw_with_few_outcomes_is_still_random():
    model = text_model(
        "g (float[1] x) => (float[1] y) <float[1] p = {0.9}> { b = Bernoulli(p) y = Mul(b, x) }"
    )
    assert [entry.output for entry in bringup.check(model).not_compared] == ["y"]


def test_a_change_of_opset_is_verified_on_a_random_model(tmp_path):
    model = text_model("g (float[8] x) => (float[8] y) { n = RandomNormalLike(x) y = Add(x, n) }", 13)
    assert bringup.convert(model, tmp_path / "new.onnx", opset=17).verified


def test_recording_leaves_the_model_as_it_was():
    proto = text_model("g (float[N] x) => (float[N] y) <float[2] t> { t = Tanh(x) y = Neg(t) }")
    model = graph.load(proto)
    before = graph.to_bytes(model)
    with open_reference() as reference:
        recording = record(reference, GraphAnalysis(model), {"x": np.ones(5, np.float32)})
    assert recording.facts["t"].shape == (5,)
    assert graph.to_bytes(model) == before and not any(
        value.meta for node in model.graph for value in node.outputs
    )


def test_a_fault_before_the_outputs_turn_to_nan_is_found(tmp_path):
    model = text_model("g (float[4] x) => (float[4] y) { t = Tanh(x) e = Exp(t) n = Neg(e) y = Sqrt(n) }")
    result = bringup.diagnose(model, planted.backend("wrong_tanh"), tmp_path)
    assert [fault.ops for fault in result.faults] == [("Tanh",)] and result.doubts
