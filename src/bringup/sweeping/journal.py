"""The results of a sweep so far, on disk, so that a sweep which was stopped can resume."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from bringup.diagnosis.reproducer import claim_reproducers
from bringup.output import OutputFolder, atomic_write, refuse_overwrite, write_text
from bringup.sweeping.report import read_cells
from bringup.sweeping.result import Cell
from bringup.sweeping.task import Task, TaskResult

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
        home = self._folder / task.folder
        if task.folder and home.is_dir():
            claim_reproducers(earlier := OutputFolder(home))
            earlier.clear()
        for name, data in result.files.items():
            if (self._folder / name).resolve().is_relative_to(home.resolve()):  # They came from a cluster.
                with atomic_write(self._folder / name) as file:
                    file.write(data)
        entry = {"schema": 1, "results": list(map(asdict, result.cells))}
        write_text(self._folder / _JOURNAL / f"{task.key}.json", json.dumps(entry))
        self.cells[task.key] = result.cells

    def discard(self) -> None:
        shutil.rmtree(self._folder / _JOURNAL, ignore_errors=True)

    def _recall(self, task: Task) -> list[Cell]:
        """A model that ended in an error is tried again, since the cause may have been mended."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            cells = read_cells(self._folder / _JOURNAL / f"{task.key}.json")
            return [cell for cell in cells if cell.verdict != "error" or task.cases]
        return []
