"""A changed model that does not run, and one at another opset."""

import numpy as np
import onnx
import pytest

import bringup as library
from tests.precision.models import (
    anonymous,
    cnn,
    halved,
    images,
    normal,
    on_onnxruntime,
    quantised,
    with_weights,
)

MASKED = """g (float[2,8] x, int64[2,8] mask) => (float[2,4] y)
    <int64[2] rows = {4,4}, int64[2] back = {2,8}> {
    [keep] k = Cast<to=1>(mask) [bend] t = Tanh(x) [masked] m = Mul(t, k) [fold] f = Reshape(m, rows)
    [flip] n = Neg(f) [mix] s = MatMul(n, square) [unfold] u = Reshape(s, back) [dense] o = MatMul(u, w)
    [last] y = Softmax<axis=1>(o) }"""
FEEDS = {"x": normal(2, 8), "mask": np.arange(16).reshape(2, 8) % 2}


def original():
    return with_weights(MASKED, w=normal(8, 4), square=normal(4, 4, seed=1))


def node(model, name):
    return next(one for one in model.graph.node if one.name == name)


def cast_left():
    model = onnx.shape_inference.infer_shapes(halved(original()))
    node(model, "keep").attribute[0].i = onnx.TensorProto.FLOAT
    return model


def cast_left_undeclared():
    model = cast_left()
    del model.graph.value_info[:]
    return model


def stale_type():
    model = original()
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("t", onnx.TensorProto.FLOAT16, [2, 8]))
    return model


def weight_left():
    model = halved(original())
    next(one for one in model.graph.initializer if one.name == "w").CopyFrom(
        onnx.numpy_helper.from_array(normal(8, 4), "w")
    )
    return model


def edited(old, new):
    return lambda: with_weights(MASKED.replace(old, new), w=normal(8, 4), square=normal(4, 4, seed=1))


def unknown_operator():
    model = original()
    node(model, "bend").domain = "vendor"
    model.opset_import.add(domain="vendor", version=1)
    return model


@pytest.mark.parametrize(
    ("make", "culprit", "blame"),
    [
        (cast_left, "keep", "edit"),
        (cast_left_undeclared, "keep", "edit"),
        (stale_type, "bend", "edit"),
        (weight_left, "dense", "edit"),
        (edited("rows = {4,4}", "rows = {8,2}"), "fold", "edit"),  # Only `mix` minds.
        (edited("rows = {4,4}", "rows = {5,4}"), "fold", "edit"),
        (edited("Neg(f)", "Neg<axes=[0]>(f)"), "flip", "edit"),
        (edited("Neg(f)", "Neg(lost)"), "flip", "edit"),
        (edited("Neg(f)", "Neg(s)"), "flip", "edit"),
        (edited("Neg(f)", "Negate(f)"), "flip", "edit"),
        (edited("Neg(f)", "Neg(f) [again] n = Abs(f)"), "again", "edit"),
        (unknown_operator, "bend", "unknown"),
    ],
)
def test_the_broken_node_is_named_and_mended(make, culprit, blame, tmp_path):
    result = library.compare(original(), make(), inputs=FEEDS)
    assert (result.verdict, [(one.nodes, one.blame) for one in result.layers]) == (
        "fail",
        [((culprit,), blame)],
    )
    repaired = library.repair(make(), output=tmp_path, original=original(), inputs=FEEDS)
    assert (repaired.verdict, [one.nodes for one in repaired.rewrites]) == ("repaired", [(culprit,)])
    onnx.checker.check_model(repaired.result, full_check=True)
    outputs = (on_onnxruntime(one, FEEDS, optimised=True) for one in (repaired.result, original()))
    np.testing.assert_allclose(*outputs, atol=3e-3)


def test_a_second_fault_is_found_behind_a_break(tmp_path):
    changed = edited("Tanh(x)", "Tanh(lost)")()
    node(changed, "flip").op_type = "Abs"
    result = library.compare(original(), changed, inputs=FEEDS)
    assert [(one.nodes, one.cause) for one in result.layers] == [
        (("bend",), "does-not-run"),
        (("flip",), "other-nodes"),
    ]
    repaired = library.repair(changed, output=tmp_path, original=original(), inputs=FEEDS)
    assert [one.nodes for one in repaired.rewrites] == [("bend",), ("flip",)]


@pytest.mark.parametrize("rename", [lambda model: model, anonymous])
def test_a_broken_quantised_model_is_mended(rename, tmp_path):
    changed = rename(quantised(cnn(), [images(0)], tmp_path))
    pool = next(one for one in changed.graph.node if one.op_type == "MaxPool")
    pool.attribute.append(onnx.helper.make_attribute("axis", 1))
    assert library.compare(cnn(), changed, inputs=images(0)).layers[0].nodes == (pool.name,)
    repaired = library.repair(changed, output=tmp_path, original=cnn(), inputs=images(0))
    assert library.compare(cnn(), repaired.result, inputs=images(0)).verdict == "pass"


def test_a_file_that_is_cut_short_is_still_bad_input():
    with pytest.raises(library.ModelError, match="truncated"):
        library.compare(original(), original().SerializeToString()[:-40])


def at_opset(text, opset):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')


def test_a_repair_keeps_the_opset(tmp_path):
    text = "g (float[1,4,5] x) => (float[1,4,5] y) { t = Tanh(x) y = Softmax<axis=1>(t) }"
    result = library.repair(at_opset(text, 12), output=tmp_path, original=at_opset(text, 13))
    assert (result.verdict, onnx.load(result.result).opset_import[0].version) == ("repaired", 12)
    outputs = (on_onnxruntime(one, {"x": normal(1, 4, 5)}) for one in (result.result, at_opset(text, 13)))
    np.testing.assert_allclose(*outputs, atol=1e-6)
    assert not any("opset" in note for note in result.notes)


@pytest.mark.parametrize("operator", ["Relu", "Mish"])
def test_a_repair_says_when_it_cannot_keep_the_opset(operator, tmp_path):
    text = "g (float[8] x) => (float[8] y) { y = Mish(x) }"
    changed = at_opset(text.replace("Mish", operator), 17)
    result = library.repair(changed, output=tmp_path, original=at_opset(text, 18))
    assert result.verdict == "repaired"
    assert any("opset 18, and not the changed model's 17" in note for note in result.notes)
