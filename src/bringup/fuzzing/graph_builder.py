"""A small ONNX model in the making. Each node is checked against its schema as it is added."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bringup.fuzzing.draws import Draws, NotValidError, Shape
from bringup.graph.schemas import attribute_for, operand_types, output_types, schema_of
from bringup.values.arrays import Array

DType = np.dtype[Any]
# By how often a case should have them. Every backend's harness passes these in and out.
_TYPES = {"float": 12, "float16": 2, "double": 1, "int32": 3, "int64": 3, "bool": 1} | dict.fromkeys(
    ("int8", "uint8", "int16", "uint16", "uint32", "uint64"), 1
)
_MOST_ELEMENTS = 1 << 14


@dataclass(frozen=True)
class Sketched:
    name: str
    dtype: DType
    sizes: Shape | None  # None if they depend on data.

    @property
    def shape(self) -> Shape:
        if self.sizes is None:
            raise NotValidError
        return self.sizes

    @property
    def rank(self) -> int:
        return len(self.shape)


def current_schema(op: str, opset: int) -> onnx.defs.OpSchema | None:
    schema = schema_of(op, "", opset)
    return None if schema is None or schema.deprecated else schema


@functools.cache
def types_of(op: str, opset: int, place: int) -> tuple[DType, ...]:
    """Return the types that an input may have, each as often as it should be drawn."""
    schema = current_schema(op, opset)
    allowed = schema.inputs[min(place, len(schema.inputs) - 1)].types if schema and schema.inputs else ()
    return tuple(
        np.dtype("float32" if name == "float" else name)
        for name, weight in _TYPES.items()
        if f"tensor({name})" in allowed
        for _ in range(weight)
    )


def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class RandomGraphBuilder(Draws):
    def __init__(self, key: str, opset: int, changed: Sequence[int] = ()) -> None:
        super().__init__(key, changed)
        self.opset = opset
        self.run_time_share = 0.0  # Of the arrays that are given as operands. The rest become constants.
        self.has_empty_data = False
        self.feeds: dict[str, Array] = {}
        self.data_inputs: list[str] = []  # Those of the feeds that any values suit.
        self._constants: dict[str, onnx.TensorProto] = {}
        self._types: dict[str, onnx.TypeProto] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._exposed: list[str] = []

    def any_type(self) -> DType:
        dtype: DType = self.one(*dict.fromkeys(types_of("Cast", self.opset, 0)))
        return dtype

    def data(self, shape: Sequence[int], dtype: Any = "float32") -> Sketched:
        tensor = self.input(self.values(shape, np.dtype(dtype)))
        self.data_inputs.append(tensor.name)
        return tensor

    def input(self, array: Array) -> Sketched:
        self.feeds[name := f"x{len(self.feeds)}"] = array
        return self._declared(name, array)

    def constant(self, array: Array) -> Sketched:
        name = f"c{len(self._constants)}"
        self._constants[name] = numpy_helper.from_array(array, name)
        return self._declared(name, array)

    def expose(self, tensor: Sketched) -> None:
        """Make a value an output although a node reads it. What no node reads is one anyway."""
        self._exposed.append(tensor.name)

    def __call__(self, op: str, /, *operands: Any, **named: Any) -> Sketched:
        return self.add(op, 1, operands, named)[0]

    def add(self, op: str, outputs: int, operands: Sequence[Any], named: Mapping[str, Any]) -> list[Sketched]:
        """`named` are inputs or attributes, whichever this opset makes them. It ignores those that it lacks.

        An operand may be a number, a list or an array, which gets the type that the schema asks for.
        """
        if (schema := current_schema(op, self.opset)) is None:
            raise NotValidError
        given = [*operands, *(named.get(parameter.name) for parameter in schema.inputs[len(operands) :])]
        while given and given[-1] is None:
            given.pop()
        inputs = self._tensors(schema, given)
        names = [f"v{len(self._types) + at}" for at in range(outputs)]
        node = helper.make_node(op, [one.name if one else "" for one in inputs], names, f"{op}_{names[0]}")
        settings = sorted(name for name in schema.attributes if named.get(name) is not None)
        node.attribute.extend(attribute_for(schema, name, named[name]) for name in settings)
        known = {one.name: self._types[one.name] for one in inputs if one}
        constants = {name: self._constants[name] for name in known if name in self._constants}
        try:
            types = output_types(schema, node, known, constants, self.opset)
        except ValueError as error:
            raise NotValidError from error
        results = [_tensor_of(name, types.get(name)) for name in names]
        self._types |= {name: types[name] for name in names}
        self._nodes.append(node)
        return results

    def model(self) -> onnx.ModelProto:
        read = {name for node in self._nodes for name in node.input}
        made = [name for node in self._nodes for name in node.output]
        self.feeds = {name: array for name, array in self.feeds.items() if name in read}
        outputs = [name for name in made if name not in read or name in self._exposed]
        if not outputs:
            raise NotValidError

        def infos(names: Any) -> list[onnx.ValueInfoProto]:
            return [helper.make_value_info(name, self._types[name]) for name in names]

        weights = [tensor for name, tensor in self._constants.items() if name in read]
        inner = infos(name for name in made if name not in outputs)
        graph = helper.make_graph(
            self._nodes, "case", infos(self.feeds), infos(outputs), weights, None, inner
        )
        imports = [helper.make_opsetid("", self.opset)]
        version = max(7, helper.find_min_ir_version_for(imports))
        return helper.make_model(graph, opset_imports=imports, ir_version=version)

    def _declared(self, name: str, array: Array) -> Sketched:
        self._types[name] = helper.make_tensor_type_proto(element_type(array.dtype), array.shape)
        return Sketched(name, array.dtype, array.shape)

    def _tensors(self, schema: onnx.defs.OpSchema, given: Sequence[Any]) -> list[Sketched | None]:
        known = [one.dtype if isinstance(one, Sketched) else None for one in given]
        tensors: list[Sketched | None] = []
        for at, one in enumerate(given):
            if one is not None and not isinstance(one, Sketched):
                array = np.asarray(one)
                allowed = types_of(schema.name, self.opset, at)
                # Python's floats come as float64, which only an array that was made so should stay.
                own = np.dtype("float32") if array.dtype == float and array is not one else array.dtype
                free = own if own in allowed else self.one(*allowed[:1])
                bound = operand_types("", schema.name, known)[at]
                dtype = known[at] = free if bound is None else bound
                with np.errstate(all="ignore"):
                    array = np.array(np.abs(array) if dtype.kind == "u" else array, order="C").astype(dtype)
                one = self.input(array) if self.chance(self.run_time_share) else self.constant(array)
            tensors.append(one)
        return tensors


def _tensor_of(name: str, inferred: onnx.TypeProto | None) -> Sketched:
    if inferred is None or not inferred.tensor_type.elem_type:
        raise NotValidError
    dims = inferred.tensor_type.shape.dim
    is_known = inferred.tensor_type.HasField("shape") and all(dim.HasField("dim_value") for dim in dims)
    sizes = tuple(dim.dim_value for dim in dims) if is_known else None
    if sizes and (min(sizes) < 0 or math.prod(sizes) > _MOST_ELEMENTS):
        raise NotValidError
    return Sketched(name, np.dtype(helper.tensor_dtype_to_np_dtype(inferred.tensor_type.elem_type)), sizes)
