"""Reductions in their plainest forms."""

import math

import numpy as np
import onnx_ir as ir

from bringup.rules.builder import Builder
from bringup.rules.draft import RuleDeclinedError
from bringup.rules.match import Match
from bringup.rules.rule import rule

_SIMPLE = ("ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd")
_SUMS = ("ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
_BEFORE_START = -(2**63) + 1  # As the end of a backward slice.


def _axes(m: Match) -> list[int]:
    rank = m.rank("data")
    given = m.attribute("axes")
    if not rank or 0 in m.dims("data") or (not given and m.attribute("noop_with_empty_axes")):
        raise RuleDeclinedError("it has nothing to reduce")
    return sorted({axis % rank for axis in given or range(rank)})


def _shaped(m: Match, op: Builder, y: ir.Value, axes: list[int]) -> ir.Value:
    return y if m.attribute("keepdims") else op.Squeeze(y, axes=axes)


def _reversed(op: Builder, x: ir.Value, axis: int) -> ir.Value:
    return op.slice(x, axis, -1, _BEFORE_START, -1)


@rule(*_SIMPLE)
def reduce_axis_by_axis(m: Match, op: Builder) -> ir.Value | None:
    """A reduction becomes one for each axis, counted from the front, that keeps its dimension."""
    y = m["data"]
    axes = _axes(m)
    if m.attribute("keepdims") and len(axes) == 1 and m.attribute("axes") == axes:
        return None

    def reduce(x: ir.Value) -> ir.Value:
        for axis in reversed(axes):
            x = getattr(op, m.node.op_type)(x, axes=[axis])
        return x

    has_partial_results = len(axes) > 1 and m.node.op_type in ("ReduceSum", "ReduceProd")
    if has_partial_results and m.dtype(y).is_integer():
        raise RuleDeclinedError("a partial result may overflow, and ONNX Runtime then saturates")
    return _shaped(m, op, op.widened(reduce, y) if has_partial_results else reduce(y), axes)


@rule(*_SUMS, when=lambda m: m.dtype("data").is_floating_point())
def reduce_to_sum(m: Match, op: Builder) -> ir.Value:
    """Means, norms and logarithms of sums become a ReduceSum with elementwise operators."""
    axes = _axes(m)
    kind = m.node.op_type
    dtype = m.dtype("data")
    x = op.wide(m["data"])
    if kind == "ReduceLogSumExp":
        top = op.ReduceMax(x, axes=axes)
        top = op.Where(op.Less(op.Abs(top), np.inf), top, 0.0)
        y = op.Add(op.Log(op.ReduceSum(op.Exp(op.Sub(x, top)), axes=axes)), top)
    elif kind == "ReduceMean":
        sizes = [size for axis in axes if isinstance(size := m.dims("data")[axis], int)]
        if len(sizes) < len(axes):
            raise RuleDeclinedError("the size of an axis that it reduces is not fixed")
        y = op.Div(op.ReduceSum(x, axes=axes), float(math.prod(sizes)))
    elif kind in ("ReduceL2", "ReduceSumSquare"):
        y = op.ReduceSum(op.Mul(x, x), axes=axes)
        y = op.Sqrt(y) if kind == "ReduceL2" else y
    else:
        y = op.ReduceSum(op.Abs(x), axes=axes) if kind == "ReduceL1" else op.Log(op.ReduceSum(x, axes=axes))
    return _shaped(m, op, op.cast(y, dtype), axes)


@rule("ArgMax", "ArgMin", when=lambda m: m.attribute("select_last_index"))
def last_index_by_reversing(m: Match, op: Builder) -> ir.Value:
    """ArgMax or ArgMin with select_last_index becomes the first index in the reversed data."""
    x = m["data"]
    axis = m.attribute("axis") % m.rank("data")
    size = m.dims("data")[axis]
    last = size - 1 if isinstance(size, int) else op.Sub(op.Gather(op.Shape(x), np.int64(axis)), 1)
    first = getattr(op, m.node.op_type)(_reversed(op, x, axis), axis=axis, keepdims=m.attribute("keepdims"))
    return op.Sub(last, first)


@rule("CumSum", when=lambda m: m.attribute("exclusive") or m.attribute("reverse"))
def cumsum_to_plain(m: Match, op: Builder) -> ir.Value:
    """An exclusive or reversed CumSum becomes a plain one on shifted or reversed data."""
    rank = m.rank("x")
    axis = int(m.constant("axis").item()) % rank
    y = _reversed(op, m["x"], axis) if m.attribute("reverse") else m["x"]
    if m.attribute("exclusive"):
        y = op.slice(op.Pad(y, pads=[int(at == axis) for at in range(2 * rank)]), axis, 0, -1)
    y = op.CumSum(y, np.int64(axis))
    return _reversed(op, y, axis) if m.attribute("reverse") else y
