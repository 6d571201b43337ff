"""The reference gives the same right answers on every CPU, where ONNX Runtime's own kernels do not."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import bringup

U8, S8 = np.uint8, np.int8


def extreme(dtype, shape, seed):
    """Large values of one sign, whose products overflow 16 bits in pairs."""
    top = np.iinfo(dtype).max
    return np.random.default_rng(seed).integers(top - 20, top + 1, shape).astype(dtype)


def one_node(op, arrays, output, domain="", **attributes):
    """The first array is the input, and the others are weights."""
    names = [f"in{at}" for at in range(len(arrays))]
    x = helper.make_tensor_value_info(
        "in0", helper.np_dtype_to_tensor_dtype(arrays[0].dtype), arrays[0].shape
    )
    y = helper.make_tensor_value_info("y", helper.np_dtype_to_tensor_dtype(np.dtype(output)), None)
    weights = [numpy_helper.from_array(np.asarray(a), n) for a, n in zip(arrays[1:], names[1:], strict=True)]
    graph = helper.make_graph(
        [helper.make_node(op, names, ["y"], "it", None, domain, **attributes)], "g", [x], [y], weights
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    return onnx.shape_inference.infer_shapes(model), {"in0": arrays[0]}


def on_reference(model, feeds):
    return bringup.run(model, "reference", inputs=feeds).outputs["y"]


@pytest.mark.parametrize(("left", "right"), [(U8, S8), (S8, S8), (S8, U8), (U8, U8)])
def test_integer_products_are_exact(left, right):
    a, b = extreme(left, (4, 64), 0), extreme(right, (64, 8), 1)
    exact = a.astype(np.int32) @ b.astype(np.int32)
    np.testing.assert_array_equal(on_reference(*one_node("MatMulInteger", [a, b], np.int32)), exact)
    x, w = a.T.reshape(1, 64, 4, 1), b.T.reshape(8, 64, 1, 1)
    y = on_reference(*one_node("ConvInteger", [x, w, left(3), right(2)], np.int32))
    np.testing.assert_array_equal(y[0, :, :, 0].T, (a.astype(np.int32) - 3) @ (b.astype(np.int32) - 2))


@pytest.mark.parametrize("left", [U8, S8])
@pytest.mark.parametrize("op", ["QLinearMatMul", "QLinearConv", "QGemm", "MatMulIntegerToFloat"])
def test_quantised_products_are_right_to_a_step(left, op):
    a, b, one, step = extreme(left, (4, 64), 0), extreme(S8, (64, 8), 1), np.float32(1), np.float32(2**14)
    exact = (a.astype(np.int32) - 1) @ b.astype(np.int32) / step
    if op == "MatMulIntegerToFloat":
        case = one_node(op, [a, b, one, one / step, left(1)], np.float32, "com.microsoft")
    elif op == "QGemm":
        arrays = [a, one, left(1), b, one, S8(0), np.zeros(8, np.int32), step, left(0)]
        case = one_node(op, arrays, left, "com.microsoft")
    else:
        x, w = (a.T.reshape(1, 64, 4, 1), b.T.reshape(8, 64, 1, 1)) if op == "QLinearConv" else (a, b)
        case = one_node(op, [x, one, left(1), w, one, S8(0), step, left(0)], left)
    y = on_reference(*case)
    np.testing.assert_allclose(y[0, :, :, 0].T if y.ndim == 4 else y, exact, atol=0.501)


def test_a_dynamically_quantised_product_is_right():
    a, b = extreme(U8, (4, 64), 0).astype(np.float32), extreme(S8, (64, 8), 1)
    a[0, 0] = 255
    y = on_reference(*one_node("DynamicQuantizeMatMul", [a, b, np.float32(1)], np.float32, "com.microsoft"))
    np.testing.assert_allclose(y, a @ b, rtol=1e-6)


def test_products_in_bodies_and_functions_are_exact_too():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17, "l" : 1]>
        g (uint8[4,64] a, int8[64,8] b) => (int32[4,8] y) <bool yes = {1}> { y = If(yes) <
            then_branch = t () => (int32[4,8] p) { p = l.Product(a, b) },
            else_branch = e () => (int32[4,8] q) { q = MatMulInteger(a, b) }> }
        <domain: "l", opset_import: ["" : 17]> Product (a, b) => (y) { y = MatMulInteger(a, b) }""")
    a, b = extreme(U8, (4, 64), 0), extreme(S8, (64, 8), 1)
    np.testing.assert_array_equal(
        on_reference(model, {"a": a, "b": b}), a.astype(np.int32) @ b.astype(np.int32)
    )


def test_ort_is_blamed_only_where_it_saturates_and_with_the_cure(tmp_path):
    a, b = extreme(U8, (4, 64), 0), extreme(S8, (64, 8), 1)
    model, feeds = one_node("MatMulInteger", [a, b], np.int32)
    is_exact = (bringup.run(model, "ort", inputs=feeds).outputs["y"] == a.astype(int) @ b.astype(int)).all()
    faults = bringup.diagnose(model, "ort", tmp_path, inputs=feeds).faults
    cures = [] if is_exact else [("ort:session.x64quantprecision=1", False)]
    assert [(fault.cured_by, fault.disputed) for fault in faults] == cures
    assert bringup.check(model, "iree", inputs=feeds).verdict == "pass"


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
def test_a_nan_in_any_place_reaches_an_extreme(op):
    x = np.where(np.eye(20, 19), np.nan, np.arange(19)).astype(np.float32)
    y = on_reference(*one_node(op, [x], np.float32, axes=[1], keepdims=0))
    np.testing.assert_array_equal(y, x.max(1) if op == "ReduceMax" else x.min(1))


def test_a_backend_that_keeps_the_nan_needs_no_repair(tmp_path):
    x = np.float32([[1, 2, 3, np.nan], [0, 5, 1, 2]])
    model, feeds = one_node("ReduceMax", [x], np.float32, axes=[1], keepdims=0)
    assert bringup.repair(model, "tvm", tmp_path, inputs=feeds).verdict == "unchanged"
