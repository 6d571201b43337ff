"""Choosing nodes to run on the reference where no one fault is the cause: dense faults, or low precision."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import onnx_ir as ir

from bringup.comparison.oracle import Oracle
from bringup.comparison.outputs import largest_error
from bringup.comparison.recording import Recording
from bringup.comparison.samples import Sample
from bringup.diagnosis.program import GraphProgram
from bringup.graph.costs import multiply_adds
from bringup.graph.shapes import Inferred
from bringup.search.minimise import minimal_subset
from bringup.values.compare import EXACTLY, agree, scale_of
from bringup.workarounds.candidate import Candidate
from bringup.workarounds.state import RepairState

_MOST_PROBES = 24
_LIGHT = 0.02  # A stretch with less of the work is not worth a compile, nor the cuts round it.
_ENOUGH = 0.85  # Once this share is kept, a stretch that fails is not divided.


def work_of(recording: Recording) -> dict[ir.Node, int]:
    """Return the multiply-adds of each live node. Those inside bodies and functions are not counted."""
    graph = recording.graph
    shapes = {name: v.shape for name, v in recording.values.items() if isinstance(v, np.ndarray)}
    known = graph.inferred | {name: Inferred(None, shape) for name, shape in shapes.items()}
    return {node: multiply_adds(node, known) or 0 for node in graph.nodes if node in graph.live}


def by_regions(
    state: RepairState, candidate: Candidate, sample: Sample, lost: Collection[str]
) -> Candidate | None:
    """Keep on the backend only the heavy stretches that it is seen to get right; None if there are none.

    `lost` names nodes that are known not to work.
    """
    program = state.program(candidate.model, sample)
    costs = work_of(program.recording)
    work = [sum(costs.get(node, 0) for node in unit) for unit in program.units]
    work = work if any(work) else [1] * len(work)
    total = sum(work)

    def share(stretch: list[int]) -> float:
        return sum(work[number] for number in stretch) / total

    unusable = program.random | program.numbers({*lost, *candidate.setup.fallback_nodes})
    runs = groupby(sorted(program.live), unusable.__contains__)
    pending, kept = [list(run) for is_unusable, run in runs if not is_unusable], list[int]()
    # A split model is compiled for each shape, so that is how its parts are tried.
    setup = replace(candidate.setup, each_shape=True)
    for _ in range(_MOST_PROBES):
        pending.sort(key=share)
        if not pending or share(pending[-1]) < _LIGHT:
            break
        stretch = _trimmed(pending.pop(), work)
        state.announce("Choosing regions", len(stretch) + sum(map(len, pending)))
        if state.works(program.cut([frozenset(stretch)]), setup):
            kept += stretch
        elif len(stretch) > 1 and share(kept) < _ENOUGH:
            pending += stretch[: len(stretch) // 2], stretch[len(stretch) // 2 :]
    return candidate.falling_back(program.names(program.everything.difference(kept))) if kept else None


def _trimmed(stretch: list[int], work: list[int]) -> list[int]:
    """Light nodes at either end add risk, and take no work off the reference."""
    heavy = [at for at, number in enumerate(stretch) if work[number]]
    return stretch[heavy[0] : heavy[-1] + 1]


def at_full_precision(
    state: RepairState, candidate: Candidate, sample: Sample, agrees: Callable[[Candidate], bool]
) -> Candidate | None:
    """Move nodes to the reference until `agrees`, with none to spare. Give None if it takes them all."""
    program = state.program(candidate.model, sample)
    errors = _own_errors(state.oracle_for(candidate.setup), program)
    free = sorted(program.live - program.numbers(set(candidate.setup.fallback_nodes)))
    order = sorted(free, key=lambda number: -errors.get(number, 0.0))

    def moved(numbers: Sequence[int]) -> Candidate:
        return candidate.falling_back(program.names(frozenset(numbers)))

    def is_enough(numbers: Sequence[int]) -> bool:
        state.announce("Choosing precision", len(numbers))
        return agrees(moved(numbers))

    needed = minimal_subset(order, is_enough) or order
    return moved(needed) if len(needed) < len(order) else None


def _own_errors(oracle: Oracle, program: GraphProgram) -> dict[int, float]:
    """Run all nodes side by side on their true inputs, to see what each adds."""
    case = program.cut([frozenset([number]) for number in sorted(program.rest(frozenset()))])
    errors: dict[int, float] = defaultdict(float)
    for name, actual in (oracle.outputs(case) or {}).items():
        number, expected = program.writer(name), case.expected[name]
        if number is None or agree(actual, expected, EXACTLY):
            continue
        largest = largest_error(actual, expected)
        errors[number] = max(errors[number], math.inf if largest is None else largest / scale_of(expected))
    return errors
