"""Samples that are stacked in one array, along an axis of their own or along the batch's."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bringup.errors import InputError
from bringup.graph.shapes import Dims, describe, fits
from bringup.text import count, quote
from bringup.values.arrays import Array, Value


@dataclass(frozen=True)
class Stack:
    array: Array
    batch: int | None  # The rows of one sample, or None where the samples have an axis of their own.

    def __len__(self) -> int:
        return len(self.array) // (self.batch or 1)

    def sample(self, index: int) -> Array:
        """Return a copy, which does not keep the whole stack in memory."""
        if self.batch is None:
            return np.array(self.array[index, ...])
        return np.array(self.array[index * self.batch : (index + 1) * self.batch])


def stack_of(array: Array, dims: Dims | None, name: str) -> Stack | None:
    """Return None for an array that is one sample, or that is no whole number of them either."""
    shape = array.shape
    is_one = fits(dims, shape) or fits(dims, (1, *shape)) or (not dims and array.size == 1)
    if dims is None or is_one or not array.size:
        return None
    if fits(dims, shape[1:]):
        return Stack(array, None)
    batch = dims[0] if dims else None
    if not isinstance(batch, int) or not batch or not shape or not fits(dims[1:], shape[1:]):
        return None
    # A vector that is too long, or a column in place of a row, is more likely a mistake.
    if (len(dims) == 1 and batch > 1) or (len(dims) == 2 and shape[1] == 1 and fits(dims, shape[::-1])):
        return None
    if shape[0] % batch and shape[0] > batch:
        raise InputError(
            f"{quote(name)} has the shape {list(shape)}, and the model takes {describe(dims)}, so "
            f"{count(shape[0] % batch, 'row')} would be left over. Give a multiple of {batch} rows."
        )
    return Stack(array, batch) if shape[0] > batch else None


def unstacked(given: Mapping[str, Value], stacks: Mapping[str, Stack]) -> Iterator[dict[str, Value]]:
    """Yield each sample. An input of one number, such as a rate or a flag, serves for all of them."""
    (name, stack), *_ = stacks.items()
    for other, value in given.items():
        held = len(stacks[other]) if other in stacks else 1
        is_setting = other not in stacks and math.prod(getattr(value, "shape", (2,))) == 1
        if held != len(stack) and not is_setting:
            raise InputError(
                f"{quote(name)} holds {count(len(stack), 'sample')}, and {quote(other)} {held}. "
                "Stack as many of each, along a new first axis."
            )
    for index in range(len(stack)):
        yield {**given, **{name: stack.sample(index) for name, stack in stacks.items()}}
