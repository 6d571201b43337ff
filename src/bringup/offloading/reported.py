"""From what a toolchain says of its own operators to a plan in terms of the model's nodes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from bringup.backends.abilities import AssignedOp, Assignment
from bringup.graph.flow import known_before_running, needed_for
from bringup.graph.regions import HOST, Parts
from bringup.graph.walk import name_of, operations, reads
from bringup.offloading.accounts import Accounts
from bringup.offloading.result import Mode, Placement
from bringup.results.rewrites import Firing
from bringup.rules.draft import RULE, Draft
from bringup.targets.costs import Costs
from bringup.targets.description import Target
from bringup.targets.plan import Plan, source_ops_of
from bringup.targets.selection import Invocation

# What toolchains add round a partition, and which does no node's work.
_BOOKKEEPING = ("getitem", "QUANTIZE", "DEQUANTIZE", "Transpose")


@dataclass(frozen=True)
class Reported:
    """A toolchain's answer about a model, which rewrites may have made from the user's."""

    model: ir.Model
    assignment: Assignment
    fired: tuple[Firing, ...] = ()

    @cached_property
    def ops(self) -> dict[str, AssignedOp]:
        """For each node that runs, the toolchain's operator that does its work, and one on the host first."""
        found: dict[str, AssignedOp] = {}
        for op in sorted(self.assignment.ops, key=lambda op: (op.partition is not None, not op.reason)):
            for name in op.sources:
                found.setdefault(name, op)
        early = known_before_running(self.model)
        live = needed_for(self.model.graph.outputs)
        nodes = operations(self.model.graph)
        unnamed = [n for n in nodes if n.name not in found and n in live and not set(n.outputs) <= set(early)]
        fused = {
            n.name for n in nodes if n.name in found and found[name_of(n)].op != n.op_type and not n.domain
        }
        # The toolchain names no operator after these nodes: it fused them into a neighbour, or dropped them.
        for node in unnamed:
            _follow(node, [m for m in _makers(node) if m.name in fused], found, fused)
        for node in reversed(unnamed):
            _follow(node, [r for r in node.successors() if r.name in fused], found, fused)
        # The rest were dropped, or became operators of unknown origin. Only those can be on the host.
        unknown = [op for op in self.assignment.ops if not op.sources and op.op not in _BOOKKEEPING]
        may_be_host = any(op.partition is None for op in unknown)
        for node in (*unnamed, *reversed(unnamed)):
            near = [*_makers(node), *node.successors()]
            taken = [n for n in near if n.name in found and found[name_of(n)].partition is not None]
            _follow(node, near if may_be_host else taken, found, set())
        if unknown:
            for node in unnamed:
                found.setdefault(name_of(node), unknown[0])
        return found

    @cached_property
    def rejected(self) -> list[ir.Node]:
        on_host = {name for name, op in self.ops.items() if op.partition is None}
        return [node for node in self.model.graph if node.name in on_host]


def _makers(node: ir.Node) -> list[ir.Node]:
    return [maker for value in reads(node) if (maker := value.producer()) is not None]


def _follow(
    node: ir.Node, neighbours: Sequence[ir.Node], found: dict[str, AssignedOp], fused: set[str]
) -> None:
    if node.name not in found and (known := [found[name_of(n)] for n in neighbours if n.name in found]):
        found[name_of(node)] = known[0]
        fused.add(name_of(node))


def origins_in(edited: ir.Model, source: ir.Model) -> dict[str, str]:
    """Return the source node that each node stands for. A rule's last node keeps the name of its value."""
    makers = {name_of(value): name_of(node) for node in source.graph for value in node.outputs}
    names = set(makers.values())
    found = dict[str, str]()
    for node in reversed(list(edited.graph)):
        own = [name_of(node)] if node.name in names and RULE not in node.metadata_props else []
        own += [makers[name_of(value)] for value in node.outputs if value.name in makers]
        own += [found[name_of(reader)] for reader in node.successors() if reader.name in found]
        found[name_of(node)] = own[0] if own else name_of(node)
    return found


@dataclass(frozen=True)
class _Toolchain:
    target: Target
    ops: Mapping[str, AssignedOp]

    def reason(self, node: ir.Node) -> str:
        op = self.ops[name_of(node)]
        why = op.reason or f"{self.target.name} leaves it on the host, and does not say why"
        return f"{node.op_type}{'' if op.op == node.op_type else f', as {op.op}'}: {why}"


def reported_placement(
    source: ir.Model, reported: Reported, costs: Costs, toolchain: str, label: str, mode: Mode
) -> Placement:
    draft = Draft(reported.model)
    assignment = reported.assignment
    origins = origins_in(reported.model, source)
    ops = reported.ops
    draft.origins = {node: (origins[name_of(node)],) for node in draft.graph}
    draft.fixed.update(value for node in draft.graph if node.name not in ops for value in node.outputs)
    regions: dict[int, list[ir.Node]] = defaultdict(list)
    for node in draft.graph:
        if node.name in ops and (number := ops[name_of(node)].partition) is not None:
            regions[number].append(node)
    taken = {node: Invocation(0, node.op_type, (node,)) for nodes in regions.values() for node in nodes}
    parts = Parts(draft.graph, taken)
    sides = [0 if nodes[0] in taken else HOST for nodes in parts.nodes]
    runs = [(0, nodes) for nodes in regions.values()]
    if not assignment.has_partitions:
        runs = [(side, [parts.nodes[part][0] for part in run]) for side, run in parts.schedule(sides)]
    chooser = _Toolchain(Target(toolchain.partition(":")[0], (), (), label=toolchain), ops)
    plan = Plan(draft, (chooser,), (reported.fired,), taken, {}, parts, sides, runs, source_ops_of(source))
    placement = Accounts(source, plan, costs).placement(0, label, mode)
    theirs = [op for op in assignment.ops if op.partition is not None]
    counts = Counter(op.op for op in theirs)
    if assignment.has_partitions:
        placement = replace(placement, partitions=len({op.partition for op in theirs}))
    return replace(
        placement,
        invocations=counts.total() if assignment.taken is None else assignment.taken,
        by_pattern=dict(counts),
        host_invocations=len(assignment.ops) - len(theirs),
        memory=dict(assignment.memory),
    )
