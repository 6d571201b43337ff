"""Neighbours, ancestors and descendants. A node reads whatever its bodies capture."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from bringup.graph.flow import needed_for, reached_from
from bringup.graph.lookup import Index, NodeRef, ValueRef
from bringup.graph.walk import is_constant_node, nested_nodes, reads


@dataclass(frozen=True)
class Use:
    """A node that reads a value. `index` is the place among its inputs, or None if a body captures it."""

    node: ir.Node
    index: int | None


def producers(model: ir.Model, node: NodeRef) -> list[ir.Node]:
    """Return the nodes whose outputs a node reads."""
    found = (value.producer() for value in reads(Index(model).node(node)))
    return list(dict.fromkeys(producer for producer in found if producer is not None))


def consumers(model: ir.Model, value: ValueRef) -> list[Use]:
    """Return each use of a value in the main graph. `Add(a, a)` uses it twice."""
    uses = Index(model).value(value).uses()
    found = [Use(node, index) for node, index in uses if node.graph is model.graph]
    # A body does not know its node, so only a captured value costs a walk of the graph.
    if inner := {node for node, _ in uses if node.graph not in (None, model.graph)}:
        found += [Use(node, None) for node in model.graph if not inner.isdisjoint(nested_nodes([node]))]
    return found


def ancestors(model: ir.Model, item: NodeRef | ir.Value) -> list[ir.Node]:
    """Return, in order, every node that a node or a value depends on. A name is a node's."""
    index = Index(model)
    needed = needed_for([index.value(item)] if isinstance(item, ir.Value) else reads(index.node(item)))
    return [node for node in model.graph if node in needed]


def descendants(model: ir.Model, item: NodeRef | ir.Value) -> list[ir.Node]:
    """Return, in order, every node that depends on a node or a value. A name is a node's."""
    index = Index(model)
    start = {index.value(item)} if isinstance(item, ir.Value) else set(index.node(item).outputs)
    reached = reached_from(start, model.graph) - start
    return [node for node in model.graph if not reached.isdisjoint(node.outputs)]


def neighbourhood(model: ir.Model, centres: NodeRef | Iterable[NodeRef], depth: int = 1) -> list[ir.Node]:
    """Return, in order, the given nodes and those up to `depth` steps before or after them."""
    before: dict[ir.Node, list[ir.Node]] = defaultdict(list)
    after: dict[ir.Node, list[ir.Node]] = defaultdict(list)
    for node in model.graph:
        for producer in (value.producer() for value in reads(node)):
            if producer is not None:
                before[node].append(producer)
                after[producer].append(node)
    start = set(Index(model).nodes(centres))
    found = set(start)
    for links in (before, after):
        edge = start
        steps = 0
        seen = set(start)
        while edge and steps < depth:
            edge = {other for node in edge for other in links[node]} - seen
            steps = steps + 1
            seen |= edge
        found |= seen
    return [node for node in model.graph if node in found]


def operator_sequence(
    model: ir.Model,
    outputs: ValueRef | Iterable[ValueRef] | None = None,
    *,
    constants: bool = True,
    reshape_targets: bool = True,
) -> list[str]:
    """Return the operators that compute `outputs`, by default the model's, in order.

    `constants=False` leaves out Constant nodes, and `reshape_targets=False` the nodes that
    serve only to compute the shape that a Reshape is given.
    """
    pending = list(model.graph.outputs) if outputs is None else Index(model).values(outputs)
    found: set[ir.Node] = set()
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found:
            found.add(node)
            only_data = not reshape_targets and node.op_type == "Reshape" and not node.domain
            pending += reads(node)[:1] if only_data else reads(node)
    return [
        node.op_type for node in model.graph if node in found and (constants or not is_constant_node(node))
    ]
