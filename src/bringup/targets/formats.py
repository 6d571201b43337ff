"""Rounding real numbers to a target's number formats, in numpy or in a graph.

Ties go to the even neighbour.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from bringup.graph.emit import NodeList
from bringup.targets.numbers import AdaptivFloat, BFloat16, FixedPoint, Float16, Int8, NumberFormat
from bringup.values.arrays import Array, epsilon

_TYPES: dict[type, ir.DataType] = {Float16: ir.DataType.FLOAT16, BFloat16: ir.DataType.BFLOAT16}
# Each format is defined once, in ONNX's operators on float64. A NodeList makes nodes of that, and this,
# arrays.
_NUMPY: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "Div": np.divide, "Floor": np.floor, "Greater": np.greater, "Less": np.less,
    "Log": np.log, "Mul": np.multiply, "Pow": np.power, "Round": np.rint, "Where": np.where,
    "ReduceMax": lambda x, keepdims: np.max(x, initial=0),
}  # fmt: skip
Operators = Callable[..., Any]


@dataclass(frozen=True)
class Rounded:
    values: Array
    saturated: int  # How many were past the format's range.
    vanished: int  # How many were not zero, and are now.


def round_to(kind: NumberFormat, array: Array) -> Rounded:
    with np.errstate(all="ignore"):
        if type(kind) in _TYPES:
            held = array.astype(_TYPES[type(kind)].numpy()).astype(array.dtype)
            saturated = np.count_nonzero(np.isinf(held) & np.isfinite(array))
        else:
            near, held = _near_and_held(
                kind, lambda op, *xs, **more: _NUMPY[op](*xs, **more), array.astype(np.float64)
            )
            saturated = np.count_nonzero((near != held) & ~np.isnan(array))
        vanished = np.count_nonzero((held == 0) & (array != 0))
        return Rounded(np.asarray(held).astype(array.dtype), int(saturated), int(vanished))


def emit_rounding(kind: NumberFormat, emit: NodeList, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Emit nodes that give the `values` of `round_to`."""
    if type(kind) in _TYPES:
        return emit.cast(emit.cast(value, _TYPES[type(kind)]), dtype)
    return emit.cast(_near_and_held(kind, emit, emit.cast(value, ir.DataType.DOUBLE))[1], dtype)


def _near_and_held(kind: NumberFormat, op: Operators, x: Any) -> tuple[Any, Any]:
    """Return the nearest number if the format's range had no end, and the nearest that it holds."""
    if isinstance(kind, AdaptivFloat):
        return _adaptive(kind, op, x)
    if isinstance(kind, FixedPoint):
        step = 2.0**-kind.fraction_bits
        most = 2.0 ** (kind.integer_bits + kind.fraction_bits - 1) - 1
        least = -most - 1
    else:
        step = op("Div", _largest(op, x, 127.0), 127.0)
        least = -127.0
        most = 127.0
    steps = op("Round", op("Div", x, step))
    return op("Mul", steps, step), op("Mul", _at_least(op, _at_most(op, steps, most), least), step)


def _adaptive(kind: AdaptivFloat, op: Operators, x: Any) -> tuple[Any, Any]:
    """AdaptivFloat shifts its exponents to each tensor's largest value, and has no denormals."""
    unit = 2.0 ** (kind.exponent_bits + 1 - kind.bits)
    size = op("Abs", x)
    top = _power_of_two(op, _largest(op, x, 1.0))
    smallest = op("Mul", top, (1 + unit) * 2.0 ** (1 - 2**kind.exponent_bits))
    step = op("Mul", _power_of_two(op, _at_most(op, _at_least(op, size, smallest), 1e300)), unit)
    near = _at_least(op, op("Mul", op("Round", op("Div", size, step)), step), smallest)
    near = op("Where", op("Less", size, op("Mul", smallest, 0.5)), 0.0, near)
    sign = op("Where", op("Less", x, 0.0), -1.0, 1.0)
    return op("Mul", near, sign), op("Mul", _at_most(op, near, op("Mul", top, 2 - unit)), sign)


def _power_of_two(op: Operators, x: Any) -> Any:
    """Round down to one. The small term makes up for the logarithm's error at a power of two itself."""
    return op("Pow", 2.0, op("Floor", op("Add", op("Div", op("Log", x), math.log(2)), 1e-9)))


def _largest(op: Operators, x: Any, if_none: float) -> Any:
    size = op("Abs", x)
    largest = op("ReduceMax", op("Where", op("Less", size, math.inf), size, 0.0), keepdims=0)
    return op("Where", op("Greater", largest, 0.0), largest, if_none)


def _at_most(op: Operators, x: Any, bound: Any) -> Any:
    return op("Where", op("Greater", x, bound), bound, x)  # Unlike Min, it surely keeps a NaN.


def _at_least(op: Operators, x: Any, bound: Any) -> Any:
    return op("Where", op("Less", x, bound), bound, x)


def relative_step(kind: NumberFormat) -> float:
    """Return the gap between neighbours, as a share of a typical value."""
    if isinstance(kind, FixedPoint):
        return 2.0 ** (3 - kind.fraction_bits)  # Weights and activations are seldom much under 1/8.
    if isinstance(kind, AdaptivFloat):
        return 2.0 ** (kind.exponent_bits + 1 - kind.bits)
    return 2.0**-4 if isinstance(kind, Int8) else epsilon(_TYPES[type(kind)].numpy())


def format_name(kind: NumberFormat | None) -> str:
    if isinstance(kind, FixedPoint):
        return f"fixed<{kind.integer_bits},{kind.fraction_bits}>"
    if isinstance(kind, AdaptivFloat):
        return f"adaptivfloat<{kind.bits},{kind.exponent_bits}>"
    return "float" if kind is None else type(kind).__name__.lower()
