"""Faults that only some sizes of a dynamic model show."""

import onnx
import pytest

import bringup
from tests.support.models import text_model

AFFINE = "g (float[?,?] x, float[?,?] a, float[?,?] b) => (float[?,?] y) { p = MatMul(x, a) y = Add(p, b) }"


def test_check_tries_several_sizes_with_1_among_them():
    result = bringup.check(text_model(AFFINE), "ort")
    labels = [sample.label for sample in result.samples]
    assert result.verdict == "pass" and "sizes [1,1] [1,1] [1,1]" in labels and len(labels) > 3


@pytest.mark.parametrize(("backend", "ops"), [("iree", ("Add",)), ("tvm", ("MatMul",))])
def test_a_fault_of_dynamic_shapes_keeps_them_in_its_reproducer(tmp_path, backend, ops):
    fault = bringup.diagnose(text_model(AFFINE), backend, tmp_path).faults[0]
    inputs = onnx.load(fault.reproducer / "model.onnx").graph.input
    assert fault.ops == ops
    assert any(not dim.dim_value for info in inputs for dim in info.type.tensor_type.shape.dim)
