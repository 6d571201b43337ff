"""Writing ONNX nodes for another format's operators, with the type of each result worked out on the spot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

from bringup.graph.origins import SOURCE_CALL
from bringup.graph.schemas import output_types
from bringup.graph.shapes import Dims, describe
from bringup.text import quote, shorten, suggest
from bringup.values.arrays import Array

OPSET = 19
MAX_NODES = 1_000_000
MAX_RANK = 32

_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for name in "bool float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
} | {"bfloat16": np.dtype(ml_dtypes.bfloat16)}


class ConversionError(Exception):
    """Something in a file has no ONNX form. Whoever knows the place and the file adds them."""


def dtype_named(name: str) -> np.dtype[Any]:
    if name not in _DTYPES:
        raise ConversionError(f"{quote(name)} is not a type that can be read.{suggest(name, _DTYPES)}")
    return _DTYPES[name]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: np.dtype[Any]
    dims: Dims
    value: Array | None = None  # Set for constants.

    @property
    def rank(self) -> int:
        return len(self.dims)

    def axis(self, axis: int, extra: int = 0) -> int:
        """Count an axis from the front, in a tensor with `extra` more of them."""
        if not -self.rank - extra <= axis < self.rank + extra:
            raise ConversionError(f"axis {axis} is out of range for {self}.")
        return axis % (self.rank + extra)

    def size(self, axis: int) -> int:
        if not isinstance(size := self.dims[axis], int):
            raise ConversionError(
                f"it needs a fixed size on axis {axis} of {self}. Replace the ? with a number."
            )
        return size

    def info(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(
            self.name, helper.np_dtype_to_tensor_dtype(self.dtype), self.dims
        )

    def __str__(self) -> str:
        return f"{self.dtype}{describe(tuple(dim if isinstance(dim, int) else None for dim in self.dims))}"


class Emitter:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        self._taken: dict[str, int] = {}
        self._stem = "constant"
        self._source: dict[str, str] = {}
        self._calls = 0

    def unique(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}_{self._taken[stem]}"
        self._taken[name] = 0
        return name

    def begin(self, stem: str, source: Mapping[str, str]) -> None:
        """Start the nodes of one call. They are named after `stem`, and have `source` as metadata."""
        self._calls += 1
        self._stem = stem
        self._source = {**source, SOURCE_CALL: str(self._calls)}

    def constant(self, value: object, dtype: Any = np.int64) -> Tensor:
        array = np.asarray(value, dtype)
        name = self.unique(f"{self._stem}_constant")
        self.constants[name] = array
        return Tensor(name, array.dtype, array.shape, array)

    def __call__(self, op: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        return self.several(op, 1, *inputs, **attributes)[0]

    def several(self, op: str, results: int, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
        if len(self.nodes) >= MAX_NODES:
            raise ConversionError(f"the model has over {MAX_NODES:,} nodes, which is the limit.")
        name = self.unique(self._stem)
        outputs = [name] if results == 1 else [self.unique(f"{name}.{index}") for index in range(results)]
        node = helper.make_node(op, [x.name if x else "" for x in inputs], outputs, name, **attributes)
        helper.set_metadata_props(node, self._source)
        given = [x for x in inputs if x]
        small = {
            x.name: onnx.numpy_helper.from_array(x.value)
            for x in given
            if x.value is not None and (x.value.size <= 64 or op == "Split")
        }
        try:
            types = output_types(
                onnx.defs.get_schema(op, OPSET), node, {x.name: x.info().type for x in given}, small
            )
        except ValueError as error:
            shown = ", ".join(str(x) for x in given[:4])
            raise ConversionError(f"it cannot take {shown}: {error}") from None
        self.nodes.append(node)
        return [_result(output, types[output].tensor_type) for output in outputs]

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x if x.dtype == dtype else self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return x if list(order) == list(range(x.rank)) else self("Transpose", x, perm=list(order))

    def relayout(self, x: Tensor, given: str, wanted: str) -> Tensor:
        if sorted(given) != sorted(wanted):
            raise ConversionError(f"the layout {quote(given)} is not supported. Use an order of {wanted}.")
        if x.rank != len(given):
            raise ConversionError(f"{x} does not have the layout {given}.")
        return self.transpose(x, [given.index(letter) for letter in wanted])

    def along(self, vector: Tensor, x: Tensor, axis: int) -> Tensor:
        """Shape a vector so that it broadcasts along one axis of `x`."""
        axis = x.axis(axis)
        if vector.rank != 1 or differ(vector.dims[0], x.dims[axis]):
            raise ConversionError(f"{vector} does not fit axis {axis} of {x}.")
        ones = list(range(1, x.rank - axis))
        return self("Unsqueeze", vector, self.constant(ones)) if ones else vector

    def size(self, x: Tensor, axis: int) -> Tensor:
        """Return one size as a vector of one element."""
        if isinstance(x.dims[axis], int):
            return self.constant([x.dims[axis]])
        return self("Shape", x, start=axis, end=axis + 1)


def differ(a: object, b: object) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


def _result(name: str, kind: onnx.TypeProto.Tensor) -> Tensor:
    dims = tuple(d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in kind.shape.dim)
    if len(dims) > MAX_RANK or any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise ConversionError(
            f"its result would have the shape {shorten(describe(dims), 80)}. Check its attributes."
        )
    return Tensor(name, helper.tensor_dtype_to_np_dtype(kind.elem_type), dims)
