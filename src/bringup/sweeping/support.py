"""The support table: for each operator, how its trials ended, by type, and what goes with its failures."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from bringup.sweeping.result import Cell, Support, Tally, Trial

_MOST_CAUSES = 3  # For each way of failing.
_CHANCE = 0.1  # That any of an operator's features stands out so much by luck.


def support_of(cells: Sequence[Cell]) -> tuple[Support, ...]:
    groups = defaultdict(list)
    for cell in (cell for cell in cells if cell.operator):
        groups[cell.backend, str(cell.operator)].append(cell)
    return tuple(
        support_row(
            *key,
            Counter(trial for cell in group for trial in cell.trials),
            sum(cell.verdict == "pass" for cell in group),
            len(group),
        )
        for key, group in sorted(groups.items())
    )


def support_row(backend: str, operator: str, trials: Mapping[Trial, int], passed: int, tests: int) -> Support:
    def tally(some: Iterable[Trial]) -> Tally:
        numbers = Counter[str]()
        for one in some:
            numbers[one.outcome] += trials[one]
        return Tally(**numbers)

    types = sorted({trial.dtype for trial in trials})
    by_type = {dtype: tally(one for one in trials if one.dtype == dtype) for dtype in types}
    breaks = (cause for way in ("wrong", "crash", "error", "unsupported") for cause in _causes(trials, way))
    return Support(backend, operator, passed, tests, tally(trials), by_type, tuple(breaks))


def _causes(trials: Mapping[Trial, int], way: str) -> Iterator[str]:
    """Yield the features that best tell these failures from the right answers, each for what is left."""
    left = {one: number for one, number in trials.items() if one.outcome in (way, "right")}
    for _ in range(_MOST_CAUSES):
        having = Counter[str]()
        failing = Counter[str]()
        for trial, number in left.items():
            having.update(dict.fromkeys((trial.dtype, *trial.features), number))
            failing.update(
                dict.fromkeys((trial.dtype, *trial.features) if trial.outcome == way else (), number)
            )
        total = sum(left.values())
        failed = sum(left[one] for one in left if one.outcome == way)
        chances = {name: _log_chance(total, failed, having[name], failing[name]) for name in sorted(failing)}
        best = min(chances, key=chances.__getitem__, default=None)
        if best is None or chances[best] > math.log(_CHANCE / len(having)):
            return
        yield f"{way} with {best} ({failing[best]} of {having[best]})"
        left = {one: number for one, number in left.items() if best not in (one.dtype, *one.features)}


def _log_chance(total: int, failed: int, having: int, both: int) -> float:
    """Fisher's exact test: the chance that so many failures or more fall on the trials with a feature."""

    def log_ways(number: int, chosen: int) -> float:
        return math.lgamma(number + 1) - math.lgamma(chosen + 1) - math.lgamma(number - chosen + 1)

    terms = [
        log_ways(failed, hits) + log_ways(total - failed, having - hits) - log_ways(total, having)
        for hits in range(both, min(having, failed) + 1)
    ]
    top = max(terms)
    return top + math.log(sum(math.exp(term - top) for term in terms))
