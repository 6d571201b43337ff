"""TopK with `sorted=0`, which may give its elements in any order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from bringup.graph.copy import copy_model
from bringup.graph.emit import NodeList, change_values
from bringup.graph.walk import graphs_of, name_of, writes


def is_unsorted(node: ir.Node) -> bool:
    attribute = node.attributes.get("sorted") if (node.domain, node.op_type) == ("", "TopK") else None
    return attribute is not None and attribute.value == 0


def has_unsorted(model: ir.Model) -> bool:
    return any(is_unsorted(node) for graph in graphs_of(model) for node in graph)


def with_sorted_results(model: ir.Model) -> ir.Model | None:
    """Return the model with every TopK sorted, or None if each is already."""
    if not has_unsorted(model):
        return None
    made = copy_model(model)
    for node in (node for graph in graphs_of(made) for node in graph if is_unsorted(node)):
        del node.attributes["sorted"]
    return made


def showing_order(node: ir.Node) -> list[ir.Value]:
    """Return the results that show a node's order, the better first: values may tie, and indices cannot."""
    return writes(node)[::-1]


def _ascending(emit: NodeList, node: ir.Node, value: ir.Value) -> ir.Value:
    """Return the indices that sort a value of the shape of a TopK's results."""
    axis = node.attributes.get_int("axis", -1)
    return emit.several("TopK", 2, value, node.inputs[1], axis=axis, largest=0)[1]


def in_order_of(model: ir.Model, seen: Mapping[str, Any]) -> ir.Model:
    """Return a model whose unsorted TopKs, outside bodies, have the order of the results that were seen.

    Each only permutes its own results, so this is a right reading of the model whatever was seen.
    """
    made = copy_model(model)
    names = NodeList.beside(made)
    for node in [node for node in made.graph if is_unsorted(node)]:
        key = next((value for value in showing_order(node) if value.name in seen), None)
        if key is None or not np.size(array := seen[name_of(key)]):
            continue
        axis = node.attributes.get_int("axis", -1)
        if not isinstance(array, np.ndarray) or not -array.ndim <= axis < array.ndim:
            continue
        ranks = np.argsort(np.argsort(array, axis, kind="stable"), axis).astype(np.int64)
        # A twin gives the order to start from, so that the node's own results can all be changed alike.
        emit = names.apart()
        twin = emit.copy(node, {value: value for value in node.inputs if value is not None})
        own = twin[key.index() or 0]
        # Ranked anew in the node's own shape, they are a permutation even if the backend's shape is wrong.
        fitted = emit("Reshape", ranks, emit("Shape", own))
        places = _ascending(emit, node, _ascending(emit, node, fitted))
        order = emit("GatherElements", _ascending(emit, node, own), places, axis=axis)
        made.graph.insert_before(node, emit.nodes)

        def permuted(emit: NodeList, value: ir.Value, order: ir.Value = order, axis: int = axis) -> ir.Value:
            return emit("GatherElements", value, order, axis=axis)

        change_values(made.graph, dict.fromkeys(map(name_of, writes(node)), permuted), names)
    return made
