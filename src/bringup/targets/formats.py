"""Rounding real numbers to a target's number formats. Ties go to the even neighbour."""

from dataclasses import dataclass

import numpy as np

from bringup.targets.numbers import AdaptivFloat, FixedPoint, Int8, NumberFormat
from bringup.values.arrays import Array


@dataclass(frozen=True)
class Rounded:
    values: Array
    saturated: int  # How many were past the format's range.
    vanished: int  # How many were not zero, and are now.


def round_to(kind: NumberFormat, array: Array) -> Rounded:
    exact = array.astype(np.float64)
    with np.errstate(all="ignore"):
        if isinstance(kind, FixedPoint):
            step, reach = 2.0**-kind.fraction_bits, 2.0 ** (kind.integer_bits - 1)
            near = np.rint(exact / step) * step
            held = np.clip(near, -reach, reach - step)
        elif isinstance(kind, AdaptivFloat):
            near, held = _adaptive(kind, exact)
        elif isinstance(kind, Int8):
            scale = _largest(exact) / 127 or 1.0
            near = np.rint(exact / scale) * scale
            held = np.clip(np.rint(exact / scale), -127, 127) * scale
        else:
            held = exact.astype(np.float16).astype(np.float64)
            near = np.where(np.isinf(held), exact, held)
        saturated = np.count_nonzero((near != held) & ~np.isnan(exact))
        vanished = np.count_nonzero((held == 0) & (exact != 0))
        return Rounded(np.asarray(held).astype(array.dtype), int(saturated), int(vanished))


def _largest(exact: Array) -> float:
    return float(np.abs(exact).max(initial=0, where=np.isfinite(exact)))


def _adaptive(kind: AdaptivFloat, exact: Array) -> tuple[Array, Array]:
    """AdaptivFloat shifts its exponents to each tensor's largest value, and has no denormals."""
    mantissa, size = kind.bits - 1 - kind.exponent_bits, np.abs(exact)
    top = int(np.frexp(_largest(exact) or 1.0)[1]) - 1
    smallest = np.ldexp(1 + 2.0**-mantissa, top - (2**kind.exponent_bits - 1))
    step = np.ldexp(1.0, np.frexp(size)[1] - 1 - mantissa)
    near = np.where(size < smallest / 2, 0, np.maximum(np.rint(size / step) * step, smallest))
    largest = np.ldexp(2 - 2.0**-mantissa, top)
    return np.copysign(near, exact), np.copysign(np.minimum(near, largest), exact)


def relative_step(kind: NumberFormat) -> float:
    """Return the gap between neighbours, as a share of a typical value."""
    if isinstance(kind, FixedPoint):
        return 2.0 ** (3 - kind.fraction_bits)  # Weights and activations are seldom much under 1/8.
    if isinstance(kind, AdaptivFloat):
        return 2.0 ** (kind.exponent_bits + 1 - kind.bits)
    return 2.0**-4 if isinstance(kind, Int8) else 2.0**-10


def format_name(kind: NumberFormat | None) -> str:
    if isinstance(kind, FixedPoint):
        return f"fixed<{kind.integer_bits},{kind.fraction_bits}>"
    if isinstance(kind, AdaptivFloat):
        return f"adaptivfloat<{kind.bits},{kind.exponent_bits}>"
    return "float" if kind is None else type(kind).__name__.lower()
