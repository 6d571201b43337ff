"""What a maintainer reads: the names in a reproducer, and its `issue.md`."""

import json

import numpy as np
import onnx
import pytest

import bringup
from bringup import graph
from bringup.diagnosis.short_names import shortened
from bringup.graph.printing import with_floats_as_numbers
from bringup.values.case import Case
from tests.support import planted
from tests.support.models import text_model
from tests.support.planted_names import (
    quotes_the_node,
    second_half_is_wrong,
    trips_on_slashes,
    wrong_by_name,
    wrong_for_one_producer,
)

NODE = "/encoder/layer.1/attention/Tanh"
LONG = f"""secret (float["length of the batch",4] "/encoder/in") => (float[?,4] "{NODE}_output_0")
    {{ ["{NODE}"] "{NODE}_output_0" = Tanh("/encoder/in") }}"""


def diagnosed(model, backend, folder, **options):
    (fault,) = bringup.diagnose(model, backend, folder, **options).faults
    return fault, onnx.load(fault.reproducer / "model.onnx"), (fault.reproducer / "issue.md").read_text()


def test_a_reproducer_has_short_names_and_the_report_the_users(tmp_path):
    model = text_model(LONG)
    model.producer_name = "secret"
    fault, small, issue = diagnosed(model, planted.wrong_tanh, tmp_path)
    assert fault.nodes == (NODE,) and fault.message.startswith(f"'{NODE}_output_0': ")
    assert not any(word in small.SerializeToString() for word in (b"secret", b"encoder", b"batch"))
    assert list(np.load(fault.reproducer / "inputs.npz")) == ["x0"]
    assert "[tanh0] y0 = Tanh (x0)" in issue and "'y0': " in issue
    assert issue.count("encoder") == 1 and f"tanh0  {NODE}\n" in issue
    assert "- `y0`: rtol 0.0001, atol " in issue
    assert json.loads((fault.reproducer / "fault.json").read_text())["nodes"] == [NODE]


def test_an_error_quotes_the_names_of_the_model_beside_it(tmp_path):
    fault, _, issue = diagnosed(text_model(LONG), quotes_the_node, tmp_path)
    assert f"Cannot tile '{NODE}'" in fault.message
    assert "Cannot tile 'tanh0'" in issue and f"'{NODE}'" not in issue


@pytest.mark.parametrize("backend", [trips_on_slashes, wrong_by_name, wrong_for_one_producer])
def test_names_stay_where_short_ones_do_not_fail_in_the_same_way(tmp_path, backend):
    model = text_model(LONG)
    model.producer_name = "exporter"
    fault, small, issue = diagnosed(model, backend, tmp_path)
    assert fault.nodes == (small.graph.node[0].name,) == (NODE,)
    assert "original model" not in issue


def test_bodies_functions_and_sequences_compute_the_same_under_short_names():
    model = graph.from_text("""<ir_version: 8, opset_import: ["" : 17, "own" : 1]>
        g (bool "/a/flag", seq(float[2]) "/a/list", float[2] x0) => (float[2] "/a/out")
        <int64 "/a/at" = {1}> {
            "/a/item" = SequenceAt("/a/list", "/a/at")
            ["/a/if"] "/a/out" = If("/a/flag") <
                then_branch = named_at_length_1 () => (float[2] "/a/r") { "/a/r" = own.Twice("/a/item") },
                else_branch = named_at_length_2 () => (float[2] "/a/s") { "/a/s" = Neg(x0) }>
        }
        <domain: "own", opset_import: ["" : 17]>
        Twice ("/a/p") => ("/a/q") { "/a/two" = Constant<value = float named_at_length {2}>()
            "/a/q" = Mul("/a/p", "/a/two") }""")
    ones = np.ones(2, np.float32)
    before = graph.to_text(model)
    case, short = shortened(
        Case(model, {"/a/flag": np.array(True), "/a/list": [ones, 3 * ones], "x0": ones}, {})
    )
    assert "/a/" not in (text := graph.to_text(case.model)) and "named_at_length" not in text
    assert list(case.feeds) == ["x1", "x2", "x0"] and short["/a/if"] == "if0"
    assert graph.to_text(model) == before
    with bringup.Session(case.model, "reference") as session:
        assert session.run(case.feeds)["y0"].tolist() == [6, 6]


def test_expected_and_actual_show_the_same_outputs(tmp_path):
    model = text_model("g (float[4] x) => (float[2] low, float[2] high) { low, high = Split(x) }")
    fault, _, issue = diagnosed(model, second_half_is_wrong, tmp_path)
    shown = issue.partition("## Expected")[2]
    assert shown.count("high: float32") == 2 and "low: " not in shown and "has 2 outputs" in shown
    assert fault.evidence.expected.startswith("high: ")


def test_narrow_floats_are_shown_as_numbers():
    model = graph.from_text("""g (float16[3] x) => (float16[3] y, bfloat16 b)
        <float16[3] "a w" = {15872, 64512, 11878}, int32[1] float16 = {15872}>
        { y = Add(x, "a w") b = Constant<value = bfloat16 {16256}>() }""")
    text = with_floats_as_numbers(graph.to_text(model))
    assert all(part in text for part in ("{1.5, -inf, 0.1}", "{1.0}", "{15872}"))


def test_a_short_cut_is_called_by_design_with_its_setting(tmp_path):
    model = text_model(
        """g (float[2,2] x) => (float[2,2] y)
        <uint8[2,2] w = {3,2,4,2}, float[2] s = {1,2}, uint8[2] z = {2,4}>
        { d = DequantizeLinear<axis = 1>(w, s, z) y = MatMul(x, d) }""",
        21,
    )
    _, _, issue = diagnosed(model, "ort", tmp_path, inputs={"x": np.float32([[1, -3], [1, -1]])})
    assert "This is by design" in issue and "`session.qdq_matmulnbits_accuracy_level=1`" in issue
