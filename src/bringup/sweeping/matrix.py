"""From a sweep's cells to its result."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from bringup.sweeping.result import Cell, CellFault, MergedFault, Sweep
from bringup.sweeping.support import support_of


def merge(cells: Iterable[Cell]) -> tuple[MergedFault, ...]:
    found: dict[object, list[tuple[Cell, CellFault]]] = defaultdict(list)
    for cell in cells:
        for fault in cell.faults:
            found[cell.backend, fault.key].append((cell, fault))
    merged = []
    for group in sorted(found.values(), key=lambda group: -len(group)):
        cell, fault = group[0]
        models = tuple(dict.fromkeys(cell.model for cell, _ in group))
        merged.append(
            MergedFault(
                cell.backend, fault.kind, fault.ops, fault.message, models, fault.reproducer, fault.disputed
            )
        )
    return tuple(merged)


def is_new(cell: Cell, before: Cell | None) -> bool:
    if cell.verdict == "pass" or before is None:
        return cell.verdict != "pass"
    if cell.verdict == "slow":  # It is so against the baseline's own time.
        return True
    if cell.faults:
        # A compiler's next build may word the same error differently, so the words do not count.
        return not {fault.key[:2] for fault in cell.faults} <= {fault.key[:2] for fault in before.faults}
    return cell.verdict != before.verdict


def _verdict(cells: Sequence[Cell], finished: bool) -> Literal["pass", "fail", "error", "undecided"]:
    new = {cell.verdict for cell in cells if cell.new}
    if new & {"fault", "drift", "fail", "slow"}:
        return "fail"
    return "error" if "error" in new else "undecided" if new or not finished else "pass"


def sweep_of(
    cells: Sequence[Cell], baseline: Sequence[Cell] | None, *, finished: bool, resumed: int, seconds: float
) -> Sweep:
    before = {(cell.model, cell.backend): cell for cell in baseline or ()}
    cells = tuple(replace(cell, new=is_new(cell, before.get((cell.model, cell.backend)))) for cell in cells)
    verdict = _verdict(cells, finished)
    return Sweep(
        verdict, cells, merge(cells), support_of(cells), finished, baseline is not None, resumed, seconds
    )
