"""One turn of `fuzz`, in a process of its own. Its workers serve every case and every diagnosis."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bringup.comparison.first_check import ModelCheck
from bringup.comparison.oracle import Oracle, ProbeSettings
from bringup.comparison.runner import BackendRunner, TimeLimit
from bringup.diagnosis.job import diagnose_job
from bringup.diagnosis.result import Fault
from bringup.errors import InputError, ModelError, OutOfTimeError
from bringup.frame.context import JobContext
from bringup.frame.options import Settings
from bringup.frame.wiring import open_backend, reference_of
from bringup.fuzzing.cases import CaseRunner
from bringup.fuzzing.loop import FuzzLoop, IsKnown
from bringup.fuzzing.onnx_runner import OnnxCaseRunner
from bringup.sweeping.result import CellFault
from bringup.sweeping.task import Task, TaskResult, listed_fault, reproducer_files
from bringup.values.compare import Tolerance
from bringup.workers.staging import ModelFiles
from bringup.workers.workspace import Workspace


def take_turn(task: Task, folder: Path) -> TaskResult:
    options = dict(task.options)
    files = dict[str, bytes]()
    turn = options.pop("turn")
    settings = Settings(**options, jobs=1)
    tested = open_backend(task.backend, settings.device)
    trusted = reference_of(tested, settings.reference)
    with Workspace(settings.budget, settings.memory_limit) as workspace:
        pools = workspace.start(tested), workspace.start(trusted, limited=False)

        def open_job(model: Any, inputs: Any) -> JobContext:
            return JobContext(model, replace(settings, inputs=inputs), (tested, trusted), pools, workspace)

        def open_check(model: Any) -> tuple[ModelCheck, Oracle]:
            check = (job := open_job(model, None)).prepare()
            return check, job.oracle(check)

        def diagnose(
            name: str, model: Any, inputs: Any, is_known: IsKnown
        ) -> Sequence[tuple[Fault, CellFault]]:
            try:
                job = open_job(model, inputs)
                found = diagnose_job(
                    job,
                    folder / name,
                    time.monotonic(),
                    use_cache=False,
                    is_known=is_known,
                    writes_report=False,
                )
            except (InputError, ModelError):  # Loading is stricter than the reference, which took the case.
                return ()
            if not (found.finished or found.faults):
                raise OutOfTimeError("The budget is spent.")
            files.update(reproducer_files(folder / name, name))
            return [(fault, listed_fault(fault, name)) for fault in found.faults]

        runner: CaseRunner
        if tested.takes == "onnx":
            staged = ModelFiles(workspace.folder)
            runner = OnnxCaseRunner(
                BackendRunner(tested, pools[0], staged, TimeLimit(settings.timeout)),
                BackendRunner(trusted, pools[1], staged, TimeLimit(settings.timeout or 20)),
                ProbeSettings(
                    Tolerance(settings.rtol, settings.atol), max(tested.rounding, trusted.rounding)
                ),
            )
        else:
            from bringup.fuzzing.torch_runner import TorchCaseRunner

            runner = TorchCaseRunner(open_check, workspace.folder)
        FuzzLoop(turn, runner, diagnose).run()
    return TaskResult([], files, turn.state)
