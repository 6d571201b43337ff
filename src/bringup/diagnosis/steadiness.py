"""Trying a failing case again, to see whether it fails every time and in the same way."""

import math
from dataclasses import dataclass

from bringup.comparison.oracle import FILL_BYTES, Oracle
from bringup.search.failure import Failure
from bringup.values.case import Case

_REPEATS = 6
_REPEAT_SECONDS = 0.1  # Quick backends are asked more often, which costs them nothing.
_REPEATS_OF_FLAKY = 30  # Enough to estimate how often it fails.
FEW_ATTEMPTS = 4  # What probes keep after a flaky fault is dealt with. More mean that one is at hand.


@dataclass(frozen=True)
class Steadiness:
    rate: float = 1.0  # The share of tries that failed.
    flaky: bool = False
    tries: int = 0


def measure_steadiness(oracle: Oracle, case: Case, failure: Failure) -> Steadiness:
    """The first try is in a fresh process, and each has other garbage in memory than the one before."""
    if failure.kind == "hang":  # Each try would cost a whole time limit, and the reproducer makes one.
        return Steadiness()
    oracle, start = oracle.using(cache=None), oracle.runner.seconds
    results: list[Failure | None] = []

    def needs_more() -> bool:
        if oracle.settings.attempts > FEW_ATTEMPTS or not all(map(failure.matches, results)):
            return len(results) < _REPEATS_OF_FLAKY
        return len(results) < _REPEATS and oracle.runner.seconds - start < _REPEAT_SECONDS

    while needs_more():
        fill_byte = FILL_BYTES[(len(results) + 1) % 2]
        results.append(oracle.judge_once(case, failure, fill_byte, fresh=not results))
    again = [result for result in results if result is not None and failure.matches(result)]
    flaky = len(again) < len(results) or not all(_same_error(failure, result) for result in again)
    return Steadiness(len(again) / len(results), flaky, len(results))


def _same_error(a: Failure, b: Failure) -> bool:
    if not a.differences or not b.differences:
        return True
    return math.isclose(a.differences[0].max_error, b.differences[0].max_error, rel_tol=0.01)
