"""Inputs that hold special values. Each sample has one kind, so that a NaN does not hide the others."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from bringup.values.arrays import Array, Feeds, is_float, limits_of
from bringup.values.case import InputSet

_SMALL = 64  # Elements. A smaller input meets too few pairs of values in one sample, so it gets several.
_DRAWS_IF_SMALL = 3
# Some of these spread through a model, and then hide all else. Those go into few elements.
_FEW, _MANY = 0.0, 0.6


def _float_ends(dtype: np.dtype[np.generic]) -> Sequence[float]:
    info = limits_of(dtype)
    return [float(info.max), float(info.min), float(info.tiny), -float(info.tiny)]


def _integer_ends(dtype: np.dtype[np.generic]) -> Sequence[int]:
    info = limits_of(dtype)
    return [int(info.max), int(info.max) - 1, int(info.min), int(info.min) + 1]


def _large_integers(dtype: np.dtype[np.generic]) -> Sequence[int]:
    """The first that float16, float32, int32 and float64 cannot hold."""
    numbers = [2**11 + 1, 2**24 + 1, 2**24 + 3, 2**30 + 7, 2**31 + 5, 2**53 + 1]
    return [number for number in numbers[dtype.itemsize > 2 :] if number <= limits_of(dtype).max]


def _negative_integers(dtype: np.dtype[np.generic]) -> Sequence[int]:
    return [-1, -2, -3, -7] if limits_of(dtype).min <= -7 else []


Choices = Callable[[np.dtype[np.generic]], Sequence[float]]
# Each kind with the share of elements that it takes, and its values for floats and for integers.
_KINDS: dict[str, tuple[float, Choices | None, Choices | None]] = {
    "NaN": (_FEW, lambda _: [np.nan], None),
    "infinities": (_FEW, lambda _: [np.inf, -np.inf], None),
    "signed zeros": (_MANY, lambda _: [0.0, -0.0], lambda _: [0]),
    "ties": (1.0, lambda _: [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5], None),
    "negative whole numbers": (_MANY, lambda _: [-1.0, -2.0, -3.0, 2.0, 3.0], _negative_integers),
    "large numbers": (_MANY, lambda _: [-1000.0, -100.0, -30.0, 30.0, 100.0, 1000.0], _large_integers),
    "the ends of the range": (_FEW, _float_ends, _integer_ends),
}


def special_inputs(feeds: Feeds, names: Collection[str], seed: int) -> Iterator[InputSet]:
    """Yield `feeds` with special values in the inputs of these `names`, which are data and not settings."""
    arrays = {name: value for name, value in feeds.items() if name in names and isinstance(value, np.ndarray)}
    arrays = {name: array for name, array in arrays.items() if array.size and array.dtype.kind in "fiuV"}
    draws = _DRAWS_IF_SMALL if any(array.size < _SMALL for array in arrays.values()) else 1
    random = np.random.default_rng(seed)
    for kind, (share, for_floats, for_integers) in _KINDS.items():
        for draw in range(draws):
            changed = {}
            for name, array in arrays.items():
                choose = for_floats if is_float(array.dtype) else for_integers
                if choose and (choices := choose(array.dtype)):
                    changed[name] = _sprinkled(array, choices, share, random)
            # One input may be a divisor or an exponent that makes the others' values invalid, or moot.
            if draw and len(changed) > 1:
                changed = dict([list(changed.items())[(draw - 1) % len(changed)]])
            if changed:
                yield InputSet(f"{kind}, draw {draw + 1}" if draws > 1 else kind, {**feeds, **changed})


def _sprinkled(array: Array, choices: Sequence[float], share: float, random: np.random.Generator) -> Array:
    number = max(round(share * array.size), min(len(choices), (array.size + 1) // 2))
    made = np.array(array, order="C")
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.resize(random.permutation(np.array(choices, array.dtype)), number)
    made.reshape(-1)[random.choice(array.size, number, replace=False)] = values
    return made
