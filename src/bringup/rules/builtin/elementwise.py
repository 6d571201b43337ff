"""Elementwise functions from simpler ones, in forms that neither overflow nor cancel."""

import functools
import math

import numpy as np
import onnx_ir as ir

from bringup.rules.builder import Builder
from bringup.rules.draft import RuleDeclinedError
from bringup.rules.match import Match
from bringup.rules.rule import rule

_MOST_FACTORS = 8
_HUGE = 1e8  # From here, x * x + 1 is x * x even in float64.


def _log1p(m: Match, op: Builder, u: ir.Value) -> ir.Value:
    """Adding 1 would round a small `u` away, so there a series stands in."""
    small = 1e-3 if m.dtype(u) == ir.DataType.DOUBLE else 0.04
    series = op.Sub(1 / 3, op.Mul(u, 0.25))
    series = op.Mul(u, op.Sub(1.0, op.Mul(u, op.Sub(0.5, op.Mul(u, series)))))
    return op.Where(op.Less(u, small), series, op.Log(op.Add(u, 1.0)))


def _sign(op: Builder, x: ir.Value, otherwise: ir.Value) -> ir.Value:
    return op.Where(op.Less(x, 0.0), -1.0, op.Where(op.Greater(x, 0.0), 1.0, otherwise))


def _signed(op: Builder, x: ir.Value, size: ir.Value) -> ir.Value:
    """Give `size` the sign of `x`. A product keeps that of a zero too, which no comparison can see."""
    return op.Mul(size, _sign(op, x, x))


@rule("Asinh", "Acosh", "Atanh")
def inverse_hyperbolic_to_log(m: Match, op: Builder) -> ir.Value:
    """Asinh, Acosh and Atanh become logarithms."""

    def function(x: ir.Value) -> ir.Value:
        a = x if m.node.op_type == "Acosh" else op.Abs(x)
        if m.node.op_type == "Atanh":
            y = op.Mul(_log1p(m, op, op.Div(op.Add(a, a), op.Abs(op.Sub(1.0, a)))), 0.5)
            return _signed(op, x, op.Where(op.Greater(a, 1.0), math.nan, y))
        if m.node.op_type == "Acosh":
            root = op.Mul(op.Sqrt(over := op.Sub(a, 1.0)), op.Sqrt(op.Add(a, 1.0)))
            u = op.Add(over, root)
        else:
            u = op.Add(a, op.Div(square := op.Mul(a, a), op.Add(op.Sqrt(op.Add(square, 1.0)), 1.0)))
        y = op.Where(op.Greater(a, _HUGE), op.Add(op.Log(a), math.log(2)), _log1p(m, op, u))
        return y if m.node.op_type == "Acosh" else _signed(op, x, y)

    return op.widened(function, m.inputs[0])


@rule("Sinh", "Cosh")
def hyperbolic_to_exp(m: Match, op: Builder) -> ir.Value:
    """Cosh becomes Exp, and Sinh that times Tanh."""

    def function(x: ir.Value) -> ir.Value:
        root = op.Exp(op.Mul(op.Abs(x), 0.5))
        half = op.Mul(op.Mul(root, 0.5), root)
        cosh = op.Add(half, op.Div(0.25, half))
        return cosh if m.node.op_type == "Cosh" else op.Mul(cosh, op.Tanh(x))

    return op.widened(function, m.inputs[0])


@rule("Softplus", "Mish")
def softplus_to_log(m: Match, op: Builder) -> ir.Value:
    """Softplus, and Mish with it, become an Exp that cannot overflow and a logarithm."""

    def function(x: ir.Value) -> ir.Value:
        y = op.Add(op.Max(x, 0.0), _log1p(m, op, op.Exp(op.Neg(op.Abs(x)))))
        return y if m.node.op_type == "Softplus" else op.Mul(x, op.Tanh(y))

    return op.widened(function, m.inputs[0])


@rule("Relu", "LeakyRelu", "PRelu", "Sign", when=lambda m: m.dtype(m.inputs[0]).is_floating_point())
def piecewise_to_where(m: Match, op: Builder) -> ir.Value:
    """Relu, LeakyRelu, PRelu and Sign become comparisons and Where."""
    x = m.inputs[0]
    kind = m.node.op_type
    if kind == "Sign":
        return _sign(op, x, op.Abs(x))  # Either zero gives 0, and NaN stays.
    if kind == "LeakyRelu":  # Its alpha is float32, and may vanish in a narrower type.
        return op.widened(lambda x: op.Where(op.Less(x, 0.0), op.Mul(x, m.attribute("alpha")), x), x)
    return op.Where(op.Less(x, 0.0), 0.0 if kind == "Relu" else op.Mul(x, m["slope"]), x)


@rule("Round")
def round_to_floor(m: Match, op: Builder) -> ir.Value:
    """Round becomes Floor and comparisons. A half goes to the even neighbour."""

    def function(x: ir.Value) -> ir.Value:
        low = op.Floor(a := op.Abs(x))
        rest = op.Sub(a, low)
        half = op.Mul(low, 0.5)
        tie_up = op.And(op.Equal(rest, 0.5), op.Less(op.Floor(half), half))
        return _signed(op, x, op.Where(op.Or(op.Greater(rest, 0.5), tie_up), op.Add(low, 1.0), low))

    return op.widened(function, m.inputs[0])


@rule("Mod", when=lambda m: m.dtype("A") in (ir.DataType.INT32, ir.DataType.INT64))
def mod_to_div(m: Match, op: Builder) -> ir.Value:
    """Mod of integers becomes a division of numbers that are not negative, with the sign put back."""
    a = m["A"]
    b = m["B"]
    # Only numbers that are not negative are divided: compilers differ on which way the others round.
    # The smallest integer has no absolute value. So a negative `a` becomes |a| - 1, and counts from the top.
    is_negative = op.Less(a, 0)
    is_smallest = op.Equal(b, m.dtype(b).min)
    size = op.Where(is_negative, op.Sub(-1, a), a)
    step = op.Abs(op.Where(is_smallest, 1, b))
    rest = op.Where(is_smallest, size, op.Sub(size, op.Mul(op.Div(size, step), step)))
    top = op.Where(is_smallest, m.dtype(b).max, op.Sub(step, 1))  # |b| - 1
    rest = op.Where(is_negative, op.Sub(top, rest), rest)
    goes_below_zero = op.And(is_negative if m.attribute("fmod") else op.Less(b, 0), op.Greater(rest, 0))
    return op.Where(goes_below_zero, op.Sub(op.Sub(rest, top), 1), rest)


@rule("Pow", when=lambda m: m.constant("Y").size == 1 and m.rank("Y") <= m.rank("X"))
def pow_to_muls(m: Match, op: Builder) -> ir.Value:
    """A small whole power becomes Muls."""
    power = float(np.asarray(m.constant("Y"), np.float64).item())
    if not power.is_integer() or not 1 <= power <= _MOST_FACTORS:
        raise RuleDeclinedError(f"its power is not a whole number from 1 to {_MOST_FACTORS}")

    def product(x: ir.Value) -> ir.Value:
        return functools.reduce(op.Mul, [x] * int(power))

    return product(m["X"]) if power <= 2 else op.widened(product, m["X"])  # One Mul rounds once, as Pow does.


@rule("Mean", "Max", "Min", when=lambda m: m.node.op_type == "Mean" or len(m.inputs) > 2)
def variadic_to_pairs(m: Match, op: Builder) -> ir.Value:
    """Mean, and Max or Min of more than two, become operators on two values."""
    if m.node.op_type == "Mean":
        return op.widened(lambda *xs: op.Div(functools.reduce(op.Add, xs), float(len(xs))), *m.inputs)
    return functools.reduce(op.Max if m.node.op_type == "Max" else op.Min, m.inputs)
