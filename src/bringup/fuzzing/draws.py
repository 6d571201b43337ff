"""The random choices behind one case. The same key gives the same choices, on any machine.

A property-testing library would add a dependency for its shrinker, and `diagnose` shrinks already.
"""

import random
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from bringup.values.arrays import Array, is_float

T = TypeVar("T")
Shape = tuple[int, ...]
_SIZES = (1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8)
_PAST_VECTORS = (9, 16, 17, 33)  # Kernels treat whole vectors and the tail after them apart.


class NotValidError(Exception):
    """These choices make no valid case."""


class Draws:
    def __init__(self, key: str, changed: Sequence[int] = ()) -> None:
        """`changed` says which calls of `usually`, by their order, take an unusual value."""
        self._random = random.Random(key)
        self._changed = changed
        self.usual_choices = 0
        self._style = self.one("quarters", "quarters", "smooth", "smooth", "positive")

    def one(self, *choices: Any) -> Any:
        if not choices:
            raise NotValidError
        return choices[int(self._random.random() * len(choices))]

    def between(self, low: int, high: int) -> int:
        return int(self.one(*range(low, high + 1)))

    def several(self, count: int, low: int, high: int) -> list[int]:
        return [self.between(low, high) for _ in range(count)]

    def chance(self, share: float) -> bool:
        return self._random.random() < share

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return sorted(items, key=lambda _: self._random.random())

    def usually(self, usual: Any, *others: Any) -> Any:
        """Return what an optimiser's pattern expects here, unless this is the place of the near miss."""
        other = self.one(*others)
        self.usual_choices = self.usual_choices + 1
        return other if self.usual_choices - 1 in self._changed else usual

    def size(self) -> int:
        return int(self.one(*_SIZES))

    def shape(self, rank: int) -> Shape:
        sizes = [self.size() for _ in range(rank)]
        if rank and self.chance(0.15):
            sizes[self.one(-1, -1, 1 % rank)] = self.one(*_PAST_VECTORS)
        # Where all sizes are equal, an optimiser that takes the wrong axis gets no error, but wrong values.
        return (max(2, min(4, sizes[0])),) * rank if rank and self.chance(0.12) else tuple(sizes)

    def broadcasting_to(self, shape: Shape) -> Shape:
        rank = self.one(len(shape), self.between(0, len(shape)))
        return tuple(1 if self.chance(0.35) else size for size in shape[len(shape) - rank :])

    def axis(self, rank: int) -> int:
        return self.between(-rank, rank - 1)

    def axes(self, rank: int) -> list[int]:
        """Return some distinct axes, in any order, each counted from either end."""
        chosen = self.shuffled(range(rank))[: self.between(1, rank)]
        return [axis - rank * self.chance(0.3) for axis in (sorted(chosen) if self.chance(0.6) else chosen)]

    def numbers(self, shape: Sequence[int], low: float, high: float) -> Array:
        return np.random.RandomState(self._random.getrandbits(32)).uniform(low, high, tuple(shape))

    def integers(self, shape: Sequence[int], low: int, high: int) -> Array:
        """Both ends are included."""
        return np.asarray(np.floor(self.numbers(shape, low, high + 1)), np.int64)

    def values(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        """Quarters hold ties, zeros and repeats. Positive numbers keep logarithms and roots from NaN."""
        if dtype.kind == "b":
            return np.asarray(self.numbers(shape, 0, 1) < 0.5)
        is_positive = self._style == "positive" or dtype.kind == "u"
        if not is_float(dtype):
            return self.integers(shape, 0 if is_positive else -7, 9).astype(dtype)
        numbers = self.numbers(shape, 0.2 if is_positive else -3, 3)
        return np.asarray(np.round(numbers * 4) / 4 if self._style == "quarters" else numbers, dtype)
