"""Merging the parts of a graph into regions, as few as can be and never in a cycle.

Parts are numbers. Regions are runs of one topological order, which is why they form no cycle.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

import onnx_ir as ir

from bringup.graph.walk import reads

HOST = -1


class Parts:
    """A graph in which each group of nodes is one part, and so is each node that is in no group."""

    def __init__(self, nodes: Iterable[ir.Node], group_of: Mapping[ir.Node, Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        self.of = {node: numbers.setdefault(group_of.get(node, node), len(numbers)) for node in nodes}
        self.nodes: list[list[ir.Node]] = [[] for _ in numbers]
        self.after: list[list[int]] = [[] for _ in numbers]
        self.before: list[list[int]] = [[] for _ in numbers]
        for node, part in self.of.items():
            self.nodes[part].append(node)
            for value in reads(node):
                maker = value.producer()
                if maker is not None and (source := self.of.get(maker, part)) != part:
                    self.before[part].append(source)
                    self.after[source].append(part)
        self._order = _sorted(self.before, self.after)

    def tangled(self) -> Collection[int]:
        """Return the parts that lie on a cycle, or between two."""
        if len(self._order) == len(self.nodes):
            return ()
        return set(range(len(self.nodes))).difference(self._order, _sorted(self.after, self.before))

    def schedule(self, sides: Sequence[int]) -> list[tuple[int, list[int]]]:
        """Return runs of parts, in order, each with its side: HOST, or a target's number.

        A run takes all that is ready on its side. For one target that gives the fewest regions: each
        but the first holds a part that waited, through the host, for the one before. For several the
        problem is NP-hard, and the side with the most changes of side still ahead of it goes first.
        """
        assert len(self._order) == len(sides)
        ahead = [0] * len(sides)
        for part in reversed(self._order):
            changes = (ahead[b] + (sides[b] not in (HOST, sides[part])) for b in self.after[part])
            ahead[part] = max(changes, default=0)
        waiting = [len(sources) for sources in self.before]
        ready: dict[int, list[int]] = defaultdict(list)
        urgency: dict[int, int] = defaultdict(int)

        def release(part: int) -> None:
            ready[sides[part]].append(part)
            urgency[sides[part]] = max(urgency[sides[part]], ahead[part])

        for part in (part for part, count in enumerate(waiting) if not count):
            release(part)
        runs = []
        while ready:
            side = HOST if HOST in ready else min(ready, key=lambda one: (-urgency[one], one))
            for part in ready[side]:  # The list grows as it is read.
                for later in self.after[part]:
                    waiting[later] -= 1
                    if not waiting[later]:
                        release(later)
            runs.append((side, ready.pop(side)))
            del urgency[side]
        return runs


def _sorted(before: Sequence[Sequence[int]], after: Sequence[Sequence[int]]) -> list[int]:
    """Return, in topological order, the parts that no cycle leads to."""
    waiting = [len(sources) for sources in before]
    order = [part for part, count in enumerate(waiting) if not count]
    for part in order:
        for later in after[part]:
            waiting[later] -= 1
            if not waiting[later]:
                order.append(later)
    return order
