"""From what fuzzing has seen to its result, which is a sweep's with a cell for each subject."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from bringup.fuzzing.cases import GRAPHS
from bringup.fuzzing.result import Fuzzing
from bringup.fuzzing.state import FuzzState
from bringup.sweeping.matrix import is_new, merge
from bringup.sweeping.result import Cell, MergedFault
from bringup.sweeping.support import support_row
from bringup.text import count, shorten, without_paths

_NOTHING_RAN = (
    "The backend ran no case, so nothing was compared. Try it with `bringup check` on a small model."
)


def fuzzing_of(
    state: FuzzState,
    backend: str,
    operators: Sequence[str],
    baseline: Sequence[Cell] | None,
    notes: Sequence[str],
    **facts: Any,
) -> Fuzzing:
    best = state.best()
    cells = []
    support = []
    # Another seed finds the same fault under another subject, so any of the baseline's counts.
    before = Cell(
        GRAPHS, backend, "fault", faults=tuple(one for cell in baseline or () for one in cell.faults)
    )
    waiting = {one.cause for subject in state.subjects.values() for one in subject.pending} - best.keys()
    for name, subject in sorted(state.subjects.items()):
        causes = dict.fromkeys(
            [one.cause for one in subject.findings]
            + [one.cause for one in subject.pending]
            + subject.known_causes
        )
        faults = tuple(best[cause].fault for cause in causes if cause in best)
        right = sum(number for trial, number in subject.trials.items() if trial.outcome == "right")
        failed = sum(
            n for trial, n in subject.trials.items() if trial.outcome not in ("right", "unsupported")
        )
        if name in operators and subject.trials:
            support.append(support_row(backend, name, subject.trials, right, subject.trials.total()))
        if not (right or failed or faults):
            continue
        said = [one.message for one in faults] + [one.message for one in subject.pending]
        message = (
            shorten(without_paths(said[0]), 400) if said else f"{right:,} of {right + failed:,} are right."
        )
        cell = Cell(name, backend, "fault" if faults else "fail" if failed else "pass", message, faults)
        # Which failures are left undiagnosed depends on the machine's speed, so a gate must not.
        cells.append(
            replace(
                cell,
                new=bool(failed or faults) if baseline is None else bool(faults) and is_new(cell, before),
            )
        )
    has_run = any(
        one.outcome in ("right", "wrong") for subject in state.subjects.values() for one in subject.trials
    )
    verdict: Literal["pass", "fail", "undecided"] = "pass"
    if any(cell.new and cell.faults for cell in cells):
        verdict = "fail"
    elif not has_run or any(cell.new for cell in cells):
        verdict = "undecided"
    if waiting:
        notes = [
            *notes,
            f"{count(len(waiting), 'more failure')} got no diagnosis yet. Run it again to go on.",
        ]
    elif verdict == "undecided" and has_run:
        notes = [*notes, "Some cases failed, and no node could be blamed. `results` names their subjects."]
    return Fuzzing(
        verdict,
        tuple(cells),
        tuple(sorted(merge(cells), key=_place_in_report)),
        tuple(support),
        has_baseline=baseline is not None,
        cases=state.cases,
        undiagnosed=len(waiting),
        notes=(*notes, *([] if has_run else [_NOTHING_RAN])),
        **facts,
    )


def _place_in_report(fault: MergedFault) -> tuple[bool, bool, bool]:
    return fault.disputed, not fault.kind.startswith("wrong"), fault.kind != "crash"
