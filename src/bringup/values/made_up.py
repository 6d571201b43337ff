"""Arrays that can stand in for a user's in a bug report: of the same kind, with none of their contents."""

import numpy as np

from bringup.values.arrays import Array, is_float, is_text, limits_of, widen

_MOST_DRAWN = 1_000_003  # Elements. A larger array repeats them, with a period that no row's length shares.


def made_up_like(array: Array, random: np.random.Generator) -> Array:
    """Return random values of an array's type and shape.

    Faults and speed often depend on the kind of a value, so floats keep their mix of signs, powers of two,
    zeros, subnormals, infinities and NaN. Nothing of the digits or of the order is kept.
    """
    if not array.size:
        return array
    step = -(-array.size // _MOST_DRAWN)
    drawn = _drawn_like(array.flat[::step], random)
    return np.resize(drawn, array.shape)


def rounded(array: Array) -> Array:
    """Keep two significant digits."""
    wide = widen(array)
    with np.errstate(all="ignore"):
        unit = 10.0 ** (np.floor(np.log10(np.abs(wide))) - 1)
        return np.where(np.isfinite(wide) & (unit > 0), np.round(wide / unit) * unit, wide)


def _drawn_like(some: Array, random: np.random.Generator) -> Array:
    if is_text(some.dtype):
        return _words(some, random)
    if some.dtype.kind == "b":
        return np.asarray(random.random(some.size) < some.mean())
    if some.dtype.kind == "c":
        return (_floats(some.real, random) + 1j * _floats(some.imag, random)).astype(some.dtype)
    return _floats(some, random) if is_float(some.dtype) else _integers(some, random)


def _words(some: Array, random: np.random.Generator) -> Array:
    words = np.array([f"word{number}" for number in random.permutation(some.size)])
    words = words.astype(bytes) if isinstance(some[0], bytes) else words
    return words.astype(object) if some.dtype.kind == "O" else words


def _floats(some: Array, random: np.random.Generator) -> Array:
    # The seed is no secret, so a shuffle alone could be undone. Sorting loses the order for good.
    wide = random.permutation(np.sort(widen(some)))
    is_number = np.isfinite(wide) & (wide != 0)
    sizes = np.ldexp(random.uniform(0.5, 1, wide.size), np.frexp(wide)[1])
    if (wide[is_number] == np.floor(wide[is_number])).all():
        sizes = np.floor(sizes)
    sizes = np.minimum(sizes, float(limits_of(some.dtype).max))
    return np.where(is_number, np.copysign(sizes, wide), wide).astype(some.dtype)


def _integers(some: Array, random: np.random.Generator) -> Array:
    """Integers may be indices, so they stay inside the range, whose ends are cut to a round number."""
    low = int(some.min())
    high = int(some.max())
    if some.dtype.itemsize == 1 and high - low >= 128:  # Quantised data, whose faults are at the type's ends.
        limits = limits_of(some.dtype)
        return random.integers(int(limits.min), int(limits.max), some.size, endpoint=True).astype(some.dtype)
    least = -_power_of_two_up_to(-low) if low < 0 else min(low, 1)
    most = min(_power_of_two_up_to(high), 2**62) if high > 0 else 0
    if low >= 0 and np.unique(some).size == some.size > 1:  # As the indices of a scatter must be.
        return random.choice(max(most + 1, some.size), some.size, replace=False).astype(some.dtype)
    return random.integers(least, most, some.size, endpoint=True).astype(some.dtype)


def _power_of_two_up_to(number: int) -> int:
    return 1 << (number.bit_length() - 1)
