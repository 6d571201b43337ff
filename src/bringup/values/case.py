"""A model with inputs and the outputs that it should give: what one probe judges."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from bringup.graph.walk import name_of
from bringup.values.arrays import Array, Value, epsilon, is_text, widen


@dataclass(frozen=True)
class ValueFacts:
    """What a value was like when the reference computed it. The size of its noise depends on that."""

    dtype: ir.DataType
    shape: tuple[int, ...] = ()
    whole: bool = False  # Only small whole numbers, as in arithmetic on shapes.
    extreme: bool = False  # So near the type's limit that noise would overflow.


@dataclass(frozen=True)
class ArrayType:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    nbytes: int


def type_of(array: Array) -> ArrayType:
    return ArrayType(array.dtype, array.shape, array.nbytes)


@dataclass(frozen=True)
class Case:
    model: ir.Model
    feeds: dict[str, Value]
    expected: dict[str, Value]
    unchecked: frozenset[str] = frozenset()  # Outputs that are random, or that nothing uses.
    sources: Mapping[str, str] = field(default_factory=dict)  # Each input's name in the user's model.
    facts: Mapping[str, ValueFacts] = field(default_factory=dict)  # By names in the user's model.

    @property
    def outputs(self) -> list[str]:
        return list(map(name_of, self.model.graph.outputs))

    @property
    def checked(self) -> dict[str, Value]:
        return {name: value for name, value in self.expected.items() if name not in self.unchecked}


@dataclass(frozen=True)
class StoredArray:
    """An input or a weight of a case, wherever that keeps it."""

    name: str
    array: Array
    put: Callable[[Array], None] | None  # Stores another of the same type and shape, in place, if it can.
    value: ir.Value | None = None  # None for one that a node keeps to itself.


def tensor_of(array: Array) -> ir.TensorProtocol:
    return ir.StringTensor(array.astype(bytes)) if is_text(array.dtype) else ir.Tensor(array)


def named(model: ir.Model, outputs: Sequence[Value]) -> dict[str, Value]:
    return dict(zip(map(name_of, model.graph.outputs), outputs, strict=True))


def facts_of(value: Value) -> ValueFacts | None:
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return None
    largest = max(abs(float(value.max(initial=0))), abs(float(value.min(initial=0))))
    some = widen(value.flat[:: max(1, value.size // 256)])
    whole = largest < 1 / (128 * epsilon(value.dtype)) and bool((some == np.floor(some)).all())
    whole = whole and bool((value == np.floor(value)).all())
    return ValueFacts(
        ir.DataType.from_numpy(value.dtype), value.shape, whole, largest > np.finfo(value.dtype).max / 2
    )


@dataclass(frozen=True)
class InputSet:
    """One value for each of a model's inputs, in the model's order."""

    label: str
    feeds: dict[str, Value]
    notes: tuple[str, ...] = ()
    small_positive: bool = False  # Generated, of small positive values only.
