"""The grid of a uniform quantiser, and fitting one to values."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bringup.values.arrays import Array, is_float, limits_of

_LEAST_MASK = 5e3  # BERT's mask, -10,000, is the mildest in use.
_SHRINKS = np.geomspace(1, 1 / 64, 25)  # The ranges that are tried, as shares of the whole one.
_HEADROOM = 1.1  # Inputs that were not seen reach a little further.


@dataclass(frozen=True, eq=False)
class Grid:
    scale: Array
    zero: Array  # Its type is that of the quantised values.
    attributes: dict[str, Any] = field(default_factory=dict)  # Of the QuantizeLinear, such as `axis`.
    domain: str = ""
    clip: tuple[float, float] | None = None  # The levels, where a Clip leaves fewer than the type has.

    @property
    def is_plain(self) -> bool:
        """Whether it is one grid of integers for the whole tensor. Only such a one is fitted anew."""
        return self.scale.size == 1 and not is_float(self.zero.dtype)

    @property
    def levels(self) -> tuple[float, float]:
        """The least and the greatest quantised value."""
        limits = limits_of(self.zero.dtype)
        return self.clip or (float(limits.min), float(limits.max))

    @property
    def bits(self) -> int:
        if self.clip:
            return max(1, int(self.clip[1] - self.clip[0]).bit_length())
        return int(limits_of(self.zero.dtype).bits)

    @property
    def step(self) -> float:
        return float(self.scale.max())

    @property
    def bounds(self) -> tuple[float, float]:
        least, most = self.levels
        zero = int(self.zero.flat[0])
        return (least - zero) * self.step, (most - zero) * self.step

    def spread_over(self, values: Array) -> tuple[Array, Array] | None:
        """Return the scale and the zero point that each of the values has, or None if they do not fit."""
        scale = self.scale
        zero = self.zero.astype(scale.dtype)
        if scale.size == 1:
            return scale.reshape(()), zero.reshape(())
        axis = self._setting("axis", 1)
        if not -values.ndim <= axis < values.ndim or zero.shape != scale.shape:
            return None
        if block := self._setting("block_size", 0):
            places = np.arange(values.shape[axis]) // block
            return scale.take(places, axis), zero.take(places, axis)
        shape = [-1 if at == axis % values.ndim else 1 for at in range(values.ndim)]
        return (scale.reshape(shape), zero.reshape(shape)) if scale.size == values.shape[axis] else None

    def integers_of(self, values: Array) -> Array | None:
        """Return what QuantizeLinear gives, if that is integers."""
        if is_float(self.zero.dtype) or (spread := self.spread_over(values)) is None:
            return None
        scale, zero = spread
        with np.errstate(all="ignore"):
            steps = np.rint(values / scale).astype(np.float64) + zero
            return np.asarray(np.clip(steps, *self.levels)).astype(self.zero.dtype)

    def _setting(self, name: str, default: int) -> int:
        return int(self.attributes[name].as_int()) if name in self.attributes else default

    def applied(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(np.clip(np.rint(values / self.step) * self.step, *self.bounds))

    def spanning(self, low: float, high: float, dtype: Any = None) -> Grid:
        """Return a grid like this for another range. A signed one that is centred on 0 stays so."""
        made = replace(self, zero=self.zero.astype(dtype), clip=None) if dtype else self
        least, most = made.levels
        low = min(low, 0.0)
        high = max(high, 0.0)
        if least < 0 and not self.zero.any():
            step = max(-low, high) / most or 1.0
            zero = 0
        else:
            step = (high - low) / (most - least) or 1.0
            zero = round(least - low / step)
        return replace(
            made, scale=np.array(step, self.scale.dtype), zero=np.array(zero, made.zero.dtype), attributes={}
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
        return self.spanning(2 * low, 2 * high, np.int16 if limits_of(self.zero.dtype).min < 0 else np.uint16)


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
