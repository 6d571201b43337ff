"""What depends on what: ancestors, descendants, randomness, and values that come only from shapes."""

from collections.abc import Iterable

import onnx_ir as ir

from bringup.graph.operators import Trait, has_trait
from bringup.graph.walk import called_functions, constant_of, is_constant, nested_nodes, reads


def needed_for(values: Iterable[ir.Value], given: Iterable[ir.Value] = ()) -> set[ir.Node]:
    """Return the nodes that it takes to compute `values`, when `given` are known."""
    found: set[ir.Node] = set()
    known = set(given)
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is not None and node not in found and value not in known:
            found.add(node)
            pending += reads(node)
    return found


def reached_from(sources: Iterable[ir.Value], nodes: Iterable[ir.Node]) -> set[ir.Value]:
    """Return `sources`, and all that `nodes`, in topological order, compute from them."""
    reached = set(sources)
    for node in nodes:
        if reached and not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return reached


def with_bodies(model: ir.Model, node: ir.Node) -> Iterable[ir.Node]:
    """Return a node, and every node in its bodies and in the functions that it calls."""
    inlined = (inner for function in called_functions(model, [node]) for inner in function)
    return nested_nodes([node, *inlined])


def is_random(model: ir.Model, node: ir.Node) -> bool:
    """Say whether a node may draw random numbers. One with a body or a function may well not."""
    inner = with_bodies(model, node)
    return any(has_trait(one.op_type, Trait.RANDOM) or _is_training_dropout(one) for one in inner)


def _is_training_dropout(node: ir.Node) -> bool:
    if node.op_type != "Dropout" or len(node.inputs) < 3 or node.inputs[2] is None:
        return False
    training = constant_of(node.inputs[2])
    return training is None or bool(training.numpy().any())


def known_before_running(model: ir.Model) -> set[ir.Value]:
    """Return the values computed from constants and shapes alone, which a compiler can work out."""
    known: set[ir.Value] = set()
    for node in model.graph:
        given = all(value in known or is_constant(value) for value in reads(node))
        if has_trait(node.op_type, Trait.MEASURES) or (given and not is_random(model, node)):
            known.update(node.outputs)
    return known
