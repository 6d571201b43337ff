"""Equivalent calls to try in place of faulty ones in an FX graph. Importing this imports torch."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import onnx_ir as ir

from bringup.formats.pytorch.replacing import add_barrier, decompose
from bringup.graph.copy import copy_model
from bringup.graph.walk import name_of
from bringup.rules.draft import RULE
from bringup.workarounds.barriers import Edge, edges_inside
from bringup.workarounds.rewrites import Edited, Place, Workaround, edge_choices

DECOMPOSE, BARRIER = "decompose", "barrier"
_DEPTHS = (1, 2)


def fx_rewrites(nodes: Sequence[ir.Node]) -> Iterator[Workaround]:
    """Yield what might get round a fault in these calls, the least intrusive first."""
    # The last call of a faulty fusion is the likeliest to be light, as an activation after a convolution is.
    own = [node for node in reversed(nodes) if RULE not in node.metadata_props]
    for op in dict.fromkeys(node.op_type for node in own):
        yield from decompositions(op)
    for flat, chosen in itertools.product((False, True), edge_choices(own)):
        yield Workaround(BARRIER, partial(_with_barriers, chosen, flat), detail=(chosen, flat))


def decompositions(op: str | None = None) -> Iterator[Workaround]:
    """Yield ever finer ways to spell out the calls of one operator, or of any."""
    for depth in _DEPTHS:
        yield Workaround(DECOMPOSE, partial(_decomposed, op, depth), detail=(op, depth))


def _decomposed(op: str | None, depth: int, model: ir.Model, places: Sequence[Place]) -> Edited | None:
    made = copy_model(model)
    names = {name for place in places for name in place}
    chosen = [node for node in made.graph if node.name in names and op in (None, node.op_type)]
    changed = {name_of(node) for node in chosen if decompose(made, node, depth, DECOMPOSE)}
    return (made, changed) if changed else None


def _with_barriers(
    edges: Collection[Edge], flat: bool, model: ir.Model, places: Sequence[Place]
) -> Edited | None:
    made = copy_model(model)
    changed = set[str]()
    for reader, index in edges_inside(made, places, edges):
        if add_barrier(made, reader, index, flat, BARRIER):
            changed.add(name_of(reader))
    return (made, changed) if changed else None
