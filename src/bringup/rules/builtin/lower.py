"""Single operators written with simpler ones."""

import functools

import numpy as np
import onnx_ir as ir

from bringup.rules.builder import Builder
from bringup.rules.draft import RuleDeclinedError
from bringup.rules.match import Match
from bringup.rules.rule import rule


@rule("Sum")
def sum_to_adds(m: Match, op: Builder) -> ir.Value:
    """Sum becomes a chain of Adds."""
    if len(m.inputs) <= 2:  # There is no partial sum to overflow.
        return functools.reduce(op.Add, m.inputs)
    return op.widened(lambda *terms: functools.reduce(op.Add, terms), *m.inputs)


@rule("Clip")
def clip_to_max_min(m: Match, op: Builder) -> ir.Value:
    """Clip becomes Max and Min."""
    if m.opset < 8:
        raise RuleDeclinedError("Max does not broadcast before opset 8")
    y = m["input"]
    dtype = m.dtype("input")
    if dtype.is_integer() and dtype.itemsize < 4:
        raise RuleDeclinedError(f"few runtimes have Max and Min for {dtype.numpy()}")
    for name, bound in (("min", op.Max), ("max", op.Min)):
        limit = m.get(name) if m.opset >= 11 else m.attribute(name)
        if limit is None and dtype.is_floating_point():  # A missing bound still makes infinity finite.
            limit = getattr(dtype, name)
        elif isinstance(limit, ir.Value) and m.rank(limit):
            limit = op.Reshape(limit, [])
        with np.errstate(over="ignore"):
            y = y if limit is None else bound(y, limit)
    return y


@rule("MatMul", when=lambda m: m.rank("A") == m.rank("B") == 2)
def matmul_to_batched(m: Match, op: Builder) -> ir.Value:
    """A MatMul of two matrices becomes a batch of one."""
    return op.Squeeze(op.MatMul(op.Unsqueeze(m["A"], axes=[0]), op.Unsqueeze(m["B"], axes=[0])), axes=[0])


@rule("Pad", when=lambda m: m.attribute("mode") == "reflect")
def reflect_pad_to_slices(m: Match, op: Builder) -> ir.Value:
    """A reflecting Pad becomes Slice and Concat."""
    x = m["data"]
    dims = m.dims("data")
    pads = m.attribute("pads")
    axes = [axis % len(dims) for axis in m.attribute("axes") or range(len(dims))]
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if min(before, after) < 0 or (
            isinstance(size := dims[axis], int) and max(before, after) >= max(size, 1)
        ):
            raise RuleDeclinedError("it crops, or pads by the whole size of an axis")
        head = [op.slice(x, axis, before, 0, -1) if before > 1 else op.slice(x, axis, 1, 2)] if before else []
        tail = (
            [op.slice(x, axis, -2, -2 - after, -1) if after > 1 else op.slice(x, axis, -2, -1)]
            if after
            else []
        )
        x = op.Concat(*head, x, *tail, axis=axis) if head or tail else x
    return x
