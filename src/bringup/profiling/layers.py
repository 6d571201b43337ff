"""Timing a model's layers on one backend: by its own profiler, or by cutting each out and running it."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from bringup.backends.abilities import KernelTime, TimesKernels
from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.runner import BackendRunner, RunOptions
from bringup.diagnosis.program import GraphProgram
from bringup.graph.walk import name_of, reads, writes
from bringup.profiling.call_cost import CallCost, CallTimer
from bringup.results.timing import Timing
from bringup.values.case import Case
from bringup.workers import calls
from bringup.workers.timing import BRIEF

_PROFILER_SECONDS = 1.0
_PROFILER_RUNS = 3, 100
_MOST_EVENTS = 200_000  # ONNX Runtime's profiler stops at a million, and each takes a kilobyte to read.
# Each cut costs a compile. After this long, a node's time is taken from one like it, if that adds up.
_CUT_SECONDS = 30.0
_ENOUGH_SHARE = 0.8


@dataclass(frozen=True)
class Measured:
    nodes: tuple[ir.Node, ...]
    seconds: float
    kernel: str = ""
    timed_as: str | None = None


def by_profiler(runner: BackendRunner, program: GraphProgram, case: Case, whole: Timing) -> list[Measured]:
    """Return nothing if the backend has no profiler, or that fails on this model."""
    if not runner.backend.can(TimesKernels):
        return []
    fewest, most = _PROFILER_RUNS
    runs = max(fewest, min(most, int(_PROFILER_SECONDS / whole.seconds), _MOST_EVENTS // (len(program) or 1)))
    reply = runner.ask(calls.kernel_times, case.model, case.feeds, runs, feeds=[case.feeds] * fewest)
    kernels = [] if reply.failure else reply.results[0]
    return [
        Measured(tuple(nodes), kernel.seconds, kernel.operator)
        for kernel, nodes in zip(kernels, nodes_of_kernels(program.graph, kernels), strict=True)
    ]


@dataclass
class CutTimer:
    """Times each node alone, on the values that it has in the model. What it has is valid at any moment."""

    call_timer: CallTimer
    program: GraphProgram
    on_timed: Callable[[int, int], None]  # Gets how many nodes are done, and how many there are.
    failed: list[str] = field(default_factory=list)  # Nodes that do not run alone.
    _timings: dict[int, Timing] = field(default_factory=dict)  # Each with its call.
    _costs: dict[int, CallCost | None] = field(default_factory=dict)
    _first_like: dict[int, int] = field(default_factory=dict)

    def run(self, whole: Timing) -> None:
        """`whole` is the model's time without its call."""
        program = self.program
        start = time.monotonic()
        firsts = dict[Hashable, int]()
        # In the model, a compiler folds what follows from constants and shapes.
        for node in sorted(node for node in program.live if not program.is_foldable(node)):
            self._first_like[node] = firsts.setdefault(program.signature(node), node)
        for node in firsts.values():
            self._time(node)
        seconds = self._seconds()
        # Equal nodes can differ by their values, as when those are subnormal.
        others = [node for node, first in self._first_like.items() if first != node]
        for node in sorted(others, key=lambda node: -seconds.get(self._first_like[node], 0)):
            is_late = time.monotonic() - start > _CUT_SECONDS
            if is_late and sum(one.seconds for one in self.measured) >= _ENOUGH_SHARE * whole.seconds:
                break
            self._time(node)

    @property
    def measured(self) -> list[Measured]:
        found = []
        seconds = self._seconds()
        for node, first in self._first_like.items():
            if (timed := node if node in seconds else first) in seconds:
                one = Measured(tuple(self.program.units[node]), seconds[timed])
                found.append(one if timed == node else replace(one, timed_as=self._name(timed)))
        return found

    @property
    def quickest(self) -> CallCost:
        """Where no trivial model runs, all of the quickest cut's time may be that of a call."""
        timing = min(self._timings.values(), key=lambda timing: timing.seconds, default=None)
        return CallCost(timing.seconds, timing.high - timing.low) if timing else CallCost()

    def _seconds(self) -> dict[int, float]:
        quickest = self.quickest
        return {
            node: timing.less((self._costs[node] or quickest).seconds).seconds
            for node, timing in self._timings.items()
        }

    def _time(self, node: int) -> None:
        self.on_timed(len(self._timings) + len(self.failed), len(self._first_like))
        case = self.program.cut([frozenset([node])])
        if timing := self.call_timer.runner.run(case.model, [case.feeds], RunOptions(repeats=BRIEF)).timing:
            self._costs[node] = self.call_timer.cost_of(case)
            self._timings[node] = timing
        else:
            self.failed.append(self._name(node))

    def _name(self, node: int) -> str:
        return self.program.names(frozenset([node]))[0]


def seconds_of(groups: Sequence[Measured], others: Sequence[Measured]) -> list[float | None]:
    """Return what another backend's layers give each of these. One of its kernels is shared out evenly."""
    shares = {name_of(node): one.seconds / len(one.nodes) for one in others for node in one.nodes}
    known = ([shares[name] for name in map(name_of, one.nodes) if name in shares] for one in groups)
    return [sum(some) if some else None for some in known]


def nodes_of_kernels(graph: GraphAnalysis, kernels: Sequence[KernelTime]) -> list[list[ir.Node]]:
    """A node goes to one kernel at most. One that no name leads to, as when it was folded, goes to none."""
    makers = {name_of(value): node for node in graph.nodes for value in writes(node)}
    named = makers | {name_of(node): node for node in graph.nodes}
    taken: set[ir.Node] = set()
    found: list[list[ir.Node]] = []
    for kernel in kernels:
        own = dict.fromkeys(named[name] for name in kernel.names if name in named)
        found.append([node for node in own if node not in taken])
        taken.update(own)
    boundaries = {name for kernel in kernels for name in kernel.reads or ()}
    for kernel, nodes in zip(kernels, found, strict=True):
        # With a renamed input, nothing marks where the kernel begins but the operator that it is named for.
        is_bounded = all(name in makers for name in kernel.reads or ())
        for node in nodes if kernel.reads is not None else ():  # The list grows on the way.
            if not is_bounded and node.op_type in kernel.operator:
                continue
            for value in reads(node):
                maker = makers.get(name_of(value))
                if maker and maker not in taken and not (value.name in boundaries or value in graph.foldable):
                    taken.add(maker)
                    nodes.append(maker)
        if kernel.begins_with and not any(node.op_type in kernel.begins_with for node in nodes):
            nodes += _chain_before(graph, nodes, kernel.begins_with, taken)
            taken.update(nodes)
    return [sorted(nodes, key=graph.place.__getitem__) for nodes in found]


def _chain_before(
    graph: GraphAnalysis, nodes: Sequence[ir.Node], operators: Sequence[str], taken: set[ir.Node]
) -> list[ir.Node]:
    """Return the shortest chain of free nodes that leads from one of `operators` into `nodes`, if any."""
    chains = [[node] for node in nodes]
    seen = set(taken)
    for chain in chains:  # The list grows on the way.
        for value in reads(chain[-1]):
            if (maker := value.producer()) is None or maker in seen or value in graph.foldable:
                continue
            if maker.op_type in operators:
                return [*chain[1:], maker]
            seen.add(maker)
            chains.append([*chain, maker])
    return []
