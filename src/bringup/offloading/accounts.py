"""From a plan to figures, in terms of the operators that the user wrote."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from bringup.graph.collector import collector_paused
from bringup.graph.operators import Trait, has_trait
from bringup.graph.origins import SOURCE_LINE
from bringup.graph.regions import HOST
from bringup.graph.walk import name_of
from bringup.offloading.result import Blocker, Mode, Placement, Region, Rejection
from bringup.rules.draft import RULE
from bringup.targets.costs import Costs, Traffic
from bringup.targets.outline import region_names
from bringup.targets.plan import Plan

MAX_BLOCKERS = 64  # Each costs a partitioning of the whole graph.
# What the Relay reader puts round an operator to suit ONNX's order of axes.
_ADAPTERS = frozenset("Transpose Unsqueeze Reshape Expand Shape".split())


class Accounts:
    @collector_paused()
    def __init__(self, model: ir.Model, plan: Plan, costs: Costs) -> None:
        self._plan = plan
        self._given = {name_of(node): node for node in model.graph}
        self._traffic = Traffic(plan, costs)
        self._nodes: dict[str, list[ir.Node]] = {op: [] for op in plan.source_op.values()}
        for node in plan.draft.graph:
            if node in plan.taken or not plan.draft.is_fixed(node):
                for op in {
                    plan.source_op[name] for name in plan.draft.origins[node] if name in plan.source_op
                }:
                    self._nodes[op].append(node)
        # A source operator is offloaded if its arithmetic is, wherever the data is moved about.
        self._core = {
            op: [n for n in nodes if not _only_moves(n)] or nodes for op, nodes in self._nodes.items()
        }
        self._left = {
            op: left[0]
            for op, core in self._core.items()
            if (left := [n for n in core if n not in plan.taken])
        }
        self._work: dict[str, int | None] = dict.fromkeys(self._nodes, 0)
        for name, op in plan.source_op.items():
            if self._nodes[op]:
                self._work[op] = _total([self._work[op], costs.multiply_adds(self._given[name])])
        self._all_work = _total(self._work.values())

    @collector_paused()
    def placement(self, side: int, label: str, mode: Mode) -> Placement:
        plan = self._plan
        names = region_names(self._plan)
        target = plan.selections[side].target
        ours = [
            op
            for op, core in self._core.items()
            if core and op not in self._left and plan.taken[core[0]].side == side
        ]
        calls = Counter(call.pattern for call in set(plan.taken.values()) if call.side == side)
        regions = tuple(
            Region(names[index], len({plan.taken[node] for node in run}), self._origins(run))
            for index, (one, run) in enumerate(plan.runs)
            if one == side
        )
        rejected = {op: self._rejection(side, node) for op, node in self._left.items()}
        refused = {rejection.node for rejection in rejected.values()}
        home = {name: at for at, region in enumerate(regions) for name in region.nodes if name not in refused}
        kept = [
            HOST if nodes[0] in plan.too_small else one
            for nodes, one in zip(plan.parts.nodes, plan.sides, strict=True)
        ]
        return Placement(
            label,
            target.label,
            mode,
            len(self._nodes),
            calls.total(),
            len(ours),
            sum(not nodes for nodes in self._nodes.values()),
            len(regions),
            {one.pattern.name: calls[one.pattern.name] for one in target.capabilities},
            self._all_work,
            self._share(ours),
            self._traffic.crossing(kept, side),
            dict(Counter(firing.rule for firing in plan.fired[side])),
            regions,
            tuple(rejected.values()),
            self._blockers(side, rejected),
            tuple((name, home.get(name)) for name in self._given if name in home or name in refused),
        )

    def _origins(self, nodes: Sequence[ir.Node]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for node in nodes for name in self._plan.draft.origins[node]))

    def _rejection(self, side: int, node: ir.Node) -> Rejection:
        given = self._given[self._plan.draft.origins[node][0]]
        if size := self._plan.too_small.get(node):
            reason = f"{given.op_type}: its region would hold {size} source ops, which is under --min-size"
        else:
            reason = self._plan.selections[side].reason(node)
        line = given.metadata_props.get(SOURCE_LINE, "")
        return Rejection(name_of(given), given.op_type, reason, int(line[:18]) if line.isdecimal() else None)

    def _share(self, ops: Iterable[str]) -> float | None:
        return sum(self._work[op] or 0 for op in ops) / self._all_work if self._all_work else None

    def _blockers(self, side: int, rejected: Mapping[str, Rejection]) -> tuple[Blocker, ...]:
        """Rank by the shares of multiply-adds gained and partitions saved, then by bytes saved."""
        plan = self._plan
        groups = defaultdict(list)
        for op, rejection in rejected.items():
            if self._left[op] not in plan.too_small:
                groups[rejection.op].append(op)

        def partitions(sides: Sequence[int]) -> int:
            return sum(one == side for one, _ in plan.parts.schedule(sides))

        found = []
        for kind, ops in sorted(groups.items(), key=lambda item: -len(item[1]))[:MAX_BLOCKERS]:
            sides = list(plan.sides)
            for node in (node for op in ops for node in self._nodes[op] if node not in plan.taken):
                sides[plan.parts.of[node]] = side
            reason = Counter(rejected[op].reason for op in ops).most_common(1)[0][0]
            crossing = self._traffic.crossing(sides, side)
            found.append(Blocker(kind, len(ops), reason, self._share(ops), partitions(sides), crossing))
        now = partitions(plan.sides)
        traffic = self._traffic.crossing(plan.sides, side)

        def gain(one: Blocker) -> tuple[float, int, int]:
            saved = max(0, now - one.partitions) / max(now, 1)
            spared = (
                0 if traffic is None or one.crossing_bytes is None else max(0, traffic - one.crossing_bytes)
            )
            return (one.multiply_add_share or 0) + saved, spared, one.nodes

        return tuple(sorted(found, key=gain, reverse=True))


def _only_moves(node: ir.Node) -> bool:
    return has_trait(node.op_type, Trait.MOVES) if RULE in node.metadata_props else node.op_type in _ADAPTERS


def _total(numbers: Iterable[int | None]) -> int | None:
    every = list(numbers)
    return None if None in every else sum(filter(None, every))
