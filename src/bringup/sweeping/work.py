"""What the process of one task of a sweep does."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from bringup.diagnosis.job import diagnose_job
from bringup.errors import InputError
from bringup.frame.options import Settings
from bringup.frame.startup import start_job
from bringup.frame.wiring import open_backend, require_onnx
from bringup.sweeping.task import Task, TaskResult, result_of
from bringup.workers.timing import CAREFUL_TIMING, QUICK_TIMING, Repeats


def diagnose_model(task: Task, folder: Path, repeats: Repeats = QUICK_TIMING) -> TaskResult:
    def diagnosed(options: dict[str, Any]) -> TaskResult:
        started = time.monotonic()
        with start_job(task.model, task.backend, Settings(**options)) as job:
            job.repeats = repeats
            found = diagnose_job(
                job, folder, started, use_cache=options.get("cache", True), writes_report=False
            )
        return result_of(task, found, folder)

    if task.found_inputs:
        with suppress(InputError):  # They only lay beside the model, and may be meant for another.
            return diagnosed({**task.options, "inputs": task.found_inputs})
    return diagnosed(task.options)


def time_model(task: Task, folder: Path) -> TaskResult:
    return diagnose_model(task, folder, CAREFUL_TIMING)


def judge_suite(task: Task, _: Path) -> TaskResult:
    from bringup.sweeping.suite import judge_tests

    backend = require_onnx(open_backend(task.backend, task.options.get("device")), "run ONNX's tests")
    return TaskResult(judge_tests(task.cases, backend, task.backend_label, task.options))
