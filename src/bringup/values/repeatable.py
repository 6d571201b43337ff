"""Checking that samples which are read several times are the same each time."""

import zlib
from collections.abc import Callable, Iterator

import numpy as np

from bringup.errors import InputError
from bringup.text import count
from bringup.values.arrays import flatten
from bringup.values.case import InputSet

_WAY_OUT = (
    "The samples are read several times, so some would be missed. A function must start again at each call: "
    "make its reader or loader inside it, and seed anything random."
)


class RepeatableSamples:
    """A job holds the first few samples, and skips as many when it reads the rest."""

    def __init__(self, read: Callable[[], Iterator[InputSet]]) -> None:
        self._read = read
        self._checksums: list[int] = []
        self._is_whole = False

    def __iter__(self) -> Iterator[InputSet]:
        known = self._checksums
        length = 0
        for length, sample in enumerate(self._read(), 1):
            checksum = _checksum(sample)
            if length > len(known) and not self._is_whole:
                known.append(checksum)
            if length > len(known) or known[length - 1] != checksum:
                raise InputError(f"{sample.label} is not the sample that it was before. {_WAY_OUT}")
            yield sample
        if length < len(known):
            raise InputError(f"The inputs now end after {count(length, 'sample')}, and had more. {_WAY_OUT}")
        self._is_whole = True


def _checksum(sample: InputSet) -> int:
    checksum = 0
    for name, array in flatten(sample.feeds).items():
        checksum = zlib.crc32(f"{name}{array.shape}".encode(errors="replace"), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)
    return checksum
