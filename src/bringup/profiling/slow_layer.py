"""Making sure that a layer is slow by itself, and writing its bug report."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bringup.comparison.oracle import Oracle
from bringup.comparison.runner import BackendRunner, RunOptions
from bringup.diagnosis.issue import slowness_text
from bringup.diagnosis.real_values import without_real_values
from bringup.diagnosis.reproducer import SLOW, Reproducers
from bringup.formats.dialect import SpeedLimit
from bringup.profiling.call_cost import CallCost, CallTimer
from bringup.results.timing import Timing
from bringup.values.case import Case
from bringup.workers.timing import CAREFUL_TIMING

SLOWER = 1.5  # Times the reference. Two good kernels for one operator can differ by less.
_TRIES_FOR_VALUES = 6


@dataclass(frozen=True)
class Slowness:
    """A layer's times alone on both sides. Each includes the cost of a call."""

    ours: Timing
    theirs: Timing
    our_call: CallCost
    their_call: CallCost

    @property
    def our_layer(self) -> Timing:
        return self.ours.less(self.our_call.seconds)

    @property
    def their_layer(self) -> Timing:
        return self.theirs.less(self.their_call.seconds)

    @property
    def is_clear(self) -> bool:
        beyond_noise = self.our_layer.less(self.our_call.noise + self.their_call.noise)
        return beyond_noise.exceeds(self.their_layer, SLOWER)

    @property
    def limit(self) -> SpeedLimit:
        """Half-way between equal and what was measured, so that noise decides neither way."""
        allowance = self.our_call.seconds + self.our_call.noise / 2
        ratio = (self.ours.seconds - allowance) / self.theirs.seconds
        return SpeedLimit(_short(min(math.sqrt(ratio), ratio / math.sqrt(SLOWER))), _short(allowance))


def timed(runner: BackendRunner, case: Case) -> Timing | None:
    return runner.run(case.model, [case.feeds], RunOptions(repeats=CAREFUL_TIMING)).timing


def slowness_of(oracle: Oracle, known_call: CallCost, part: Case) -> Slowness | None:
    """Return the times of a cut if it is clearly slow. `known_call` serves if no trivial model runs."""
    ours = timed(oracle.runner, part)
    # The load of the machine and of a link changes, so a call is timed again right beside the layer.
    our_call = CallTimer(oracle.runner, oracle.reference, oracle.graph.dialect).cost_of(part)
    theirs = timed(oracle.reference, part)
    their_call = CallTimer(oracle.reference, oracle.reference, oracle.graph.dialect).cost_of(part)
    if ours is None or theirs is None:
        return None
    found = Slowness(ours, theirs, our_call or known_call, their_call or CallCost())
    return found if found.is_clear else None


def report_slowness(
    oracle: Oracle, reproducers: Reproducers, name: str, part: Case, found: Slowness
) -> Path | None:
    """Write the reproducer, on made-up values where they are as slow. None if the layer is not slow again."""
    again = partial(slowness_of, oracle, found.our_call)

    def as_slow(other: Case) -> Slowness | None:
        seen = again(other)
        return seen if seen and seen.our_layer.seconds > found.our_layer.seconds / 2 else None

    shareable = without_real_values(oracle, part, found, as_slow, _TRIES_FOR_VALUES)
    # If nothing else was slow, the first time may have been a moment of load, and not the values.
    if (seen := again(part) if shareable.case is part else shareable.seen) is None:
        return None
    with reproducers.timing_draft(oracle, shareable.case, seen.limit) as draft:
        issue = slowness_text(
            oracle, draft.case, shareable.real, seen.ours, seen.theirs, seen.our_call.seconds, seen.limit
        )
        return draft.publish(name, SLOW, issue)


def _short(number: float) -> float:
    return float(f"{number:.3g}")
