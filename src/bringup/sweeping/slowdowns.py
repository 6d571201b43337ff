"""Which models have become slower than in the baseline, allowing for noise."""

from collections.abc import Callable
from dataclasses import replace

from bringup.errors import UsageError
from bringup.results.timing import Timing
from bringup.sweeping.baseline import Baseline
from bringup.sweeping.result import Cell
from bringup.text import duration

_RETRIES = 2
_NO_TIME = "Its speed was not compared: the baseline has no time for it. Make this report the baseline."


def require_times(baseline: Baseline | None, most_slowdown: float) -> None:
    if not 1 < most_slowdown < float("inf"):
        raise UsageError("--max-slowdown is a factor above 1. Give 1.5, or 50%, to allow half as long again.")
    if baseline is None:
        raise UsageError(
            "--max-slowdown needs a --baseline. Sweep once without it, and give that report.json."
        )
    if not any(cell.timing for cell in baseline.cells):
        raise UsageError("--max-slowdown: the baseline has no times. Sweep again to make one that has.")


def with_slowdown(
    cell: Cell, before: Cell | None, most_slowdown: float, time_again: Callable[[], Timing | None]
) -> Cell:
    """Other work only ever adds time. So a model is slow only if it is so each time that it runs alone."""
    if cell.verdict != "pass":
        return cell
    if cell.timing is None:
        return replace(cell, verdict="undecided", message="It is right, and could not be timed.")
    if before is None or before.timing is None or before.timing.seconds <= 0:
        return replace(cell, verdict="undecided", message=_NO_TIME)
    best = cell.timing
    for _ in range(_RETRIES):
        if best.exceeds(before.timing, most_slowdown):
            if (again := time_again()) is None:
                return replace(cell, verdict="undecided", message="It seems slower, and was not timed again.")
            best = min(best, again, key=lambda timing: timing.low)
    factor = best.seconds / before.timing.seconds
    if not best.exceeds(before.timing, most_slowdown):
        return replace(cell, timing=best, slowdown=factor)
    message = (
        f"It takes {duration(best.seconds)}, {factor:.3g} times the baseline's "
        f"{duration(before.timing.seconds)}. `bringup profile` finds the layers."
    )
    return replace(cell, verdict="slow", message=message, timing=best, slowdown=factor)
