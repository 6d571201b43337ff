"""`compare`: how much worse is a changed model than its original, and which layers lost the accuracy?"""

import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Unpack

from bringup.backends.registry import BackendSpec
from bringup.errors import OutOfTimeError, UndecidedError
from bringup.formats.sources import ModelSource
from bringup.frame.options import Options, Settings
from bringup.frame.startup import start_job
from bringup.frame.wiring import open_backend, require_onnx
from bringup.output import OutputFolder
from bringup.precision.result import ModelComparison
from bringup.report.json import claim_report, write_report
from bringup.results.samples import Progress

_EXPLAINED = 16  # For so many layers a run tells whether the weights or the quantiser do the harm.
_RANKING_SHARE = 0.8  # Of a budget. The rest is for explaining the layers that were measured.


def compare(
    original: ModelSource,
    changed: ModelSource,
    backend: BackendSpec | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Unpack[Options],
) -> ModelComparison:
    """Compare a quantised, converted or optimised model with its original, and rank its layers.

    Both run on the reference. With `backend`, the verdict is on what the changed model gives there.
    With `output`, the report is written in that folder. Raises BringupError on bad input.
    """
    started = time.monotonic()
    settings = Settings(**options)
    tested = require_onnx(
        open_backend(settings.reference if backend is None else backend), "compare two models"
    )
    with start_job(original, tested, settings) as job, ExitStack() as stack:
        from bringup.comparison.conversion import verified
        from bringup.comparison.low_precision import find_overflow
        from bringup.formats.registry import open_model
        from bringup.precision.model_pair import ModelPair
        from bringup.precision.ranking import alignment_of, caveats, ranked_layers
        from bringup.precision.study import study

        opened = verified(open_model(changed))
        folder = (
            None
            if output is None
            else stack.enter_context(OutputFolder(output, [*job.files, *opened.files]).held())
        )
        if folder:
            claim_report(folder)
        versions = ModelPair.of(job.prepare(), job.source, opened.model, has_backend=backend is not None)
        comparison, share = versions.compare_all()
        meter = versions.meter(versions.check.samples, on_progress)
        found = None
        notes = []
        finished = True
        try:
            deadline = started + _RANKING_SHARE * (settings.budget or math.inf)
            overflow = find_overflow(job.reference, versions.changed, meter.samples[0].case.feeds, 0.0)
            error = meter.measure(versions.changed.model, {}).error
            found = study(job.source.graph.model, versions.changed.model, meter, deadline, _EXPLAINED)
            notes = [*([str(overflow)] if overflow else []), *caveats(found, error)]
            finished = time.monotonic() < deadline
        except UndecidedError as stop:
            notes = [f"No layer is ranked. {stop}"]
            finished = not isinstance(stop, OutOfTimeError)
        layers = ranked_layers(found) if found else []
        first = min(layers, key=lambda layer: layer.depth, default=None)
        result = ModelComparison(
            comparison.verdict,
            job.labels[0],
            opened.label,
            job.labels[2],
            versions.criterion,
            comparison.metrics,
            tuple(layers),
            first.place if first else None,
            *(alignment_of(found) if found else (0, 0)),
            backend=share,
            samples=comparison.results,
            finished=finished,
            seconds=time.monotonic() - started,
            **job.caveats(comparison, filter(None, [comparison.doubt, *notes, *opened.notes])),
        )
        if folder:
            write_report(folder.path, result, "precision/report")
    return result
