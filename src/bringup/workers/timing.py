"""Timing a compiled model inside its worker, where no message or file adds to a run."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from bringup.results.timing import Timing

_MOST_RUNS = 2000


@dataclass(frozen=True)
class Repeats:
    """Run `least` times, and on until `seconds` are spent, but start no run that would end after `most`."""

    seconds: float
    least: int
    most: float


CAREFUL_TIMING = Repeats(1.0, 5, 20.0)
BRIEF = Repeats(0.1, 3, 5.0)
QUICK_TIMING = Repeats(0.005, 3, 1.0)  # For a time that is recorded in passing.


def time_runs(run: Callable[[], object], first_seconds: float, repeats: Repeats) -> Timing:
    """The caller has made the first run, which is cold. It stands in only if another would take too long."""
    times = list[float]()
    spent = 0.0
    last = first_seconds
    while len(times) < _MOST_RUNS and spent + last <= repeats.most:
        if len(times) >= repeats.least and spent >= repeats.seconds:
            break
        start = time.perf_counter()
        run()
        times.append(last := time.perf_counter() - start)
        spent += last
    ordered = sorted(times) or [first_seconds]
    quarter = len(ordered) // 4
    return Timing(statistics.median(ordered), ordered[quarter], ordered[-1 - quarter], len(times))
