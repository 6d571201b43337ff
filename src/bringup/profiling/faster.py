"""Looking in the rule library for an equal form of a slow layer that the backend runs faster."""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from bringup.comparison.oracle import Oracle
from bringup.comparison.runner import RunOptions
from bringup.diagnosis.program import GraphProgram
from bringup.profiling.result import FasterForm
from bringup.profiling.slow_layer import Slowness
from bringup.results.timing import Timing
from bringup.search.failure import is_fault
from bringup.search.program import Nodes
from bringup.search.similar import similar_places
from bringup.values.case import Case, named
from bringup.workarounds.rewrites import Workaround, by_rules, library_rules
from bringup.workers.timing import BRIEF, CAREFUL_TIMING, Repeats

_LAYER_GAIN = 1.2


@dataclass
class FasterSearch:
    oracle: Oracle
    program: GraphProgram
    on_rule: Callable[[str], None]
    tried: list[str] = field(default_factory=list)  # The rules that matched.

    def run(self, nodes: Nodes, layer: Slowness, whole: Case, before: Timing) -> FasterForm | None:
        """A form counts only if the whole model with it is still right, and is faster too."""
        program = self.program
        gains = list[tuple[Workaround, Timing]]()
        part = program.cut([nodes])
        for rewrite in by_rules(program.members(nodes), library_rules()):
            if edited := rewrite.edit(part.model, [program.names(nodes)]):
                self.on_rule(rewrite.name)
                self.tried.append(rewrite.name)
                timing = self._timing_if_right(edited[0], part, BRIEF)
                timing = timing and timing.less(layer.our_call.seconds)
                if timing and layer.our_layer.exceeds(timing, _LAYER_GAIN):
                    gains.append((rewrite, timing))
        for rewrite, timing in sorted(gains, key=lambda gain: gain[1].seconds):
            edited = rewrite.edit(whole.model, [program.names(place) for place in self._places_like(nodes)])
            after = self._timing_if_right(edited[0], whole, CAREFUL_TIMING) if edited else None
            if edited and after and before.exceeds(after, 1):
                changed = program.names(program.numbers(edited[1]))
                return FasterForm(rewrite.name, changed, timing, after)
        return None

    def _places_like(self, nodes: Nodes) -> list[Nodes]:
        """A rule that helps one convolution may harm one of other sizes, so only true equals get it."""
        program = self.program

        def signatures(place: Nodes) -> list[object]:
            return [program.signature(node) for node in sorted(place)]

        others = similar_places(program, program.flow, nodes, program.live - nodes)
        return [nodes, *(place for place in others if signatures(place) == signatures(nodes))]

    def _timing_if_right(self, model: ir.Model, case: Case, repeats: Repeats) -> Timing | None:
        reply = self.oracle.runner.run(model, [case.feeds], RunOptions(repeats=repeats))
        if reply.failure or is_fault(self.oracle.weigh(case, named(model, reply.results[0]))):
            return None
        return reply.timing
