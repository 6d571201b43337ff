"""The grid of a uniform quantiser, and fitting one to values."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from bringup.values.arrays import Array, is_float

_LEAST_MASK = 5e3  # BERT's mask, -10,000, is the mildest in use.
_SHRINKS = np.geomspace(1, 1 / 64, 25)  # The ranges that are tried, as shares of the whole one.
_HEADROOM = 1.1  # Inputs that were not seen reach a little further.


@dataclass(frozen=True, eq=False)
class Grid:
    scale: Array
    zero: Array  # Its type is that of the quantised values.
    attributes: dict[str, Any] = field(default_factory=dict)  # Of the QuantizeLinear, such as `axis`.
    domain: str = ""

    @property
    def is_plain(self) -> bool:
        """Whether it is one grid of integers for the whole tensor. Only such a one is fitted anew."""
        return self.scale.size == 1 and not is_float(self.zero.dtype)

    @property
    def bits(self) -> int:
        return 8 if is_float(self.zero.dtype) else int(_limits(self.zero.dtype).bits)

    @property
    def step(self) -> float:
        return float(self.scale.max())

    @property
    def bounds(self) -> tuple[float, float]:
        limits = _limits(self.zero.dtype)
        zero = int(self.zero.flat[0])
        return (int(limits.min) - zero) * self.step, (int(limits.max) - zero) * self.step

    def applied(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(np.clip(np.rint(values / self.step) * self.step, *self.bounds))

    def spanning(self, low: float, high: float, dtype: Any = None) -> Grid:
        """Return a grid like this for another range. A signed one that is centred on 0 stays so."""
        dtype = np.dtype(dtype or self.zero.dtype)
        least = int(_limits(dtype).min)
        most = int(_limits(dtype).max)
        low = min(low, 0.0)
        high = max(high, 0.0)
        if least < 0 and not self.zero.any():
            step = max(-low, high) / most or 1.0
            zero = 0
        else:
            step = (high - low) / (most - least) or 1.0
            zero = round(least - low / step)
        return replace(
            self, scale=np.array(step, self.scale.dtype), zero=np.array(zero, dtype), attributes={}
        )

    def fitted(self, values: Array) -> Grid:
        """Return the grid with the least squared error on values. Masks are left to saturate."""
        low, high = _span(values)
        plain = without_masks(values)
        if plain.size < values.size:
            return self.spanning(low, high)
        reach = max(-low, high)
        grids = (self.spanning(max(low, -reach * share), min(high, reach * share)) for share in _SHRINKS)
        return min(grids, key=lambda grid: float(np.square(grid.applied(plain) - plain).sum()))

    def with_16_bits(self, values: Array) -> Grid:
        low, high = _span(values)  # With 256 times the steps, room to spare costs next to nothing.
        return self.spanning(2 * low, 2 * high, np.int16 if _limits(self.zero.dtype).min < 0 else np.uint16)


def _limits(dtype: Any) -> Any:
    return ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]


def _span(values: Array) -> tuple[float, float]:
    plain = without_masks(values)
    low, high = (_HEADROOM * float(end) for end in (plain.min(initial=0), plain.max(initial=0)))
    # What is masked must still be far under all the rest, for a Softmax to give it no weight.
    return (low - max(16.0, high - low) if plain.size < values.size else low), high


def without_masks(values: Array) -> Array:
    """Return the finite values, flat, less any that are all one huge negative number, as a mask's are."""
    flat = values.astype(np.float64).ravel()
    flat = flat[np.isfinite(flat)]
    lowest = flat.min(initial=0)
    if lowest > -_LEAST_MASK:
        return flat
    rest = flat[flat > 0.95 * lowest]
    return rest if np.abs(rest).max(initial=0) < -0.05 * lowest else flat


def sampled(values: Array, most: int = 1 << 15) -> Array:
    """Return some of a tensor's values, with its largest and smallest ones, which decide a range."""
    flat = values.ravel()
    if flat.size <= most:
        return flat.copy()
    some = flat[np.random.default_rng(0).integers(flat.size, size=most)]
    return np.append(some, [np.fmin.reduce(flat), np.fmax.reduce(flat)])
