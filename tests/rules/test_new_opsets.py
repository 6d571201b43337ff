"""Rules on what recent opsets added. ONNX Runtime cannot load these yet, so ONNX's evaluator runs them."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from bringup import graph
from bringup.rules import apply_rules, find_rules
from bringup.rules.builtin import NEWEST_OPSET
from bringup.rules.library import all_rules
from tests.rules.support import build, node, ops, parse, rewritten


@pytest.mark.parametrize("shape", [(3,), (3, 3), (3, 3, 3), (2, 3, 3, 3)])
@pytest.mark.parametrize("transposes", [0, 1])
def test_a_gemm_of_any_rank_swaps_its_last_two_axes(shape, transposes):
    random = np.random.default_rng(0)
    feeds = {"a": random.random(shape, np.float32), "b": random.random((3, 2), np.float32)}
    done = rewritten(build([node("Gemm", "a b", transA=transposes)], feeds, opset=29), "gemm-to-matmul")
    assert "Gemm" not in ops(done.model)
    a = feeds["a"].swapaxes(-1, -2) if transposes and len(shape) > 1 else feeds["a"]
    (actual,) = ReferenceEvaluator(onnx.load_from_string(graph.to_bytes(done.model))).run(None, feeds)
    np.testing.assert_allclose(actual, a @ feeds["b"], rtol=1e-6, strict=True)


def test_a_gemm_of_unknown_rank_is_not_taken_for_a_matrix():
    text = "g (float[] a, float[3,2] b) => (float[] y) { y = Gemm<transA = 1>(a, b) }"
    assert rewritten(parse(text, 28), "gemm-to-matmul").fired
    assert not rewritten(parse(text, 29), "gemm-to-matmul").fired


@pytest.mark.parametrize(("reduction", "widens"), [("mean", True), ("add", True), ("max", False)])
def test_a_scatter_that_computes_is_widened(reduction, widens):
    model = parse(
        f"""g (float16[4] x, int64[2] i, float16[2] u) => (float16[4] y)
        {{ y = ScatterElements<reduction = "{reduction}">(x, i, u) }}""",
        29,
    )
    assert bool(rewritten(model, "widen-to-float32").fired) == widens


def test_a_rule_declines_an_operator_that_changed_after_it_was_written():
    assert {rule.newest_opset for rule in all_rules().values()} == {NEWEST_OPSET}
    model = parse("g (float[3,3] a) => (float[3,3] y) { p = Gemm(a, a) y = Sum(p, a, a) }", 29)
    older = [replace(rule, newest_opset=28) for rule in find_rules(["gemm-to-matmul", "sum-to-adds"])]
    done = apply_rules(model, older)
    assert ops(done.model) == ["Gemm", "Add", "Add"]
    assert done.skipped[0].reason == "it knows Gemm only up to opset 28"
