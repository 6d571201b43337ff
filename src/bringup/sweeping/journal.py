"""The results of a sweep so far, on disk, so that a sweep which was stopped can resume."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bringup.diagnosis.reproducer import claim_reproducers
from bringup.errors import UsageError
from bringup.output import refuse_overwrite, write_text
from bringup.output_folder import OutputFolder
from bringup.report.json import to_json
from bringup.sweeping.baseline import read_cells
from bringup.sweeping.result import Cell
from bringup.sweeping.task import Task, TaskResult, write_reproducers

_JOURNAL = ".unfinished"


class Journal:
    def __init__(self, folder: Path, tasks: Sequence[Task]) -> None:
        self._folder = folder
        for task in tasks:
            refuse_overwrite(folder / (task.folder or _JOURNAL), [Path(task.model)])
        self.cells = {task.key: kept for task in tasks if (kept := self._recall(task))}

    def __len__(self) -> int:
        return sum(map(len, self.cells.values()))

    def keep(self, task: Task, result: TaskResult) -> None:
        """Store a task's cells, and put its reproducers in place of those of an earlier sweep."""
        # A model that could not be judged says nothing of its earlier faults, so their reproducers stay.
        if task.folder and not all(map(_is_unsettled, result.cells)):
            claim_reproducers(earlier := OutputFolder(self._folder / task.folder))
            earlier.clear()
        places = write_reproducers(self._folder, task.folder, result.files)
        cells = [
            replace(
                cell, faults=tuple(replace(one, reproducer=places.get(one.reproducer)) for one in cell.faults)
            )
            for cell in result.cells
        ]
        write_text(self._folder / _JOURNAL / f"{task.key}.json", to_json({"results": cells}))
        self.cells[task.key] = cells

    def discard(self) -> None:
        shutil.rmtree(self._folder / _JOURNAL, ignore_errors=True)

    def _recall(self, task: Task) -> list[Cell]:
        """What could not be judged is tried again, since the cause may have been mended."""
        if not task.is_reusable:
            return []
        with suppress(UsageError):
            cells = read_cells(self._folder / _JOURNAL / f"{task.key}.json")
            reproducers = [one.reproducer for cell in cells for one in cell.faults if one.reproducer]
            if all((self._folder / one).is_dir() for one in reproducers) and not any(
                map(_is_unsettled, cells)
            ):
                return cells
        return []


def _is_unsettled(cell: Cell) -> bool:
    """An operator's test that took time did run, and would end in the same way again."""
    is_open = cell.verdict in ("error", "undecided") or not cell.is_complete
    return is_open and not (cell.operator and cell.seconds)
