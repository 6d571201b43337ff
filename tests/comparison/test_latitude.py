"""A backend may round where `accuracy_level` lets it, and order an unsorted TopK as it likes. No more."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bringup
from bringup.backends.ort import compile_ort
from tests.support.models import text_model

SIZE = 64
PRODUCT = f"com.microsoft.MatMulNBits<K = {SIZE}, N = {SIZE}, bits = 4, block_size = 32, accuracy_level"
HEADER = '<ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1, "l" : 1]>'
FORMS = {
    "plain": f"{{ [first] a = {PRODUCT} = 4>(x, w, s)  t = Tanh(a)  [second] y = {PRODUCT} = 4>(t, w, s) }}",
    "body": f"""{{ yes = Constant<value = bool {{1}}>()  y = If(yes) <
        then_branch = t () => (float[3,{SIZE}] p) {{ a = {PRODUCT} = 4>(x, w, s)  u = Tanh(a)
                                                     p = {PRODUCT} = 4>(u, w, s) }},
        else_branch = e () => (float[3,{SIZE}] q) {{ q = Neg(x) }}> }}""",
    "function": f"""{{ a = l.Product<level = 4>(x, w, s)  t = Tanh(a)  y = l.Product<level = 4>(t, w, s) }}
        <domain: "l", opset_import: ["com.microsoft" : 1]>
        Product <level> (x, w, s) => (y) {{ y = {PRODUCT}: int = @level>(x, w, s) }}""",
}


def int4_model(form="plain", outlier=1):
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 16, (SIZE, 2, 32), np.uint8)
    scales = rng.uniform(0.01, 0.03, (SIZE, 2)).astype(np.float32)
    model = onnx.parser.parse_model(f"{HEADER} g (float[3,{SIZE}] x) => (float[3,{SIZE}] y) {FORMS[form]}")
    model.graph.initializer.append(numpy_helper.from_array(levels[..., ::2] | levels[..., 1::2] << 4, "w"))
    model.graph.initializer.append(numpy_helper.from_array(scales.ravel(), "s"))
    x = rng.standard_normal((3, SIZE)).astype(np.float32)
    x[:, 5] *= outlier
    weights = ((levels - 8.0) * scales[..., None]).reshape(SIZE, SIZE).T
    return model, {"x": x}, np.tanh(x @ weights) @ weights


def edited(change):
    """Return a backend that is ONNX Runtime on a model whose nodes `change` has replaced."""

    def run(path, feeds):
        model = onnx.load(path)
        nodes = onnx.GraphProto(node=[new for node in model.graph.node for new in change(node)]).node
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        return compile_ort(path, "ORT_DISABLE_ALL", edited=model.SerializeToString())(feeds)

    return run


def followed_by(node, op, operand, **attributes):
    """Return nodes that pass each of a node's results through an operator."""
    results = list(node.output)
    node.output[:] = [f"{name}/own" for name in results]
    constant = f"{results[0]}/operand"
    return [
        node,
        onnx.helper.make_node("Constant", [], [constant], value=numpy_helper.from_array(operand)),
        *(onnx.helper.make_node(op, [f"{name}/own", constant], [name], **attributes) for name in results),
    ]


def scaled_products(factor, levels):
    def change(node):
        is_hit = any(one.name == "accuracy_level" and one.i in levels for one in node.attribute)
        return followed_by(node, "Mul", np.float32(factor)) if is_hit else [node]

    return edited(change)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("outlier", [1, 300])
def test_the_reference_is_exact_and_a_backend_that_rounds_only_drifts(form, outlier, tmp_path):
    model, feeds, exact = int4_model(form, outlier)
    np.testing.assert_allclose(bringup.run(model, "reference", inputs=feeds).outputs["y"], exact, atol=2e-5)
    result = bringup.diagnose(model, "ort", tmp_path, inputs=feeds)
    assert result.verdict == "drift" and "accuracy_level=4 on 2 MatMulNBits nodes" in result.drift.cause


@pytest.mark.parametrize(("factor", "levels", "level_shown"), [(1.008, (0, 4), 0), (1.1, (4,), 4)])
def test_a_wrong_product_is_still_blamed(factor, levels, level_shown, tmp_path):
    model, feeds, _ = int4_model()
    (fault,) = bringup.diagnose(model, scaled_products(factor, levels), tmp_path, inputs=feeds).faults
    assert {fault.nodes, *fault.also_at} == {("first",), ("second",)}
    small = onnx.load(fault.reproducer / "model.onnx")
    assert onnx.helper.get_node_attr_value(small.graph.node[0], "accuracy_level") == level_shown
    # Plain ONNX Runtime would round, and so cannot give the expected values of a node that lets it.
    assert ('read("expected.npz")' in (fault.reproducer / "repro.py").read_text()) == bool(level_shown)


def always_rounding(node):
    for attribute in (attribute for attribute in node.attribute if attribute.name == "accuracy_level"):
        attribute.i = 4
    return [node]


def test_a_backend_that_rounds_at_any_level_is_right_where_the_model_lets_it(tmp_path):
    model, feeds, _ = int4_model()
    result = bringup.diagnose(model, edited(always_rounding), tmp_path, inputs=feeds)
    assert result.verdict == "drift" and "accuracy_level=4" in result.drift.cause


@pytest.mark.parametrize("outlier", [1, 3000])
def test_check_names_the_setting_and_repair_changes_it_only_for_a_metric(outlier, tmp_path):
    model, feeds, _ = int4_model(outlier=outlier)
    checked = bringup.check(model, "ort", inputs=feeds)
    assert checked.verdict == "fail" and "comes from accuracy_level=4" in checked.notes[0]
    left = bringup.repair(model, "ort", tmp_path / "left", inputs=feeds)
    assert left.verdict == "unchanged" and "comes from accuracy_level=4" in " ".join(left.notes)
    met = bringup.repair(model, "ort", tmp_path / "met", inputs=feeds, metric="cosine", at_least=0.1)
    assert met.verdict == "unchanged"
    missed = bringup.repair(model, "ort", tmp_path / "missed", inputs=feeds, metric="sqnr", at_least=80)
    assert ([change.rule for change in missed.rewrites], missed.fallback_nodes) == (["accuracy-level-0"], ())


def test_a_broken_int8_kernel_is_repaired_by_the_level(tmp_path):
    model, feeds, _ = int4_model()
    result = bringup.repair(model, scaled_products(1.5, (4,)), tmp_path, inputs=feeds)
    assert ([change.rule for change in result.rewrites], result.fallback_nodes) == (["accuracy-level-0"], ())


@pytest.mark.toolchain
def test_an_exact_backend_passes():
    model, feeds, _ = int4_model(outlier=300)
    assert bringup.check(model, "openvino", inputs=feeds).verdict == "pass"


def top(sorted_=0):
    return text_model(f"""g (float[2,12] x, float[2,12] z) => (float[2,4] y, float[2,4] picked)
        <int64[1] k = {{4}}> {{ t = Tanh(x)  [top] v, i = TopK<sorted = {sorted_}>(t, k)  y = Neg(v)
        picked = GatherElements<axis = 1>(z, i) }}""")


def choosing(*places):
    def change(node):
        return followed_by(node, "Gather", np.array(places), axis=1) if node.op_type == "TopK" else [node]

    return edited(change)


def test_any_order_of_an_unsorted_top_passes_with_all_that_follows_it(tmp_path):
    assert bringup.check(top(), choosing(2, 0, 3, 1), samples=3).verdict == "pass"
    assert bringup.diagnose(top(), choosing(2, 0, 3, 1), tmp_path).verdict == "pass"
    assert bringup.check(top(sorted_=1), choosing(2, 0, 3, 1)).verdict == "fail"


@pytest.mark.parametrize("places", [(2, 0, 3, 3), (2, 0, 1), (0,)])
def test_a_wrong_set_of_an_unsorted_top_is_a_fault(places, tmp_path):
    assert bringup.check(top(), choosing(*places)).verdict == "fail"
    fault = bringup.diagnose(top(), choosing(*places), tmp_path).faults[0]
    assert (fault.nodes, fault.unspecified) == (("top",), "")


def test_a_fault_beside_an_unsorted_top_is_found_alone(tmp_path):
    def change(node):
        if node.op_type == "TopK":
            return followed_by(node, "Gather", np.array([3, 2, 1, 0]), axis=1)
        return followed_by(node, "Add", np.float32(1)) if node.op_type == "Neg" else [node]

    assert [fault.ops for fault in bringup.diagnose(top(), edited(change), tmp_path).faults] == [("Neg",)]


def scatter_from_the_end(path, feeds):
    """Of two updates to one place it keeps the first, where ONNX Runtime keeps the last."""
    if any(node.op_type == "ScatterElements" for node in onnx.load(path).graph.node):
        _, *later = feeds
        feeds = feeds | {name: feeds[name][::-1].copy() for name in later}
    return compile_ort(path, "ORT_DISABLE_ALL")(feeds)


def negated_scatter(node):
    return followed_by(node, "Mul", np.float32(-1)) if node.op_type == "ScatterElements" else [node]


@pytest.mark.parametrize(
    ("backend", "indices", "is_open"),
    [(scatter_from_the_end, [11, 12, 11], True), (edited(negated_scatter), [11, 12, 13], False)],
)
def test_a_scatter_is_unspecified_only_if_it_writes_a_place_twice(backend, indices, is_open, tmp_path):
    model = text_model(
        "g (float[16] x, int64[3] i, float[3] u) => (float[16] y) { y = ScatterElements(x, i, u) }"
    )
    feeds = {"x": np.arange(1, 17, dtype=np.float32), "i": np.array(indices), "u": np.float32([3, 4, 5])}
    (fault,) = bringup.diagnose(model, backend, tmp_path, inputs=feeds).faults
    assert bool(fault.unspecified) == is_open


@pytest.mark.parametrize(("rows", "is_open"), [([1, 0], True), ([1, 1], False)])
def test_selected_boxes_are_unspecified_only_in_their_order(rows, is_open, tmp_path):
    def change(node):
        return followed_by(node, "Gather", np.array(rows)) if node.op_type == "NonMaxSuppression" else [node]

    model = text_model("""g (float[1,1,2] scores) => (int64[2,3] y)
        <float[1,2,4] boxes = {0,0,1,1, 5,5,6,6}, int64[1] most = {2}> {
        y = NonMaxSuppression(boxes, scores, most) }""")
    feeds = {"scores": np.float32([[[1, 2]]])}
    (fault,) = bringup.diagnose(model, edited(change), tmp_path, inputs=feeds).faults
    assert ("order of the boxes" in fault.unspecified) == is_open
