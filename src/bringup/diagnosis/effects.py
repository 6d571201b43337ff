"""A graph whose nodes write to each other's values, as a Program for the search."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.oracle import Oracle
from bringup.comparison.recording import Recording
from bringup.diagnosis.program import GraphProgram
from bringup.diagnosis.result import Fault
from bringup.formats.opened import TracedRun
from bringup.graph.origins import origin_of
from bringup.graph.walk import name_of, reads
from bringup.search.failure import Failure
from bringup.search.program import Nodes
from bringup.values.case import Case


class EffectProgram(GraphProgram):
    """Leaving a write out changes what later nodes see, so recorded answers do not hold for a cut.

    The reference answers each one instead. Its inputs after the call, and a second call, are results too.
    """

    def __init__(self, run: TracedRun, oracle: Oracle) -> None:
        graph = GraphAnalysis(run.model, oracle.graph.dialect)
        random = frozenset(value for node in graph.random for value in node.outputs)
        super().__init__(Recording(graph, run.values, random), dynamic=False)
        self._changed = run.changed
        self._writers = run.writers
        self._reference = oracle.reference

    def cut(self, groups: Sequence[Nodes], *, exposed: bool = False) -> Case:
        case = super().cut(groups, exposed=exposed)
        # Each input is fed as its first reader in the cut found it.
        nodes = self.members(node for group in groups for node in group)
        reader = {name_of(value): name_of(node) for node in reversed(nodes) for value in reads(node)}
        feeds = {
            name: self._changed.get((reader.get(source, ""), source), case.feeds[name])
            for name, source in case.sources.items()
        }
        watched = self.graph.dialect.with_effects_seen(replace(case, feeds=feeds))
        # What eager PyTorch refuses is no program. The backend's outputs for it are not compared.
        unanswered = replace(
            watched, expected=dict.fromkeys(watched.outputs), unchecked=frozenset(watched.outputs)
        )
        return self._reference.answered(watched) or unanswered

    def read_plainly(self, nodes: Nodes, reader: int, failure: Failure) -> Iterator[Case]:
        (name, *others) = self.names(frozenset([reader]))
        if others or name in self._writers or self._writers.isdisjoint(self.names(nodes)):
            return
        for at in range(len(self.units[reader][0].inputs)):
            case = self.cut([nodes])
            node = next(node for node in case.model.graph if node.name == name)
            if self.graph.dialect.make_plain_reader(node, at) and (
                answered := self._reference.answered(case)
            ):
                yield answered

    def blamed_already(self, faults: Iterable[Fault]) -> Nodes:
        """Return the nodes of faults from another graph of this program, known by name or by line."""
        faults = list(faults)
        names = {name for fault in faults for place in (fault.nodes, *fault.also_at) for name in place}
        lines = {origin.source for fault in faults for origin in fault.origins if origin.source}
        on_lines = {name_of(n) for n in self.graph.nodes if (at := origin_of(n)) and at.source in lines}
        return self.numbers(names | on_lines)
