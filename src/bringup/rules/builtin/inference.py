"""Simplifying what only training needs."""

import numpy as np
import onnx_ir as ir

from bringup.graph.walk import writes
from bringup.rules.builder import Builder
from bringup.rules.draft import RuleDeclinedError
from bringup.rules.match import Match
from bringup.rules.rule import rule


@rule("Dropout")
def remove_dropout(m: Match, op: Builder) -> ir.Value:
    """Dropout goes, unless it trains or its mask is used."""
    if m.attribute("training_mode"):
        raise RuleDeclinedError("it is in training mode")
    return m.inputs[0]


@rule("Identity")
def remove_identity(m: Match, op: Builder) -> ir.Value:
    """Identity goes, unless it names an output."""
    return m.inputs[0]


def _scale_and_shift(m: Match, op: Builder) -> tuple[ir.Value, ir.Value, ir.DataType]:
    """Return a BatchNormalization's factor and offset for each channel, in at least float32."""
    if m.attribute("training_mode") or len(writes(m.node)) > 1 or m.attribute("spatial") == 0:
        raise RuleDeclinedError("it is in training mode, or not by channel")
    wide = ir.DataType.DOUBLE if ir.DataType.DOUBLE in map(m.dtype, m.inputs) else ir.DataType.FLOAT
    gamma, beta, mean, variance = (op.cast(value, wide) for value in m.inputs[1:])
    scale = op.Div(gamma, op.Sqrt(op.Add(variance, m.attribute("epsilon"))))
    return scale, op.Sub(beta, op.Mul(mean, scale)), wide


def _require_float16_range(m: Match, weight: ir.Value, bias: ir.Value) -> None:
    """A channel's factor can be so large or small that its weights become infinite, or lose their digits."""
    filters = np.abs(m.constant(weight))
    half = np.finfo(np.float16)
    peaks = filters.max(axis=tuple(range(1, filters.ndim)), initial=0)
    too_large = np.append(peaks, np.abs(m.constant(bias))) > half.max
    if too_large.any() or ((peaks > 0) & (peaks < half.smallest_normal)).any():
        raise RuleDeclinedError("the new weights would be out of the range of float16")


@rule("BatchNormalization")
def batchnorm_into_conv(m: Match, op: Builder) -> ir.Value | None:
    """BatchNormalization goes into the weights of the Conv before it."""
    if (conv := m.absorb("X", "Conv")) is None:
        return None
    x, weight, bias = (m.get(name, conv) for name in "XWB")
    assert weight is not None
    scale, shift, wide = _scale_and_shift(m, op)
    dtype = m.dtype(weight)
    scaled = op.Mul(op.cast(weight, wide), op.Reshape(scale, [-1] + [1] * (m.rank(weight) - 1)))
    shift = shift if bias is None else op.Add(op.Mul(op.cast(bias, wide), scale), shift)
    if dtype == ir.DataType.FLOAT16:
        _require_float16_range(m, scaled, shift)
    return op.like(conv, x, op.folded(op.cast(scaled, dtype)), op.folded(op.cast(shift, dtype)))


@rule("BatchNormalization")
def batchnorm_to_scale_shift(m: Match, op: Builder) -> ir.Value:
    """BatchNormalization becomes Mul and Add."""
    scale, shift, wide = _scale_and_shift(m, op)
    scale, shift = (op.folded(op.Reshape(v, [-1] + [1] * (m.rank("X") - 2))) for v in (scale, shift))
    return op.cast(op.Add(op.Mul(op.cast(m["X"], wide), scale), shift), m.dtype("X"))
