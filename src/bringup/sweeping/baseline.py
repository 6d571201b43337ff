"""An earlier report as a gate. It excuses what it recorded, and nothing worse."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bringup.errors import UsageError
from bringup.formats.sources import SUFFIXES
from bringup.output import expanded
from bringup.report.json import SCHEMA
from bringup.results.verdict import Coverage
from bringup.search.sameness import across_builds
from bringup.stored import read_stored
from bringup.sweeping.result import Cell, CellFault
from bringup.text import count, listing

# Errors of rounding vary between machines and builds, though seldom by this factor.
_WORSE = 2.0
_SAME_SCORE = 1e-3  # Of a metric's value.


@dataclass(frozen=True)
class _Report:
    results: list[Cell]


def read_cells(path: Path) -> list[Cell]:
    way_out = "Give the report.json of a sweep."
    return read_stored(path, _Report, ("schema", SCHEMA), UsageError, way_out).results


class Baseline:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(expanded(path))
        try:
            self.cells = read_cells(self.path)
        except UsageError as error:
            raise UsageError(f"--baseline: {error}") from None
        self._by_place = {_place(cell): cell for cell in self.cells}

    def row_of(self, cell: Cell) -> Cell | None:
        return self._by_place.get(_place(cell))

    def faults_of(self, backend: str) -> list[CellFault]:
        return [fault for cell in self.cells if cell.backend == backend for fault in cell.faults]

    def coverage(self, cells: Sequence[Cell], folders: Sequence[str]) -> Coverage:
        """A model that the baseline ran is asked for again if it was in one of the `folders`, or is gone.

        Otherwise a model that drops out of the zoo would take its failures with it, and turn the gate green.
        """
        ran = set(map(_place, cells))
        backends = {cell.backend for cell in cells}
        tops = [Path(os.path.realpath(folder)) for folder in folders]
        asked = [
            cell
            for place, cell in self._by_place.items()
            if cell.backend in backends and not cell.operator
            if place in ran or _is_gone(cell.model) or any(map(Path(place[0]).is_relative_to, tops))
        ]
        missing = [cell.model for cell in asked if _place(cell) not in ran]
        why = (
            f"The baseline has {count(len(missing), 'result')} that this sweep lacks: "
            f"{listing(dict.fromkeys(missing), 3)}. If that is meant, make this report the baseline."
        )
        return Coverage("row of the baseline", len(asked), len(asked) - len(missing), why)


def is_new(cell: Cell, before: Cell | None) -> bool:
    """Say whether a result fails the gate."""
    if cell.verdict == "pass":
        return False
    if before is None or cell.verdict == "slow":  # That is so against the baseline's own time.
        return True
    if cell.verdict in ("undecided", "error"):
        # Not to have run is no known failure. An operator's test is the same every night, though: what
        # could not be read or compared of it never will be.
        return not (cell.operator and cell.seconds and cell.verdict == before.verdict)
    if not cell.is_complete and before.is_complete:
        return True
    if _has_lower_score(cell, before) or not set(cell.beyond_rounding) <= {
        *before.beyond_rounding,
        *_of_faults(before),
    }:
        return True
    if cell.faults:  # The size of a fault's error may change from run to run, so it does not count.
        return not are_known(cell.faults, before.faults) or _places(cell) > (_places(before) or math.inf)
    return cell.verdict != before.verdict or is_worse(cell, before)


def are_known(faults: Iterable[CellFault], known: Iterable[CellFault]) -> bool:
    return {across_builds(one.kind, one.ops) for one in faults} <= {
        across_builds(one.kind, one.ops) for one in known
    }


def is_worse(cell: Cell, before: Cell, slack: float = 0.0) -> bool:
    if cell.error is None or before.error is None:
        return False
    return not cell.error <= _WORSE * before.error + slack


def _of_faults(before: Cell) -> tuple[str, ...]:
    """A report that holds no `error` is older than `beyond_rounding`, and a fault may do any such harm."""
    is_older = before.error is None and bool(before.faults)
    return ("overflow", "not-finite", "swamped") if is_older else ()


def _has_lower_score(cell: Cell, before: Cell) -> bool:
    if "metric" not in cell.beyond_rounding:
        return False
    return not all(
        name in before.metrics and score >= before.metrics[name] - _SAME_SCORE * abs(before.metrics[name])
        for name, score in cell.metrics.items()
    )


def _places(cell: Cell) -> int:
    return sum(fault.places for fault in cell.faults)


def _place(cell: Cell) -> tuple[str, str]:
    """A path names one model however it is spelt."""
    return os.path.realpath(cell.model), cell.backend


def _is_gone(model: str) -> bool:
    is_file = Path(model).suffix.lower() in SUFFIXES and not model.startswith("hf:")
    return is_file and not os.path.exists(model)
