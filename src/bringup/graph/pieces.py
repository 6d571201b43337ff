"""Taking pieces of a model as models of their own. Values keep their names."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from bringup.errors import UsageError
from bringup.graph.assembly import Assembly
from bringup.graph.flow import needed_for, reached_from
from bringup.graph.lookup import Index, NodeRef, ValueRef
from bringup.graph.protos import FOREIGN_TYPE
from bringup.graph.refine import Known, describe_values, set_description, stand_in
from bringup.graph.walk import is_constant, name_of, reads, writes
from bringup.text import listing, quote


def extract(
    model: ir.Model,
    inputs: ValueRef | Iterable[ValueRef] = (),
    outputs: ValueRef | Iterable[ValueRef] | None = None,
) -> ir.Model:
    """Return the part that computes `outputs` when `inputs` are given.

    Any of the model's own inputs that it still needs follow those. Without `outputs`, they are the
    model's outputs that depend on `inputs`.
    """
    index = Index(model)
    starts = index.values(inputs)
    if outputs is None:
        reached = reached_from(starts, model.graph)
        ends = [value for value in model.graph.outputs if value in reached or not starts]
    else:
        ends = index.values(outputs)
    used = {value for node in needed_for(ends, starts) for value in reads(node)}.union(ends)
    if unused := [quote(value.name) for value in starts if value not in used]:
        raise UsageError(f"The outputs do not need {listing(unused)}. Leave it out, or choose other outputs.")
    return piece(model, describe_values(model), starts, ends)


def extract_nodes(model: ir.Model, nodes: NodeRef | Iterable[NodeRef]) -> ir.Model:
    """Return these nodes, with the constants that they read.

    Other values from outside become inputs. The outputs are the values read outside, or nowhere.
    """
    chosen = set(Index(model).nodes(nodes))
    inside = [node for node in model.graph if node in chosen]
    if not inside:
        raise UsageError("No node was chosen. Name at least one.")
    return piece(model, describe_values(model), _entering(inside), _leaving(model, inside), inside)


def cut_after(model: ir.Model, count: int) -> tuple[ir.Model, ir.Model]:
    """Return the first `count` nodes as one model, and the rest as another.

    The second takes outputs of the first and inputs of the model, by name, and gives the model's outputs.
    """
    nodes = list(model.graph)
    if not 1 <= count <= len(nodes):
        raise UsageError(f"The model can be cut after node 1 to {len(nodes):,}, not after node {count}.")
    head = nodes[:count]
    tail = nodes[count:]
    known = describe_values(model)
    early = {value for node in head for value in node.outputs if not is_constant(value)}
    passed = dict.fromkeys([*_entering(tail), *(value for value in model.graph.outputs if value in early)])
    return (
        piece(model, known, [], _leaving(model, head), head),
        piece(model, known, list(passed), list(model.graph.outputs), tail),
    )


def piece(
    model: ir.Model,
    known: Known,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    keep: Iterable[ir.Node] = (),
) -> ir.Model:
    """Assemble a model with `inputs` fed from outside, and describe its inputs and outputs."""
    swaps = {
        value: _typed_stand_in(value, known)
        for value in inputs
        if value.producer() is not None or value.const_value is not None
    }
    ends = [swaps.get(value, value) for value in outputs]
    assembly = Assembly(model, swaps)
    made = assembly.finish([swaps.get(value, value) for value in inputs], ends, keep)
    for value in ends:
        if value.producer() is not None:
            set_description(assembly.copies[value], known.get(name_of(value)))
    return made


def _typed_stand_in(value: ir.Value, known: Known) -> ir.Value:
    made = stand_in(value, known.get(name_of(value)))
    if made.type is None and FOREIGN_TYPE not in made.meta:
        raise UsageError(
            f"The type of {quote(value.name)} is not stated and cannot be inferred, so it cannot be an "
            "input. Cut somewhere else, or set the value's `type` first."
        )
    return made


def _entering(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    own = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(value for node in nodes for value in reads(node))
    return [value for value in read if value not in own and not is_constant(value)]


def _leaving(model: ir.Model, nodes: Sequence[ir.Node]) -> list[ir.Value]:
    inside = set(nodes)
    wanted = {value for node in model.graph if node not in inside for value in reads(node)}
    wanted.update(model.graph.outputs)
    read = wanted.union(value for node in nodes for value in reads(node))
    found = [
        value
        for node in nodes
        for value in writes(node)
        if (value in wanted or read.isdisjoint(node.outputs)) and not is_constant(value)
    ]
    return found or writes(nodes[-1])
