"""Deciding where each node of a model runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from bringup.graph.collector import collector_paused
from bringup.graph.origins import SOURCE_CALL
from bringup.graph.regions import HOST, Parts
from bringup.graph.shapes import Inferred
from bringup.graph.walk import name_of, operations
from bringup.results.rewrites import Firing
from bringup.rules.draft import Draft
from bringup.targets.description import Target
from bringup.targets.flexible import match_flexibly
from bringup.targets.selection import Invocation, Selection


class Chooser(Protocol):
    """What chose the nodes of one target: its patterns, or a real toolchain."""

    @property
    def target(self) -> Target: ...

    def reason(self, node: ir.Node) -> str: ...


@dataclass(frozen=True)
class Plan:
    """A model after rewriting, with its nodes in runs: each on the host, or one region of a target."""

    draft: Draft
    selections: tuple[Chooser, ...]  # One for each target.
    fired: tuple[tuple[Firing, ...], ...]  # Likewise.
    taken: Mapping[ir.Node, Invocation]
    too_small: Mapping[ir.Node, int]  # Matched, but left on the host, with the size of its region.
    parts: Parts
    sides: Sequence[int]  # Of each part, before small regions were given up.
    runs: Sequence[tuple[int, Sequence[ir.Node]]]  # In an order in which they can run.
    source_op: Mapping[str, str]  # From each node of the given model to the first of its Relay call.


@collector_paused()
def make_plan(
    model: ir.Model,
    targets: Sequence[Target],
    *,
    flexible: bool = True,
    min_size: int = 1,
    known: Mapping[str, Inferred] | None = None,
) -> Plan:
    """Share a model among targets, in order of preference. The model itself is not changed.

    `min_size` is the fewest source operators in a region. `known` saves inferring shapes again.
    """
    draft = Draft(model, known)
    taken = dict[ir.Node, Invocation]()
    selections = tuple(Selection(draft, t, side, taken, exact=not flexible) for side, t in enumerate(targets))
    fired: list[tuple[Firing, ...]] = []
    for selection in selections:
        if not flexible:
            selection.sweep()
        fired.append(tuple(match_flexibly(selection)) if flexible else ())
    draft.finish()
    for node in draft.gone:  # A rewrite can leave a matched node unused.
        taken.pop(node, None)
    parts = Parts(draft.graph, taken)
    sides = [taken[nodes[0]].side if nodes[0] in taken else HOST for nodes in parts.nodes]
    source_op = source_ops_of(model)
    ops = (
        [{source_op.get(name) for n in nodes for name in draft.origins[n]} for nodes in parts.nodes]
        if min_size > 1
        else []
    )
    runs, small = _large_runs(parts, sides, ops, min_size)
    too_small = {node: size for part, size in small.items() for node in parts.nodes[part]}
    place = {node: index for index, node in enumerate(draft.graph)}
    ordered = [
        (side, sorted((node for part in run for node in parts.nodes[part]), key=place.__getitem__))
        for side, run in runs
    ]
    kept = {node: invocation for node, invocation in taken.items() if node not in too_small}
    return Plan(draft, selections, tuple(fired), kept, too_small, parts, sides, ordered, source_op)


def source_ops_of(model: ir.Model) -> dict[str, str]:
    calls: dict[str, list[str]] = defaultdict(list)
    for node in operations(model.graph):
        if (call := node.metadata_props.get(SOURCE_CALL)) != "":
            calls[f"node {node.name}" if call is None else call].append(name_of(node))
    return {name: names[0] for names in calls.values() for name in names}


def _large_runs(
    parts: Parts, sides: Sequence[int], ops: Sequence[set[str | None]], min_size: int
) -> tuple[list[tuple[int, list[int]]], dict[int, int]]:
    """Return the runs, and the size of the region of each part that was given back to the host."""

    def too_small(runs: list[tuple[int, list[int]]]) -> dict[int, int]:
        sized = ((run, len(set().union(*(ops[part] for part in run)))) for side, run in runs if side != HOST)
        return {part: size for run, size in sized if size < min_size for part in run}

    runs = parts.schedule(sides)
    if min_size <= 1 or not (small := too_small(runs)):
        return runs, {}
    # Without the small regions between them, some of the others may merge.
    again = parts.schedule([HOST if part in small else side for part, side in enumerate(sides)])
    if not too_small(again):
        return again, small
    return [(HOST if run[0] in small else side, run) for side, run in runs], small
