"""Seeing from its bytes that a raw file was not written in the type that the model takes.

Each test holds only for patterns that real data of the wanted type all but never has.
"""

import re
from typing import Any

import numpy as np

from bringup.graph.load import decode
from bringup.values.arrays import Array, is_float, limits_of, widen

_ROWS = 1 << 16  # That are looked at, spread over the file.
_USUAL = 1e15  # Real data lies between this and its inverse. Random bits mostly do not.
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|-?inf"
_SEPARATORS = r"[\s,;\[\]]+"


def is_written_out(head: bytes, *, may_be_words: bool) -> bool:
    """Say whether a file's start is text: numbers, or with `may_be_words`, any."""
    text = decode(head)
    words = re.split(_SEPARATORS, text)
    whole = list(filter(None, words[:-1]))  # The last may be cut off.
    if len(head) >= 8 and whole and all(re.fullmatch(_NUMBER, word, re.IGNORECASE) for word in whole):
        return bool(re.fullmatch(r"[-+.\w]*", words[-1], re.ASCII))
    return may_be_words and len(words) > 1 and re.fullmatch(r"[ -~\s]+", text, re.ASCII) is not None


def seems_to_be(data: Array, other: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """`data` is the file's bytes."""
    width = max(other.itemsize, wanted.itemsize)
    rows = data.reshape(-1, width)
    rows = np.array(rows[:: max(1, len(rows) // _ROWS)])
    rows = rows[rows.any(axis=1)]
    if not len(rows) or wanted.kind == "c":
        return False
    with np.errstate(all="ignore"):
        read, meant = widen(rows.view(wanted)), widen(rows.view(other))
        if is_float(wanted) and is_float(other):
            return (
                other.itemsize > wanted.itemsize > 1 and _is_usual(meant) and _has_spare_digits(read, wanted)
            )
        if is_float(wanted):  # Small integers are subnormal as floats.
            is_small = _are_small_integers(meant, 2**22) and bool((meant > 0).any())
            return other.itemsize >= wanted.itemsize >= 4 and is_small and _varies(meant)
        if is_float(other):
            return _are_small_integers(meant, 2**16) and _varies(meant)
        if other.itemsize > wanted.itemsize:  # The upper part of each is then only its sign.
            return wanted.itemsize == 4 and _are_small_integers(meant, 2**31) and _varies(meant)
        return _are_small_integers(meant, 2**20) and bool((abs(read) >= 2**32).mean() > 0.5)


def could_be_float64(data: Array) -> bool:
    values = data.view(np.float64)
    return _is_usual(np.array(values[:: max(1, len(values) // _ROWS)]))


def _is_usual(values: Array) -> bool:
    sizes = abs(values[values != 0])
    return bool(sizes.size and ((sizes > 1 / _USUAL) & (sizes < _USUAL)).all())


def _are_small_integers(values: Array, limit: int) -> bool:
    return bool(((values == np.floor(values)) & (abs(values) < limit)).all())


def _varies(values: Array) -> bool:
    """A mask or a one-hot row has regular gaps too, but only one value."""
    return len(np.unique(values[values != 0])) > 1


def _has_spare_digits(read: Array, wanted: np.dtype[Any]) -> bool:
    """A wider float's last digits fall in the first columns, where they are all zero or else random bits."""
    digits, leading = read[:, :-1], read[:, -1]
    if not digits.any():
        return _varies(leading)
    sizes = abs(digits[digits != 0])
    largest = min(_USUAL, float(limits_of(wanted).max) / 8)
    is_wild = np.isnan(sizes) | (sizes < 1 / _USUAL) | ((sizes > largest) & np.isfinite(sizes))
    return bool(is_wild.mean() > 0.1) and _is_usual(leading) and float(abs(leading).max()) < largest
