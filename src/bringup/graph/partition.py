"""Cutting a model into pieces that run one after another, each with the nodes of one side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import onnx_ir as ir

from bringup.graph.collector import collector_paused
from bringup.graph.cut import Cutter
from bringup.graph.flow import needed_for
from bringup.graph.refine import Known, describe_values, set_description, stand_in
from bringup.graph.regions import HOST, Parts
from bringup.graph.walk import is_constant, name_of, nested_nodes, operations, reads, real_inputs, writes

# The key, in the metadata of a region's function and of its call, of the target that it runs on.
TARGET = "bringup.target"


@dataclass(frozen=True)
class Piece:
    side: int
    nodes: tuple[ir.Node, ...]  # In the model that was cut.
    model: ir.Model

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(map(name_of, real_inputs(self.model.graph)))

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(map(name_of, self.model.graph.outputs))


@collector_paused()
def partition(model: ir.Model, side_of: Callable[[ir.Node], int], *, in_order: bool = False) -> list[Piece]:
    """Return pieces in the order to run them. Nodes that no output needs are left out.

    Values keep their names, and dimensions that inference proves equal share a name across the cuts.
    Constants are copied to each piece that reads them; those that are outputs come from side 0.
    Nodes are reordered to make few pieces, or with `in_order` cut wherever the side changes.
    """
    needed = needed_for(model.graph.outputs)
    sides = {node: side_of(node) for node in operations(model.graph) if node in needed}
    if in_order:
        groups = [list(run) for _, run in groupby(sides, sides.get)]
    else:
        parts = Parts(sides, {})
        runs = parts.schedule([side or HOST for side in sides.values()])
        groups = [[parts.nodes[part][0] for part in sorted(run)] for _, run in runs]
    home = {value: index for index, nodes in enumerate(groups) for node in nodes for value in node.outputs}
    leaving = {v for i, nodes in enumerate(groups) for node in nodes for v in reads(node) if home.get(v) != i}
    leaving.update(model.graph.outputs)
    known = describe_values(model, declared=False)
    pieces = [
        _cut(model, known, sides[nodes[0]], nodes, [v for n in nodes for v in writes(n) if v in leaving])
        for nodes in groups
    ]
    if constants := [value for value in dict.fromkeys(model.graph.outputs) if is_constant(value)]:
        pieces.append(_cut(model, known, 0, [], constants))
    return pieces


def _cut(
    model: ir.Model, known: Known, side: int, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]
) -> Piece:
    cutter = Cutter(model, lambda value: stand_in(value, known.get(name_of(value))))
    cutter.add(nodes, outputs)
    made = cutter.finish()
    for node in operations(made.graph):
        for value in writes(node):
            set_description(value, known.get(name_of(value)))
    drop_unused_domains(made)
    return Piece(side, tuple(nodes), made)


def drop_unused_domains(model: ir.Model) -> None:
    """Some importers take the first or the highest version in the list for ONNX's own."""
    bodies = [*model.graph, *(node for function in model.functions.values() for node in function)]
    used = {"", "ai.onnx", *(node.domain for node in nested_nodes(bodies))}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
