"""Taking the quantisers of activations out of a model.

What is left stays near its original, however bad they are.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bringup.graph.copy import copy_model
from bringup.graph.cut import initializer
from bringup.graph.emit import NodeList
from bringup.graph.external import in_memory
from bringup.graph.flow import needed_for
from bringup.graph.operators import Trait, has_trait
from bringup.graph.walk import constant_of, name_of, writes
from bringup.precision.grids import Grid
from bringup.precision.operator_form import expand_operator_form
from bringup.values.arrays import Array

_ACTIVATIONS = ("Relu", "Clip")


@dataclass(frozen=True)
class Stripped:
    model: ir.Model  # An Identity stands where each quantiser was.
    grids: dict[str, Grid]  # By the name of that Identity's output.
    aliases: dict[str, list[str]]  # Other names that a value may have had before it was quantised.
    was_operator_form: bool


def array_of(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else constant_of(value)
    return None if tensor is None else in_memory(tensor).numpy()


def strip_quantisers(changed: ir.Model, original: ir.Model) -> Stripped:
    """Quantisers that the original has too are no change, and stay."""
    model = copy_model(changed)
    makers = {name_of(value): node for node in original.graph for value in writes(node)}
    is_quantised = any("QLinear" in node.op_type for node in original.graph)
    was_operator_form = not is_quantised and expand_operator_form(model)
    stripper = _Stripper(model, makers)
    for node in list(model.graph):
        stripper.visit(node)
    needed = drop_unneeded(model.graph)
    grids = {name_of(value): grid for value, grid in stripper.grids.items() if value.producer() in needed}
    aliases = {name_of(value): names for value, names in stripper.aliases.items()}
    return Stripped(model, grids, aliases, was_operator_form)


def drop_unneeded(graph: ir.Graph) -> set[ir.Node]:
    """Remove the nodes and weights that no output needs. Return the nodes that are left."""
    needed = needed_for(graph.outputs)
    graph.remove([node for node in graph if node not in needed], safe=True)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
            del graph.initializers[name]
    return needed


class _Stripper:
    def __init__(self, model: ir.Model, makers: Mapping[str, ir.Node]) -> None:
        self.grids: dict[ir.Value, Grid] = {}
        self.aliases: dict[ir.Value, list[str]] = defaultdict(list)
        self._graph = model.graph
        self._makers = makers
        self._names = NodeList.beside(model)
        self._own_names = {name_of(node) for node in model.graph if node.op_type in _ACTIVATIONS}
        self._activations = list({_bounds_of(node): node for node in makers.values()}.values())
        self._floats: dict[ir.Value, tuple[ir.Value, Grid]] = {}  # What each quantised value stands for.

    def visit(self, node: ir.Node) -> None:
        first = node.inputs[0] if node.inputs else None
        emit = self._names.apart()
        if first is None:
            return
        if node.op_type == "QuantizeLinear":
            self._quantise(node, first, emit)
        elif first in self._floats:
            self._read_quantised(node, *self._floats[first], emit)
        if emit.nodes:
            self._graph.insert_before(node, emit.nodes)

    def _quantise(self, node: ir.Node, value: ir.Value, emit: NodeList) -> None:
        own = self._makers.get(name_of(node.outputs[0]))
        if (grid := grid_of(node)) is None or (own is not None and own.op_type == node.op_type):
            return
        quantised, grid = _with_clip(node.outputs[0], grid)
        if (weight := array_of(value)) is not None:
            self._store(quantised, grid.integers_of(weight))
            return
        readers = (reader for reader in quantised.consumers() if reader.op_type == "DequantizeLinear")
        names = [
            name_of(value),
            *_float_names(quantised),
            *(name_of(reader.outputs[0]) for reader in readers),
        ]
        activated = value
        if (activation := self._dropped_activation(value, names, grid)) is not None:
            bounds = map(array_of, activation.inputs[1:])
            activated = emit(activation.op_type, value, *bounds, **dict(activation.attributes))
            if (
                name := name_of(activation.outputs[0])
            ) in names:  # It belongs to the value after the activation.
                self.aliases[activated], names = [name], [other for other in names if other != name]
                value.name = name_of(emit.value()) if value.name == name else value.name
        self.aliases[value] += names
        self.grids[marker := emit("Identity", activated)] = grid
        self._floats[quantised] = marker, grid

    def _store(self, quantised: ir.Value, integers: Array | None) -> None:
        """A float weight behind a quantiser is the same as its integers, which most tools store."""
        if integers is not None and not quantised.is_graph_output():
            stored = initializer(quantised.name, ir.Tensor(integers))
            quantised.name = self._names.value().name
            self._graph.register_initializer(stored)
            quantised.replace_all_uses_with(stored)

    def _dropped_activation(self, value: ir.Value, names: list[str], grid: Grid) -> ir.Node | None:
        """Return the original's Relu or Clip that the ends of a grid do the work of here.

        Quantisers drop such a node, so without the grid it is needed again. Under the grid it changes
        nothing, so a wrong guess costs only some alignment.
        """
        own = value.producer()
        if own is None or own.op_type in _ACTIVATIONS or not grid.is_plain or value.is_graph_output():
            return None
        # The quantised value has the name of the activation's output, or its input's.
        if makers := [self._makers[name] for name in names if name in self._makers]:
            readers = (maker.outputs[0].consumers() for maker in makers)
            near = [
                *makers,
                *(some[0] for some in readers if len(some) == 1 and some[0].name not in self._own_names),
            ]
        else:
            near = self._activations if own.op_type in ("Conv", "Gemm", "MatMul", "Add") else []
        low, high = grid.bounds
        fitting = {
            node: bounds[1] - bounds[0]
            for node in near
            if (bounds := _bounds_of(node))
            and bounds[0] <= low + grid.step / 2
            and high - grid.step / 2 <= bounds[1]
        }
        return min(fitting, key=fitting.__getitem__, default=None)

    def _read_quantised(self, node: ir.Node, value: ir.Value, grid: Grid, emit: NodeList) -> None:
        if node.op_type == "DequantizeLinear":
            own = grid_of(node)
            if own and np.array_equal(own.scale, grid.scale) and np.array_equal(own.zero, grid.zero):
                self._replace(node.outputs[0], value, emit)
        elif has_trait(node.op_type, Trait.MEASURES):
            node.replace_input_with(0, value)
        elif grid.is_plain and _keeps_the_grid(node):
            twins = emit.several(
                node.op_type,
                len(node.outputs),
                value,
                *node.inputs[1:],
                domain=node.domain,
                **dict(node.attributes),
            )
            for own_output, twin in zip(node.outputs, twins, strict=True):
                self._floats[own_output] = twin, grid
                self.aliases[twin] += _float_names(own_output)

    def _replace(self, dequantised: ir.Value, value: ir.Value, emit: NodeList) -> None:
        if value not in self.grids:
            self.aliases[value].append(name_of(dequantised))
        if dequantised.is_graph_output():
            if value.is_graph_output():
                value = emit("Identity", value)
            value.name = dequantised.name
            value.type = dequantised.type
            value.shape = dequantised.shape
            dequantised.name = name_of(emit.value())
        dequantised.replace_all_uses_with(value, replace_graph_outputs=True)


def grid_of(node: ir.Node) -> Grid | None:
    given = node.inputs[2] if len(node.inputs) > 2 else None
    scale = array_of(node.inputs[1])
    zero = array_of(given)
    if scale is None or (given is not None and zero is None):
        return None
    if zero is None:
        dtype = ir.DataType(node.attributes.get_int("output_dtype") or ir.DataType.UINT8)
        zero = np.zeros(scale.shape, dtype.numpy() if node.op_type == "QuantizeLinear" else np.uint8)
    attributes = {key: value for key, value in node.attributes.items() if key != "output_dtype"}
    return Grid(scale, zero, attributes, node.domain)


def _with_clip(quantised: ir.Value, grid: Grid) -> tuple[ir.Value, Grid]:
    """ONNX lacks most widths under 8 bits, so they are written as a Clip of the integers."""
    readers = quantised.consumers()
    if len(readers) != 1 or readers[0].op_type != "Clip" or quantised.is_graph_output():
        return quantised, grid
    if (bounds := _bounds_of(readers[0])) is None:
        return quantised, grid
    least, most = grid.levels
    return readers[0].outputs[0], replace(grid, clip=(max(least, bounds[0]), min(most, bounds[1])))


def _bounds_of(node: ir.Node) -> tuple[float, float] | None:
    if node.op_type != "Clip":
        return (0.0, math.inf) if node.op_type == "Relu" else None
    bounds = [node.attributes.get_float("min", -math.inf), node.attributes.get_float("max", math.inf)]
    for at, value in enumerate(node.inputs[1:]):
        if value is not None:
            if (array := array_of(value)) is None:
                return None
            bounds[at] = float(array.item())
    return bounds[0], bounds[1]


def _keeps_the_grid(node: ir.Node) -> bool:
    """Pad and Concat move values too, but take more of them as integers."""
    moves = has_trait(node.op_type, Trait.MOVES) and node.op_type not in ("Pad", "Concat")
    return moves or (node.op_type in ("MaxPool", "Resize") and len(node.outputs) == 1)


def _float_names(quantised: ir.Value) -> list[str]:
    name = name_of(quantised)
    return [name.removesuffix("_quantized")] if name.endswith("_quantized") else []
