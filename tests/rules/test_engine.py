"""Patterns, the driver, and rules that users write."""

import numpy as np
import pytest

import bringup as library
from bringup import graph
from bringup.errors import UndecidedError, UsageError
from bringup.rules import find_rules, rule
from tests.formats.relay.support import run
from tests.rules.support import assert_same, ops, parse, rewritten
from tests.support.command import bringup

X = {"x": np.array([[1, -2], [3, 0.5]], np.float32)}
USER_FILE = """
from bringup.rules import rule

@rule("(x) => (y) { two = Constant <value = float {2}> ()  y = Pow(x, two) }")
def square(m, op):
    return op.Mul(m["x"], m["x"])

@rule("Pow")
def wrong(m, op):
    return op.Add(m["X"], m["X"])

@rule("Pow")
def broken(m, op):
    return op.Mull(m["X"], m["X"])
"""


def model(body, opset=18, outputs="float[2,2] y", weights=""):
    return parse(f"g (float[2,2] x) => ({outputs}) {weights} {{ {body} }}", opset)


def fires(pattern, body, **options):
    marker = rule(pattern, name="marker")(lambda m, op: op.Abs(m["x"]))
    return bool(rewritten(model(body, **options), marker).fired)


def test_matching_is_commutative_only_where_the_operator_is():
    assert fires("(x, b) => (y) { t = Neg(x)  y = Add(t, b) }", "t = Neg(x)  y = Add(x, t)")
    assert not fires("(x, b) => (y) { t = Neg(x)  y = Sub(t, b) }", "t = Neg(x)  y = Sub(x, t)")


@pytest.mark.parametrize(
    ("wanted", "given", "fits"),
    [
        ("<axis = -1>", "", True),
        ("", "<axis = -1>", True),
        ("", "<axis = 1>", True),
        ("", "<axis = 0>", False),
        ("<axis = 0>", "", False),
        ("<axis = @any>", "<axis = 0>", True),
    ],
)
def test_an_omitted_attribute_is_its_default(wanted, given, fits):
    assert fires(f"(x) => (y) {{ y = Softmax {wanted} (x) }}", f"y = Softmax {given} (x)") == fits


@pytest.mark.parametrize("axis", [0, 1])
def test_one_pattern_fits_an_attribute_and_the_input_that_it_became(axis):
    old = {"body": "m = ReduceMean <axes = [1]> (x)  y = Sub(x, m)", "opset": 13}
    new = {"body": "m = ReduceMean(x, a)  y = Sub(x, m)", "weights": "<int64[1] a = {1}>"}
    for mean in (
        f"m = ReduceMean <axes = [{axis}]> (x)",
        f"a = Constant <value_ints = [{axis}]> () m = ReduceMean(x, a)",
    ):
        assert [fires(f"(x) => (y) {{ {mean}  y = Sub(x, m) }}", **form) for form in (old, new)] == [
            axis == 1
        ] * 2


def test_a_wildcard_is_one_value_and_a_literal_is_compared():
    assert not fires("(x) => (y) { y = Add(x, x) }", "t = Neg(x)  y = Add(x, t)")
    double = "(x) => (y) { c = Constant <value = float {2}> ()  y = Mul(x, c) }"
    assert fires(double, "c = Constant <value_float = 2.0> ()  y = Mul(c, x)")
    assert not fires(double, "y = Mul(x, c)", weights="<float c = {2.001}>")


def test_an_interior_read_from_outside_blocks_the_match():
    pattern = "(x) => (y) { t = Neg(x)  y = Relu(t) }"
    assert fires(pattern, "t = Neg(x)  y = Relu(t)")
    assert not fires(pattern, "t = Neg(x)  y = Relu(t)", outputs="float[2,2] y, float[2,2] t")
    branch = "b () => (float[2,2] r) { r = Neg(t) }"
    captured = (
        f"t = Neg(x)  u = Relu(t)  v = If <then_branch = {branch}, else_branch = {branch}> (c)  y = Add(u, v)"
    )
    assert not fires(pattern, captured, weights="<bool c = {1}>")


def test_a_body_that_captures_a_replaced_value_follows_it():
    branch = "b () => (float[2,2] r) { r = Neg(t) }"
    original = model(
        f"t = Sum(x, x, x)  y = If <then_branch = {branch}, else_branch = {branch}> (c)",
        weights="<bool c = {1}>",
    )
    done = rewritten(original, "sum-to-adds")
    assert ops(done.model) == ["Add", "Add", "If"]
    assert_same(original, done.model, X)


def test_a_replacement_may_keep_an_inner_value():
    keep = rule("(x) => (y) { t = Relu(x)  y = Relu(t) }", name="once")(lambda m, op: m["t"])
    original = model("a = Relu(x)  b = Relu(a)  c = Relu(b)  y = Neg(c)")
    done = rewritten(original, keep)
    assert ops(done.model) == ["Relu", "Neg"]
    assert_same(original, done.model, X)


def test_rules_can_be_limited_to_nodes():
    original = model("[a] t = Sum(x, x)  [b] y = Sum(t, x, x)")
    done = rewritten(original, "sum-to-adds", nodes=["b"])
    assert (ops(done.model), [one.nodes for one in done.fired]) == (["Sum", "Add", "Add"], [("b",)])
    with pytest.raises(UsageError, match="no node 'c'"):
        rewritten(original, "sum-to-adds", nodes=["c"])


def test_a_rule_that_never_settles_is_stopped_with_a_valid_model():
    swap = rule("Add", name="swap")(lambda m, op: op.Add(m["B"], m["A"]))
    original = model("t = Neg(x)  y = Add(x, t)")
    done = rewritten(original, swap, max_rewrites=7)
    assert (done.stopped, len(done.fired)) == ("max-rewrites", 7)
    assert_same(original, done.model, X)
    assert rewritten(original, swap).stopped == "max-rewrites"
    assert rewritten(original, swap, max_rewrites=10**9, budget=0.05).stopped == "budget"


def test_a_rule_declines_where_the_opset_lacks_its_operator():
    mish = rule("Relu", name="new")(lambda m, op: op.Mish(m["X"]))
    assert [one.reason for one in rewritten(model("y = Relu(x)", 13), mish).skipped] == [
        "opset 13 has no Mish"
    ]


def test_a_replacement_of_another_shape_is_refused():
    flat = rule("Relu", name="flat")(lambda m, op: op.Reshape(m["X"], [4]))
    with pytest.raises(UsageError, match=r"from float32\[2,2\] into float32\[4\]"):
        rewritten(model("y = Relu(x)"), flat)


def test_approximate_rules_run_only_on_request():
    with pytest.raises(UsageError, match="--approximate"):
        find_rules(["approximations"])
    assert [one.name for one in find_rules(["erf-to-tanh"])] == ["erf-to-tanh"]
    assert len(find_rules(["approximations"], approximate=True)) == 2


def test_the_check_sees_a_change_that_the_outputs_hide():
    twice = rule("Abs", name="twice")(lambda m, op: op.Mul(op.Mul(m["X"], op.Sign(m["X"])), 2.0))
    result = library.rewrite(model("t = Abs(x)  y = ArgMax(t)", outputs="int64[1,2] y"), twice)
    assert (result.verdict, result.model, result.check.message[:3]) == ("failed", None, "'t'")


def test_the_check_sees_past_random_operators():
    noisy = model("r = RandomNormalLike(x)  y = Sum(r, x)")
    assert library.rewrite(noisy, "sum-to-adds").verdict == "rewritten"
    assert (
        library.rewrite(noisy, rule("Sum", name="bad")(lambda m, op: op.Sub(*m.inputs))).verdict == "failed"
    )


def test_nan_is_no_evidence():
    with pytest.raises(UndecidedError, match="Nothing could be compared"):
        library.rewrite(model("z = Sub(x, x)  n = Div(z, z)  y = Sum(n, x)"), "sum-to-adds")


def test_the_command_writes_a_right_rule_and_no_wrong_one(tmp_path):
    graph.save(model("y = Pow(x, c)", weights="<float c = {2}>"), tmp_path / "m.onnx")
    (tmp_path / "mine.py").write_text(USER_FILE)

    def attempt(name, output="out.onnx"):
        return bringup("rewrite", "m.onnx", "-r", f"mine.py:{name}", "-o", output, "--json", cwd=tmp_path)

    wrong, broken, over = attempt("wrong"), attempt("broken"), attempt("square", "m.onnx")
    assert (wrong.status, wrong.json["verdict"], broken.status, over.status) == (1, "failed", 2, 2)
    assert "mine.py, line 14" in broken.err and "Did you mean 'Mul'" in broken.err
    assert not (tmp_path / "out.onnx").exists()
    assert bringup("rewrite", "m.onnx", "-r", "mine.py:wrong", "--no-check", cwd=tmp_path).status == 0
    right = attempt("square").json
    assert (right["fired"][0]["rule"], right["stopped"], right["check"]["verdict"]) == (
        "square",
        "done",
        "pass",
    )
    np.testing.assert_array_equal(run(tmp_path / "out.onnx", X)[0], X["x"] ** 2)


def test_the_command_lists_rules_within_80_columns():
    lines = bringup("rewrite", "--list", env={"COLUMNS": "80"}).out.splitlines()
    assert "  conv-to-dense" in lines and max(map(len, lines)) <= 80
