"""Adding helper nodes to a model that is only run by bringup itself, or built by it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bringup.graph.copy import Copier, copy_model
from bringup.graph.walk import defined, name_of, nested_nodes, subgraphs, writes


class NodeList:
    """`emit("Add", x, np.float32(1))` makes a node, keeps it in `nodes`, and returns its output.

    Nothing is checked or inferred, so it is quick enough for every value of a large model.
    """

    def __init__(self, names: Iterator[str]) -> None:
        self.nodes: list[ir.Node] = []
        self._names = names

    @classmethod
    def beside(cls, *models: ir.Model) -> NodeList:
        """Return a list whose names none of these models has."""
        taken = {name for model in models for name in _names_in(model.graph)}
        return cls(name for number in itertools.count() if (name := f"bringup_{number}") not in taken)

    def __call__(self, op: str, /, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.several(op, 1, *inputs, **attributes)[0]

    def several(
        self, op: str, count: int, /, *inputs: Any, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        operands = [
            one
            if one is None or isinstance(one, ir.Value)
            else self("Constant", value=ir.AttrTensor("value", ir.Tensor(np.asarray(one))))
            for one in inputs
        ]
        outputs = [self.value() for _ in range(count)]
        self.nodes.append(
            ir.node(op, operands, attributes, domain=domain, outputs=outputs, name=outputs[0].name)
        )
        return outputs

    def copy(self, node: ir.Node, operands: Mapping[ir.Value, ir.Value]) -> Sequence[ir.Value]:
        """Copy a node of another graph under new names, with `operands` in place of what it reads."""
        copier = Copier()
        copier.values.update(operands)
        self.nodes.append(made := copier.node(node))
        made.name = next(self._names)
        for value in writes(made):
            value.name = next(self._names)
            value.shape = None
        return made.outputs

    def value(self) -> ir.Value:
        return ir.Value(name=next(self._names))

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self("Cast", value, to=int(dtype))

    def apart(self) -> NodeList:
        """Return another list, for the same model."""
        return NodeList(self._names)


Change = Callable[[NodeList, ir.Value], ir.Value]


def with_values_changed(model: ir.Model, changes: Mapping[str, Change]) -> ir.Model:
    """Return a copy in which each named value passes through its change before anything reads it."""
    made = copy_model(model)
    change_values(made.graph, changes, NodeList.beside(made))
    return made


def change_values(graph: ir.Graph, changes: Mapping[str, Change], names: NodeList) -> None:
    """Do that in place. What a node computes keeps its name, which so stands for the changed value."""
    for body in [body for node in graph for body in subgraphs(node)]:
        change_values(body, changes, names)
    for value in defined(graph):
        if value.name not in changes:
            continue
        emit = names.apart()
        uses = list(value.uses())
        producer = value.producer()
        changed = changes[name_of(value)](emit, value)
        if changed is value:
            continue
        changed.type = value.type
        changed.shape = value.shape
        if producer is not None:
            graph.insert_after(producer, emit.nodes)
            value.name, changed.name = changed.name, value.name
            if value.is_graph_output():
                for at in places_of(graph.outputs, [value]):
                    graph.outputs[at] = changed
        elif len(graph):
            graph.insert_before(graph[0], emit.nodes)
        for reader, index in uses:
            reader.replace_input_with(index, changed)


def places_of(values: Iterable[ir.Value | None], wanted: Container[ir.Value]) -> list[int]:
    return [at for at, value in enumerate(values) if value in wanted]


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    return [graph, *(body for node in nested_nodes(graph) for body in subgraphs(node))]


def _names_in(graph: ir.Graph) -> Iterator[str]:
    for one in all_graphs(graph):
        yield from map(name_of, (*one, *defined(one)))
