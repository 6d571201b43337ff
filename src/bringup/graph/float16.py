"""Models with float16 in them: computing one in float32, and giving float32 values float16's limits."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bringup.graph.emit import NodeList, all_graphs, with_values_changed
from bringup.graph.operators import Trait, has_trait
from bringup.graph.opsets import inline_functions
from bringup.graph.refine import element_types
from bringup.graph.walk import (
    defined,
    is_constant_node,
    name_of,
    nested_nodes,
    reads,
    real_inputs,
    tensors,
    writes,
)

HALF, SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
STEP = 2.0**-10  # The gap between neighbours, as a share of a power of two.
LARGEST = np.float32(65504)
SMALLEST_NORMAL = np.float32(2.0**-14)
MOST_MASK_ELEMENTS = 1 << 22  # A larger constant is a weight, and is not read to see if it passes the range.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def has_float16(model: ir.Model) -> bool:
    nodes = nested_nodes(
        [*model.graph, *(node for function in model.functions.values() for node in function)]
    )
    return (
        any(value.dtype == HALF for value in model.graph.inputs)
        or any(map(_half_attributes, nodes))
        or any(tensor.dtype == HALF for tensor in tensors(model))
    )


@dataclass(frozen=True)
class Widened:
    model: ir.Model  # It computes in float32, and has the inputs and outputs that it had.
    halves: frozenset[str]  # Its float32 values that were float16.
    stored: frozenset[str] = frozenset()  # Those of them that are only a cast of an input or a constant.

    def with_round_trips(self) -> ir.Model:
        """A cast to float16 and straight back asks for rounding, which no backend may leave out."""
        casts = (node.outputs[0] for node in nested_nodes(self.model.graph) if node.op_type == "Cast")
        names = [
            name_of(value)
            for value in casts
            if value.name in self.halves
            and value.name not in self.stored
            and all(
                reader.op_type == "Cast" and reader.outputs[0].name not in self.halves
                for reader in value.consumers()
            )
        ]
        return with_values_changed(self.model, dict.fromkeys(names, rounded)) if names else self.model


def widened(original: ir.Model) -> Widened:
    """Computed values keep their names, but for float16 outputs, which stay float16."""
    model = inline_functions(original)
    types = element_types(model)
    names = NodeList.beside(model)
    halves = set[ir.Value]()
    stored = set[ir.Value]()

    def is_half(value: ir.Value) -> bool:
        return types.get(name_of(value)) == HALF

    narrow_outputs = [value for value in dict.fromkeys(model.graph.outputs) if is_half(value)]
    for graph in all_graphs(model.graph):
        fed = real_inputs(graph) if graph is model.graph else []
        for value in filter(is_half, defined(graph)):
            producer = value.producer()
            if value in fed or value.is_initializer() or (producer is not None and _holds_a_tensor(producer)):
                stored.add(value := _read_as_float32(graph, value, names.apart(), graph is not model.graph))
            else:
                value.dtype = SINGLE
            halves.add(value)
        for node in graph:
            if halves.intersection(writes(node)) - stored:
                for name in _half_attributes(node):
                    node.attributes[name] = ir.AttrInt64(name, int(SINGLE))
    for value in filter(halves.__contains__, narrow_outputs):
        narrow = (emit := names.apart()).cast(value, HALF)
        model.graph.extend(emit.nodes)
        value.name, narrow.name = narrow.name, value.name
        narrow.dtype = HALF
        narrow.shape = value.shape
        model.graph.outputs[:] = [narrow if output is value else output for output in model.graph.outputs]
    return Widened(model, frozenset(map(name_of, halves)), frozenset(map(name_of, stored)))


def rounding_depth(model: ir.Model, narrow: Container[str] | None = None) -> int:
    """Return the most inexact operations on one path, of those that write `narrow` values, or of all."""
    depths: dict[ir.Value, int] = {}
    for node in model.graph:
        inner = (one for one in nested_nodes([node]) if not has_trait(one.op_type, Trait.EXACT))
        own = sum(narrow is None or any(value.name in narrow for value in one.outputs) for one in inner)
        depths |= dict.fromkeys(
            node.outputs, own + max((depths.get(value, 0) for value in reads(node)), default=0)
        )
    return max(depths.values(), default=0)


def _half_attributes(node: ir.Node) -> list[str]:
    present = (name for name in _TYPE_ATTRIBUTES if name in node.attributes)
    return [name for name in present if node.attributes[name].value == int(HALF)]


def _holds_a_tensor(node: ir.Node) -> bool:
    return is_constant_node(node) or node.op_type == "ConstantOfShape"


def _read_as_float32(graph: ir.Graph, value: ir.Value, emit: NodeList, is_body: bool) -> ir.Value:
    uses = list(value.uses())
    producer = value.producer()
    wide = emit.cast(value, SINGLE)
    if producer is not None:
        graph.insert_after(producer, emit.nodes)
    elif len(graph):
        graph.insert_before(graph[0], emit.nodes)
    else:
        graph.extend(emit.nodes)
    for reader, index in uses:
        reader.replace_input_with(index, wide)
    if is_body:
        graph.outputs[:] = [wide if output is value else output for output in graph.outputs]
    return wide


def rounded(emit: NodeList, value: ir.Value) -> ir.Value:
    """Round a float32 value to the nearest float16. The reference keeps such a pair of casts."""
    return emit.cast(emit.cast(value, HALF), SINGLE)


def saturated(emit: NodeList, value: ir.Value) -> ir.Value:
    """Bring finite values past float16's range to its ends. Infinities and NaN stay."""
    size = emit("Abs", value)
    is_past = emit("And", emit("Greater", size, LARGEST), emit("Less", size, np.float32(np.inf)))
    return emit("Where", is_past, emit("Mul", emit("Sign", value), LARGEST), value)


def in_ieee_range(emit: NodeList, value: ir.Value) -> ir.Value:
    """Apply float16's range, and none of its rounding: overflow to infinity, and gradual underflow."""
    size = emit("Abs", value)
    is_outside = emit("Or", emit("Greater", size, LARGEST), emit("Less", size, SMALLEST_NORMAL))
    return emit("Where", is_outside, rounded(emit, value), value)


def in_saturating_range(emit: NodeList, value: ir.Value) -> ir.Value:
    """The same as many accelerators have it: overflow saturates, and subnormal numbers become zero."""
    is_tiny = emit("Less", emit("Abs", value), SMALLEST_NORMAL)
    return emit("Where", is_tiny, np.float32(0), saturated(emit, value))
