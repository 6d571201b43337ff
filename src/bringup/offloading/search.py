"""Flexible matching on a real toolchain: rewriting what it rejects, and keeping what it then takes."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from bringup.backends.abilities import Assignment
from bringup.graph.copy import Copier
from bringup.graph.cut import Cutter
from bringup.graph.walk import name_of
from bringup.offloading.reported import Reported, origins_in
from bringup.results.rewrites import Firing
from bringup.workarounds.rewrites import Workaround

_DEPTH = 2  # How many rewrites may follow one another on what comes of one node. Each try is a compile.
_MOST_TRIES = 60


@dataclass
class OffloadSearch:
    source: ir.Model
    ask: Callable[[ir.Model], Assignment | None]  # None if the toolchain fails on the model.
    rewrites: Callable[[Sequence[ir.Node]], Iterable[Workaround]]
    approximate: Collection[str] = ()  # The names of the rewrites that change values.
    # Whether each rewrite is first tried on one node by itself, since the whole model is slow to compile.
    tries_alone: bool = False
    tries: int = 0

    def improved(self, reported: Reported) -> Reported:
        operators = {name_of(node): node.op_type for node in self.source.graph}
        for op in dict.fromkeys(node.op_type for node in reported.rejected):
            names = {name for name in self._on_host(reported) if operators[name] == op}
            reported = self._with_taken(reported, names, self._on_host(reported), _DEPTH) or reported
        return reported

    @property
    def is_exhausted(self) -> bool:
        return self.tries >= _MOST_TRIES

    def _on_host(self, reported: Reported) -> set[str]:
        origins = origins_in(reported.model, self.source)
        return {origins[name_of(node)] for node in reported.rejected}

    def _left_of(self, reported: Reported, names: Collection[str]) -> list[ir.Node]:
        origins = origins_in(reported.model, self.source)
        return [node for node in reported.rejected if origins[name_of(node)] in names]

    def _with_taken(self, start: Reported, names: set[str], before: set[str], depth: int) -> Reported | None:
        """Return a model in which the toolchain takes some of these source nodes, and loses no other."""
        best = None
        for rewrite in self.rewrites(left := self._left_of(start, names)):
            if self.tries_alone and not (left and self._is_taken_alone(start.model, left[0], rewrite)):
                continue
            if (made := self._tried(best or start, rewrite, names)) is None:
                continue
            if not (won := names - self._on_host(made)) and depth > 1:
                made = self._with_taken(made, names, before, depth - 1) or made
                won = names - self._on_host(made)
            elif won and won != names:  # The others would be rewritten for nothing.
                made = self._tried(best or start, rewrite, won) or made
            if won and self._on_host(made) <= before - won:
                best = made
                names = names - won
                before = before - won
        return best

    def _is_taken_alone(self, model: ir.Model, node: ir.Node, rewrite: Workaround) -> bool:
        cutter = Cutter(model, Copier().value)
        cutter.add([node], node.outputs)
        made = rewrite.edit(cutter.finish(), [(name_of(node),)])
        assignment = made and self.ask(made[0])
        return bool(made and assignment and not Reported(made[0], assignment).rejected)

    def _tried(self, start: Reported, rewrite: Workaround, names: set[str]) -> Reported | None:
        places = [(name_of(node),) for node in self._left_of(start, names)]
        if self.is_exhausted or not places or (made := rewrite.edit(start.model, places)) is None:
            return None
        self.tries += 1
        if (assignment := self.ask(made[0])) is None:
            return None
        fired = (
            Firing(rewrite.name, place, rewrite.name in self.approximate)
            for place in places
            if place[0] in made[1]
        )
        return Reported(made[0], assignment, (*start.fired, *fired))
