"""Rules that change results by more than rounding."""

import math

import onnx_ir as ir

from bringup.rules.builder import Builder
from bringup.rules.match import Match
from bringup.rules.rule import rule

_CUBIC = 0.044715  # Of Hendrycks and Gimpel's form of GELU.


def _tanh_erf(op: Builder, x: ir.Value, scale: float) -> ir.Value:
    """Return about erf(scale * x)."""
    slope = 2 / math.sqrt(math.pi) * scale
    return op.Tanh(op.Mul(x, op.Add(op.Mul(op.Mul(x, x), 2 * _CUBIC * scale**2 * slope), slope)))


@rule("Erf", when=lambda m: m.dtype("input").is_floating_point(), approximate=True)
def erf_to_tanh(m: Match, op: Builder) -> ir.Value:
    """Erf becomes Tanh of a cubic, within 0.0004."""
    return _tanh_erf(op, m["input"], 1)


@rule("Gelu", approximate=True)
def gelu_to_tanh(m: Match, op: Builder) -> ir.Value:
    """Gelu becomes its form with Tanh, within 0.0005."""
    return op.Mul(op.Mul(m["X"], 0.5), op.Add(_tanh_erf(op, m["X"], math.sqrt(0.5)), 1.0))
