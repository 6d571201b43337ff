"""`diagnose`: which nodes are at fault, and a reproducer for each fault."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Unpack

from bringup.backends.registry import BackendSpec
from bringup.diagnosis.result import Diagnosis
from bringup.errors import OutOfTimeError, UndecidedError
from bringup.formats.sources import ModelSource
from bringup.frame.options import Options, Settings
from bringup.frame.startup import start_job
from bringup.output import OutputFolder
from bringup.report.html import load_page
from bringup.report.json import claim_report, write_report
from bringup.results.samples import Progress
from bringup.workers.threads import in_background

if TYPE_CHECKING:
    from bringup.frame.context import JobContext
    from bringup.search.failure import Failure


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended a diagnosis. `result` is what had been found, and is on disk too."""

    def __init__(self, result: Diagnosis) -> None:
        super().__init__()
        self.result = result


def diagnose(
    model: ModelSource,
    backend: BackendSpec | None = None,
    output: str | os.PathLike[str] = "bringup-out",
    *,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Unpack[Options],
) -> Diagnosis:
    """Find every fault that a backend has on a model, and write a reproducer for each under `output`.

    Raises BringupError on bad input, and Interrupted, a KeyboardInterrupt, on Ctrl-C.
    """
    started = time.monotonic()
    with start_job(model, backend, Settings(**options)) as job:
        return diagnose_job(job, output, started, on_progress, use_cache=options.get("cache", True))


def diagnose_job(
    job: JobContext,
    output: str | os.PathLike[str],
    started: float,
    on_progress: Callable[[Progress], None] | None = None,
    *,
    use_cache: bool,
    is_known: Callable[[Failure, Sequence[str]], bool] | None = None,
    writes_report: bool = True,
) -> Diagnosis:
    """Nodes for whose failure and operators `is_known` holds are cut out, with no proof and no report."""

    def load_page_early() -> None:
        if writes_report:
            in_background(partial(load_page, "diagnosis/report"))

    with ExitStack() as stack:
        from bringup.diagnosis.diagnoser import Diagnoser
        from bringup.diagnosis.findings import Findings
        from bringup.diagnosis.reproducer import Reproducers, claim_reproducers
        from bringup.diagnosis.start import check_and_explain

        folder = stack.enter_context(OutputFolder(output, job.files).held())
        claim_report(folder)
        claim_reproducers(folder)
        diagnoser: Diagnoser | None = None
        stop: BaseException | None = None
        try:
            check = job.prepare()
            reproducers = Reproducers(folder.path, folder.clear, load_page_early)
            diagnoser = Diagnoser(job.oracle(check), reproducers, on_progress or (lambda _: None))
            diagnoser.findings.is_known_elsewhere = is_known
            check_and_explain(diagnoser, check, use_cache=use_cache)
        except (UndecidedError, KeyboardInterrupt) as error:
            stop = error
        finished = not isinstance(stop, OutOfTimeError | KeyboardInterrupt)
        findings = diagnoser.findings if diagnoser else Findings()
        if stop and finished:
            findings.doubts.append(str(stop))
        unfinished = diagnoser.save_unfinished() if diagnoser else None
        if diagnoser and not finished:
            findings.notes.insert(0, diagnoser.how_to_resume(unfinished))
        result = Diagnosis(
            findings.verdict(finished),
            *job.labels,
            faults=tuple(findings.faults.values()),
            drift=findings.drift,
            finished=finished,
            unfinished=unfinished,
            doubts=tuple(dict.fromkeys(findings.doubts)),
            probes=diagnoser.probes if diagnoser else 0,
            seconds=time.monotonic() - started,
            cached_probes=diagnoser.cached_probes if diagnoser else 0,
            samples=findings.first_check.results if findings.first_check else (),
            metrics=findings.first_check.metrics if findings.first_check else {},
            overflow=findings.overflow,
            timing=findings.first_check.timing if findings.first_check else None,
            **job.caveats(findings.first_check, findings.notes),
        )
        if writes_report:
            write_report(folder.path, result, "diagnosis/report")
        folder.clear()
    if isinstance(stop, KeyboardInterrupt):
        raise Interrupted(result) from None
    return result
