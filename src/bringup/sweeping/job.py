"""`sweep`: many models on many backends."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

from bringup.backends.base import Backend
from bringup.backends.registry import BackendSpec
from bringup.errors import UsageError
from bringup.frame.options import Options, Settings, listed
from bringup.frame.wiring import open_backend
from bringup.output import OutputFolder, expanded
from bringup.report.json import REPORT
from bringup.results.timing import Timing
from bringup.sweeping import executors, plan
from bringup.sweeping.journal import Journal
from bringup.sweeping.matrix import sweep_of
from bringup.sweeping.report import claim_matrix, read_baseline, write_matrix
from bringup.sweeping.result import Cell, Sweep
from bringup.sweeping.slowdowns import require_times, with_slowdown
from bringup.sweeping.task import Task
from bringup.sweeping.work import diagnose_model, judge_suite, time_model
from bringup.workers.system import room_for_jobs


def sweep(
    models: Sequence[str | os.PathLike[str]] = (),
    backends: Sequence[BackendSpec] = ("ort",),
    output: str | os.PathLike[str] = "bringup-out",
    *,
    suite: Literal["onnx"] | None = None,
    only: Sequence[str] = (),
    every: int = 1,
    baseline: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
    model_budget: float | None = None,
    on_cell: Callable[[Cell, int, int], None] | None = None,
    max_slowdown: float | None = None,
    **options: Unpack[Options],
) -> Sweep:
    """Diagnose each model on each backend, and write the matrix and the reproducers under `output`.

    `jobs` models run at once, and `budget` is for the whole sweep. A sweep that was stopped resumes.
    `on_cell` gets each result, with how many are done and how many there are.
    With `max_slowdown`, a model fails if it takes over so many times as long as in the `baseline`.
    """
    started = time.monotonic()
    settings = Settings(**options)
    Settings(budget=model_budget)  # It refuses numbers that make no sense.
    models = list(map(expanded, listed(models)))
    baseline = expanded(baseline)
    if suite not in (None, "onnx") or not (models or suite) or every < 1:
        raise UsageError("Give models or folders of them, or --suite onnx; and --every of 1 or more.")
    before = None if baseline is None else read_baseline(Path(baseline))
    if max_slowdown is not None:
        require_times(before, max_slowdown)
    folder = OutputFolder(output, [] if baseline is None else [Path(baseline)])
    opened = [(spec, open_backend(spec, settings.device)) for spec in listed(backends)]
    columns = plan.columns_of(opened, reference := open_backend(settings.reference))
    each: dict[str, Any] = {**options, "jobs": 1, "budget": model_budget}
    tasks = list(plan.model_tasks(plan.expand(models, folder.path), columns, each, diagnose_model))
    if suite:
        tasks += plan.suite_tasks(only, every, columns, each, judge_suite)
    tasks = [replace(task, shares_process=not plan.runs_user_code(task)) for task in tasks]
    deadline = settings.budget and started + settings.budget

    def run(some: Sequence[Task]) -> executors.Results:
        if scheduler:
            return executors.run_on_dask(some, scheduler, deadline)
        jobs = settings.jobs or _default_jobs([reference, *(backend for _, backend in opened)], some)
        return executors.run_locally(some, jobs, deadline)

    with folder.held():
        claim_matrix(folder)
        journal = Journal(folder.path, tasks)
        resumed = len(journal)
        total = sum(len(task.cases) or 1 for task in tasks)
        finished = False
        try:
            with closing(run([task for task in tasks if task.key not in journal.cells])) as results:
                for task, done in results:
                    journal.keep(task, done)
                    if on_cell:
                        on_cell(done.cells[-1], len(journal), total)
            earlier = {(cell.model, cell.backend): cell for cell in before or ()}
            for task in (task for task in tasks if task.key in journal.cells):
                if max_slowdown and not task.cases:
                    (cell,) = journal.cells[task.key]
                    again = partial(_time_alone, run, task)
                    old = earlier.get((cell.model, cell.backend))
                    journal.cells[task.key] = [with_slowdown(cell, old, max_slowdown, again)]
            finished = len(journal.cells) == len(tasks)
        finally:
            cells = [cell for task in tasks for cell in journal.cells.get(task.key, ())]
            result = sweep_of(
                cells, before, finished=finished, resumed=resumed, seconds=time.monotonic() - started
            )
            if cells or not (folder.path / REPORT).exists():
                write_matrix(folder.path, result)
                folder.clear()
        if finished:
            journal.discard()
        return result


def _default_jobs(backends: Sequence[Backend], tasks: Sequence[Task]) -> int:
    if not all(backend.is_concurrent for backend in backends):
        return 1
    return room_for_jobs(max(map(plan.bytes_on_disk, {task.model for task in tasks}), default=0))


def _time_alone(run: Callable[[Sequence[Task]], executors.Results], task: Task) -> Timing | None:
    with closing(run([replace(task, work=time_model)])) as results:
        return next((done.cells[0].timing for _, done in results), None)
