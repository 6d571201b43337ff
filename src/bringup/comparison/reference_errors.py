"""Saying where the reference fails, when it does."""

import onnx_ir as ir

from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.runner import BackendRunner, RunOptions
from bringup.graph.cut import first_nodes
from bringup.graph.walk import graphs_of, name_of
from bringup.search.minimise import shortest_prefix
from bringup.text import quote
from bringup.values.arrays import Feeds
from bringup.workers.messages import RunFailure

_MOST_SEARCHED_SECONDS = 20.0  # Of one probe. Searching takes a dozen.


def failing_node(reference: BackendRunner, graph: GraphAnalysis, feeds: Feeds, failure: RunFailure) -> str:
    """Return words for the node at which the reference fails, or for the model if that cannot be told."""
    node = _named_in(failure, graph.model)
    if node is None and graph.dialect.can_cast and failure.kind != "hang":
        node = _first_that_fails(reference, graph.model, feeds, failure)
    return "this model" if node is None else f"the {node.op_type} node {quote(name_of(node))}"


def _named_in(failure: RunFailure, model: ir.Model) -> ir.Node | None:
    nodes = {name_of(node): node for graph in graphs_of(model) for node in graph if node.name}
    return nodes.get(failure.culprit)


def _first_that_fails(
    reference: BackendRunner, model: ir.Model, feeds: Feeds, failure: RunFailure
) -> ir.Node | None:
    def fails(count: int) -> bool:
        found = reference.run(
            first_nodes(model, count), [feeds], RunOptions(most_seconds=_MOST_SEARCHED_SECONDS)
        ).failure
        return found is not None and (found.kind, found.site) == (failure.kind, failure.site)

    nodes = list(model.graph)
    return nodes[shortest_prefix(len(nodes), fails) - 1] if nodes and fails(len(nodes)) else None
