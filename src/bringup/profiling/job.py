"""`profile`: how long a model takes on a backend, and which layers take it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from bringup.backends.registry import BackendSpec
from bringup.errors import OutOfTimeError
from bringup.formats.sources import ModelSource
from bringup.frame.options import Settings
from bringup.frame.startup import start_job
from bringup.output import OutputFolder
from bringup.profiling.result import Profile
from bringup.report.json import claim_report, write_report

if TYPE_CHECKING:
    from bringup.values.given import Inputs, OneInput

_STOPPED = "The budget ended the profile early, so layers may be missing. Raise --budget."
_ON_DEVICE = "Each time includes sending the inputs to the device, and fetching the outputs."


def profile(
    model: ModelSource,
    backend: BackendSpec | None = None,
    output: str | os.PathLike[str] = "bringup-out",
    *,
    inputs: "Inputs | None" = None,
    params: "OneInput | None" = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    seed: int = 0,
    reference: BackendSpec = "reference",
    device: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float | None = None,
    memory_limit: float | None = None,
    budget: float | None = None,
    on_progress: Callable[[str], None] | None = None,
) -> Profile:
    """Time a model and each of its layers, on the first sample, against the reference.

    The report, and a reproducer of the slowest layer, are written under `output`.
    Raises BringupError on bad input.
    """
    settings = Settings(inputs, params, dims or {}, shapes or {}, seed=seed, reference=reference, jobs=1)
    settings = replace(
        settings,
        device=device,
        rtol=rtol,
        atol=atol,
        timeout=timeout,
        memory_limit=memory_limit,
        budget=budget,
    )
    with start_job(model, backend, settings) as job, OutputFolder(output, job.files).held() as folder:
        from bringup.diagnosis.reproducer import Reproducers, claim_slow_layers
        from bringup.profiling.profiler import Profiler

        claim_report(folder)
        claim_slow_layers(folder)
        check = job.prepare()
        profiler = Profiler(
            check,
            job.oracle(check),
            Reproducers(folder.path, folder.clear),
            on_progress or (lambda _: None),
            Profile("measured", *job.labels),
        )
        notes = [*job.notes, *([_ON_DEVICE] if device else [])]
        try:
            profiler.run()
            result = profiler.result
        except OutOfTimeError:
            result = profiler.result
            result = replace(result, verdict="fail" if result.verdict == "fail" else "undecided")
            notes.insert(0, _STOPPED)
        result = replace(result, notes=(*result.notes, *notes))
        write_report(folder.path, result, "profiling/report")
        folder.clear()
    return result
