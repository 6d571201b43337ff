"""`check`: does a backend agree with the reference?"""

import os
from functools import partial
from pathlib import Path
from typing import Unpack

from bringup.backends.abilities import Reports
from bringup.backends.registry import BackendSpec
from bringup.diagnosis.result import CheckResult
from bringup.formats.sources import ModelSource
from bringup.frame.options import Options, Settings
from bringup.frame.startup import start_job
from bringup.frame.wiring import artifact_backend
from bringup.workers import calls
from bringup.workers.threads import in_background


def check(
    model: ModelSource,
    backend: BackendSpec | None = None,
    *,
    artifact: str | os.PathLike[str] | None = None,
    **options: Unpack[Options],
) -> CheckResult:
    """Compile a model, run it on every sample, and compare its outputs with the reference's.

    The backend is `ort` by default, or for a repaired folder its own.
    With `artifact`, what `compile` wrote is run in place of `backend`.
    Raises BringupError on bad input, and UndecidedError if `budget` runs out.
    """
    if artifact is not None:
        backend = artifact_backend(Path(artifact), options.pop("device", None))
    with start_job(model, backend, Settings(**options)) as job:
        model_check = job.prepare()
        case = model_check.samples[0].case
        report = partial(model_check.actual.runner.call, calls.report, case.model, case.feeds)
        simulation = in_background(report) if job.backend.can(Reports) else None
        comparison = model_check.run()
        overflow = model_check.overflow(comparison, job.backend.rounding)
        return CheckResult(
            comparison.verdict,
            *job.labels,
            samples=comparison.results,
            compile_seconds=comparison.compile_seconds,
            run_seconds=comparison.run_seconds,
            simulation=simulation.result() if simulation else None,
            metrics=comparison.metrics,
            overflow=overflow,
            **job.caveats(comparison, filter(None, [comparison.doubt])),
        )
