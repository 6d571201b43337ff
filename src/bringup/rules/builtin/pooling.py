"""Pooling without the attributes that compilers get wrong, or without pooling at all."""

import functools

import numpy as np
import onnx_ir as ir

from bringup.rules.builder import END, Builder
from bringup.rules.draft import RuleDeclinedError
from bringup.rules.match import Match
from bringup.rules.rule import rule
from bringup.rules.windows import Window, spatial_pads, windows_of
from bringup.values.arrays import Array

_MOST_SLICES = 64


def _padded(m: Match, op: Builder, x: ir.Value, windows: list[Window]) -> ir.Value:
    if not m.dtype("X").is_floating_point():
        raise RuleDeclinedError("it pools integers")
    if not any(pads := spatial_pads(windows)):
        return x
    fill = -np.inf if m.node.op_type == "MaxPool" else 0.0
    return op.Pad(x, pads=pads, **{"constant_value" if m.opset >= 11 else "value": fill})


def _starts(window: Window, size: int) -> Array:
    last = size + window.after + window.overhang - window.span
    return np.arange(-window.before, last + 1, window.stride)


def _counts(m: Match, windows: list[Window]) -> Array:
    """Return how many elements each average is over."""
    counts = np.ones(())
    padding = m.attribute("count_include_pad")
    for window in windows:
        if not window.overhang and (padding or not window.before + window.after):
            along = np.array([window.kernel])
        elif window.size is None:
            raise RuleDeclinedError("what it divides by depends on a size that is not fixed")
        else:
            places = _starts(window, window.size)[:, None] + np.arange(0, window.span, window.dilation)
            low, high = (-window.before, window.size + window.after) if padding else (0, window.size)
            along = ((places >= low) & (places < high)).sum(axis=1)
        counts = counts[..., None] * along
    if not counts.all():
        raise RuleDeclinedError("one of its windows holds only padding")
    return counts


@rule("MaxPool", "AveragePool")
def pool_to_padded_pool(m: Match, op: Builder) -> ir.Value | None:
    """Padding and ceil_mode become a Pad before the pool."""
    windows = windows_of(m)
    if not any(spatial_pads(windows)) and not m.attribute("ceil_mode"):
        return None
    dilations = [window.dilation for window in windows]
    y: ir.Value = getattr(op, m.node.op_type)(
        _padded(m, op, m["X"], windows),
        kernel_shape=[window.kernel for window in windows],
        strides=[window.stride for window in windows],
        dilations=dilations if max(dilations) > 1 else None,
    )
    if m.node.op_type == "MaxPool":
        return y
    correction = np.prod([window.kernel for window in windows]) / _counts(m, windows)
    return y if (correction == 1).all() else op.Mul(y, correction)


@rule("MaxPool", "AveragePool", "LpPool")
def pool_to_slices(m: Match, op: Builder) -> ir.Value:
    """A pool becomes Max or Add over strided slices, one axis at a time."""
    windows = windows_of(m)
    kind = m.node.op_type
    if sum(window.kernel for window in windows) > _MOST_SLICES:
        raise RuleDeclinedError("its kernel is too large")
    y = m["X"] if kind == "MaxPool" else op.wide(m["X"])
    y = op.Pow(op.Abs(y), float(m.attribute("p"))) if kind == "LpPool" else y
    y = _padded(m, op, y, windows)
    for axis, window in enumerate(windows, 2):
        offsets = range(0, window.span, window.dilation)
        parts = [op.slice(y, axis, at, at + 1 - window.span or END, window.stride) for at in offsets]
        y = functools.reduce(op.Max if kind == "MaxPool" else op.Add, parts)
    if kind == "MaxPool":
        return y
    y = op.Pow(y, 1 / m.attribute("p")) if kind == "LpPool" else op.Div(y, _counts(m, windows))
    return op.cast(y, m.dtype("X"))


@rule("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool", when=lambda m: m.rank("X") > 2)
def global_pool_to_reduce(m: Match, op: Builder) -> ir.Value:
    """A global pool becomes a reduction."""
    axes = list(range(2, m.rank("X")))
    if m.node.op_type == "GlobalLpPool":
        power = float(m.attribute("p"))
        return op.widened(
            lambda x: op.Pow(op.ReduceSum(op.Pow(op.Abs(x), power), axes=axes), 1 / power), m["X"]
        )
    if m.node.op_type == "GlobalMaxPool":
        return op.ReduceMax(m["X"], axes=axes)
    return op.widened(lambda x: op.ReduceMean(x, axes=axes), m["X"])
