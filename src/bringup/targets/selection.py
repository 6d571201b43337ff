"""Choosing the matches of a target's patterns, so that no node is in two."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from bringup.graph.regions import Parts
from bringup.rules.draft import Draft
from bringup.rules.matcher import Matcher, Mismatch
from bringup.targets.description import Capability, Target
from bringup.text import listing, quote


@dataclass(frozen=True, eq=False)
class Invocation:
    """One call of the device."""

    side: int  # The number of its target.
    pattern: str
    nodes: tuple[ir.Node, ...]


class Selection:
    """The matches of one target. `taken` is shared with the others that work on the same draft."""

    def __init__(
        self, draft: Draft, target: Target, side: int, taken: dict[ir.Node, Invocation], *, exact: bool
    ) -> None:
        self.draft = draft
        self.target = target
        self.taken = taken
        self.afterthoughts: dict[ir.Node, str] = {}  # What became of rewriting a node.
        self._side = side
        self._misses: dict[ir.Node, Mismatch] = {}
        self._levels: dict[ir.Node, int] = {}
        largest_first = sorted(target.capabilities, key=lambda one: -len(one.pattern.steps))
        self._matchers = [
            (one, Matcher(one.pattern, draft, self.is_free, exact=exact)) for one in largest_first
        ]
        self._inside: dict[str, list[str]] = defaultdict(list)
        for capability in largest_first:
            for op in {step.op for step in capability.pattern.steps}:
                self._inside[op].append(capability.pattern.name)

    def is_free(self, node: ir.Node) -> bool:
        return node not in self.taken and node not in self.draft.gone

    def is_open(self, node: ir.Node) -> bool:
        """Say whether a node still runs on the host. One that reads only constants need not run at all."""
        return self.is_free(node) and not self.draft.is_fixed(node)

    def sweep(self) -> None:
        """Match everywhere."""
        self._misses.clear()
        self._levels.clear()
        roots = self._by_op(self.draft.graph)
        for capability, matcher in self._matchers:
            made = self._match(capability, matcher, roots, None)
            if made and not capability.has_one_exit:
                self._untangle(made)

    def cover(self, nodes: Collection[ir.Node], roots: Iterable[ir.Node]) -> list[Invocation]:
        """Make the matches, ending at one of `roots`, that hold any of `nodes`."""
        by_op = self._by_op(roots)
        return [
            invocation
            for capability, matcher in self._matchers
            if capability.pattern.steps[0].op in by_op and capability.has_one_exit
            for invocation in self._match(capability, matcher, by_op, nodes)
        ]

    def release(self, invocation: Invocation) -> None:
        for node in invocation.nodes:
            del self.taken[node]

    def reason(self, node: ir.Node) -> str:
        miss = self._misses.get(node)
        level = self._levels.get(node)
        if miss is not None:
            why = miss.reason + (f", or feature level {level}" if level else "")
        elif level:
            why = f"needs feature level {level}"
        elif node.op_type in self._inside:
            why = f"taken only as part of {listing(map(quote, dict.fromkeys(self._inside[node.op_type])), 3)}"
        else:
            why = "no pattern takes it"
        afterthought = self.afterthoughts.get(node)
        return f"{node.op_type}: {why}{f'; {afterthought}' if afterthought else ''}"

    def _by_op(self, nodes: Iterable[ir.Node]) -> dict[str, list[ir.Node]]:
        found = defaultdict(list)
        for node in filter(self.is_open, nodes):
            found[node.op_type].append(node)
        return found

    def _match(
        self,
        capability: Capability,
        matcher: Matcher,
        roots: dict[str, list[ir.Node]],
        wanted: Collection[ir.Node] | None,
    ) -> list[Invocation]:
        made = []
        available = capability.level <= self.target.level
        for root in filter(self.is_free, roots.get(capability.pattern.steps[0].op, ())):
            for match in matcher.matches(root):
                if wanted is not None and not any(node in wanted for node in match.nodes):
                    continue
                if complaints := self.target.complaints(capability, match):
                    matcher.missed("; ".join(complaints[:3]), progress=1 / (1 + len(complaints)))
                elif not available:
                    for node in match.nodes:
                        self._levels[node] = min(capability.level, self._levels.get(node, capability.level))
                else:
                    made.append(Invocation(self._side, capability.pattern.name, tuple(match.nodes)))
                    self.taken.update(dict.fromkeys(match.nodes, made[-1]))
                    break
            else:
                if (
                    matcher.miss is not None
                    and (available or root not in self._misses)
                    and root not in self._levels
                ):
                    self._blame(capability, matcher.miss)
        return made

    def _blame(self, capability: Capability, miss: Mismatch) -> None:
        """Keep for each node the nearest miss. A large pattern that fails early is a far one."""
        size = len(capability.pattern.steps)
        name = quote(capability.pattern.name)
        miss = replace(miss, progress=miss.progress - size)
        for index, node in enumerate(miss.nodes):
            if node not in self._misses or miss.progress > self._misses[node].progress:
                context = f"in {name}, " if index and name not in miss.reason else ""
                self._misses[node] = replace(miss, reason=context + miss.reason)

    def _untangle(self, made: Sequence[Invocation]) -> None:
        """A match with several results can feed, by way of other nodes, its own input."""
        parts = Parts(self.draft.graph, self.taken)
        tangled = parts.tangled()
        for invocation in made:
            if parts.of[invocation.nodes[0]] in tangled:
                self.release(invocation)
                why = f"{quote(invocation.pattern)} would wait for a value that depends on its own result"
                self._misses.update(dict.fromkeys(invocation.nodes, Mismatch(1, why, ())))
