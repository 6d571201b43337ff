"""Reaching inside If, Loop, Scan and functions."""

import numpy as np
import onnx
import pytest

import bringup
from tests.support import lanes
from tests.support.models import text_model

LOOP = """g (float[2,24] x) => (float[2,24] y) <int64 n = {3}, float k = {2}> {
    a = Tanh(x)
    [outer] y = Loop(n, "", a) <body = body (int64 i, bool c, float[2,24] s) => (bool d, float[2,24] r) {
        d = Identity(c)  t = Mul(s, k)  [attend] p = Softmax(t)  r = Add(p, a) }>
}"""
# The state doubles in length, so only the third iteration is long enough to fail.
GROWING = """g (float[3] x) => (float[m] y) <int64 n = {3}> {
    [outer] y = Loop(n, "", x) <body = body (int64 i, bool c, float[k] s) => (bool d, float[l] r) {
        d = Identity(c)  t = Concat<axis = 0>(s, s)  [attend] p = Softmax(t)  r = Add(p, t) }>
}"""
SCAN = """g (float[24] x, float[24,2] rows) => (float[24] y) {
    [outer] y = Scan(x, rows) <num_scan_inputs = 1, scan_input_axes = [1],
        body = body (float[24] s, float[24] row) => (float[24] r) {
            t = Add(s, row)  [attend] r = Softmax(t) }>
}"""
NESTED = """g (float[24] x) => (float[24] y) <int64 n = {2}, bool yes = {1}> {
    [outer] y = Loop(n, "", x) <body = body (int64 i, bool c, float[24] s) => (bool d, float[24] r) {
        d = Identity(c)  t = Neg(s)
        [choice] r = If(yes) <then_branch = a () => (float[24] u) { w = Abs(t)  [attend] u = Softmax(w) },
                              else_branch = b () => (float[24] v) { v = Relu(t) }> }>
}"""
FUNCTION = """<ir_version: 10, opset_import: ["" : 17, "own" : 1]>
g (float[24] x) => (float[24] y) { a = Neg(x)  [outer] y = own.Block(a) }
<domain: "own", opset_import: ["" : 17]>
Block (x) => (y) { t = Abs(x)  [attend] p = Softmax(t)  y = Add(p, x) }"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "path"),
    [
        (text_model(LOOP), "outer/body/attend"),
        (text_model(GROWING), "outer/body/attend"),
        (text_model(SCAN), "outer/body/attend"),
        (text_model(NESTED), "outer/body/choice/then_branch/attend"),
        (onnx.parser.parse_model(FUNCTION), "outer/attend"),
    ],
    ids=["loop", "third iteration", "scan", "nested", "function"],
)
def test_the_node_inside_is_blamed_alone_and_rewritten(model, path, tmp_path):
    result = bringup.repair(model, lanes.softmax_past_20, tmp_path)
    assert (result.faults[0].nodes, result.verdict, result.fallback_nodes) == ((path,), "repaired", ())
    assert [node.op_type for node in onnx.load(result.faults[0].reproducer / "model.onnx").graph.node] == [
        "Softmax"
    ]


def test_a_body_that_is_right_alone_is_shrunk_in_place(tmp_path):
    model = text_model(LOOP.replace("[attend] p = Softmax(t)", "u = Neg(t)  p = Tanh(u)"))
    (fault,) = bringup.diagnose(model, lanes.tanh_only_in_bodies, tmp_path).faults
    (loop,) = onnx.load(fault.reproducer / "model.onnx").graph.node
    assert fault.nodes == ("outer",)
    assert {node.op_type for node in loop.attribute[0].g.node} == {"Identity", "Tanh"}


def test_run_gives_a_value_of_each_iteration():
    x = np.random.default_rng(0).standard_normal(24).astype("f4")
    outputs = bringup.run(text_model(NESTED), inputs={"x": x}, values=["w", "v"]).outputs
    np.testing.assert_array_equal(outputs["w"][0], abs(x))
    assert (outputs["w"].shape, outputs["v"].shape) == ((2, 24), (2, 0))


def test_inspect_extract_and_rewrite_take_paths(tmp_path):
    model, path = text_model(NESTED), "outer/body/choice/then_branch/attend"
    assert [node.op for node in bringup.inspect(model, nodes=path).neighbourhood] == ["Abs", "Softmax"]
    bringup.extract(model, tmp_path / "part.onnx", nodes=path)
    assert [node.op_type for node in onnx.load(tmp_path / "part.onnx").graph.node] == ["Softmax"]
    result = bringup.rewrite(model, "softmax-to-arithmetic", nodes=[path])
    assert ([firing.nodes for firing in result.fired], result.check.verdict) == ([(path,)], "pass")
    with pytest.raises(bringup.UsageError, match="no node"):
        bringup.rewrite(model, "softmax-to-arithmetic", nodes=["outer/body/nothing"])
