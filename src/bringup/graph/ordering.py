"""Ordering nodes. The order is the model's own, so it survives saving and loading."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping

import onnx_ir as ir

from bringup.errors import ModelError
from bringup.graph.copy import Copier, graph_like, model_like
from bringup.graph.lookup import Index
from bringup.graph.replace import NodeKey
from bringup.graph.walk import reads
from bringup.text import listing, quote


def topological_order(
    model: ir.Model, priority: Mapping[NodeKey, float] | Callable[[ir.Node], float] | None = None
) -> list[ir.Node]:
    """Return the nodes, each after all that it reads.

    Of the nodes that are ready, the highest priority goes first, and of equals the one authored
    first. A node that a mapping leaves out has priority 0.
    """
    nodes = list(model.graph)
    if callable(priority):
        ranks = {node: priority(node) for node in nodes}
    else:
        index = Index(model)
        ranks = {index.node(key): rank for key, rank in (priority or {}).items()}
    keys = {node: (-ranks.get(node, 0), place) for place, node in enumerate(nodes)}
    readers: dict[ir.Node | None, list[ir.Node]] = defaultdict(list)
    waiting = {}
    for node in nodes:
        producers = {value.producer() for value in reads(node)} - {None}
        waiting[node] = len(producers)
        for producer in producers:
            readers[producer].append(node)
    ready = sorted(keys[node] for node in nodes if not waiting[node])
    order = []
    while ready:
        order.append(nodes[heapq.heappop(ready)[1]])
        for reader in readers[order[-1]]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, keys[reader])
    if len(order) < len(nodes):
        stuck = listing(quote(node.name) for node in nodes if waiting[node])
        raise ModelError(f"The nodes {stuck} are in a cycle or behind one, so they have no order.")
    return order


def reorder(
    model: ir.Model, priority: Mapping[NodeKey, float] | Callable[[ir.Node], float] | None = None
) -> ir.Model:
    """Return the model with its nodes in `topological_order`."""
    graph = model.graph
    copier = Copier()
    inputs = [copier.value(value) for value in graph.inputs]
    weights = [copier.value(value) for value in graph.initializers.values()]
    nodes = [copier.node(node) for node in topological_order(model, priority)]
    outputs = [copier.values[value] for value in graph.outputs]
    return model_like(model, graph_like(graph, inputs, outputs, nodes, weights))
