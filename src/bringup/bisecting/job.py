"""`bisect`: which release of a backend brought a fault, or its fix?"""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from bringup.backends.base import Backend
from bringup.bisecting.environments import open_environments
from bringup.bisecting.installer import Installer
from bringup.bisecting.line import BuildLine, listed_line, portable_backend
from bringup.bisecting.models import forms_of
from bringup.bisecting.releases import release_line, release_range
from bringup.bisecting.report import issue_section
from bringup.bisecting.result import Bisection
from bringup.bisecting.search import narrow_line
from bringup.bisecting.stored import StoredReproducer, open_reproducer
from bringup.bisecting.trials import BuildTester
from bringup.comparison.first_check import ModelCheck
from bringup.errors import BackendError, UsageError
from bringup.formats.sources import ModelSource
from bringup.frame.context import JobContext
from bringup.frame.options import Options, Settings, listed
from bringup.frame.wiring import open_backend, reference_for, require_onnx
from bringup.output import expanded
from bringup.values.arrays import flatten
from bringup.workers.workspace import Workspace

_NOT_TAKEN = ("device", "steps", "metric")
_MAKE_INPUTS = ("inputs", "params", "dims", "shapes", "special_values")
_ONE_FAULT = (
    "A model with several faults fails in another way wherever one comes or goes. "
    "Run `bringup diagnose`, and bisect each reproducer."
)


def bisect(
    model: ModelSource,
    backend: str | None = None,
    *,
    good: str | None = None,
    bad: str | None = None,
    builds: Sequence[str | os.PathLike[str]] = (),
    python: str | os.PathLike[str] | None = None,
    package: str | None = None,
    requirements: Sequence[str] = (),
    cache_limit: float = 4.0,
    on_progress: Callable[[str], None] | None = None,
    **options: Unpack[Options],
) -> Bisection:
    """Find the first release that has a fault; or, if `good` is the newer one, the first that has the fix.

    `model` may be a reproducer's folder, whose `issue.md` then gets the answer. `builds` are environments or
    backends, the oldest first, to search in place of releases. `cache_limit` is in GiB.
    Raises BringupError on bad input, which includes an end that is not as it is said to be.
    """
    started = time.monotonic()
    settings = Settings(**options)
    show = on_progress or (lambda _: None)
    if not 0 <= cache_limit < math.inf:
        raise UsageError(f"--cache-limit must be a finite number, zero or above, not {cache_limit}.")
    if refused := [name for name in _NOT_TAKEN if getattr(settings, name) is not None]:
        raise UsageError(f"bisect does not take `{refused[0]}`. Leave it out.")
    stored = _reproducer(model := expanded(model), settings)
    if stored:
        model = stored.folder / "model.onnx"
        settings = replace(settings, inputs=stored.folder / "inputs.npz")
    spec = backend or (stored.backend if stored else "ort")
    if specs := [os.fspath(build) for build in listed(builds)]:
        if python or package or requirements:
            raise UsageError("--python, --package and --with are for releases. Leave them out with builds.")
        line = listed_line(specs, good, bad, spec, _open_build)
        tested = _bad_end(line)
    else:
        tested = portable_backend(spec)
        wanted = release_range(tested, good, bad, package, listed(requirements))
    with ExitStack() as stack:
        workspace = stack.enter_context(Workspace(settings.budget, settings.memory_limit))
        trusted = reference_for(tested, model, settings.reference)
        # The first pool has no backend of its own: each trial names its build.
        pools = workspace.start(None), workspace.start(trusted, limited=False)
        job = JobContext(model, settings, (tested, trusted), pools, workspace)
        check = job.prepare()
        check = replace(check, policy=replace(check.policy, excuses_drift=True))
        if stored:
            check = stored.with_expected(check)
        if not specs:
            show(f"Listing the releases of {wanted.packages[0]}")
            installer = Installer(
                os.fspath(python) if python else None, started + (settings.budget or math.inf)
            )
            environments = stack.enter_context(open_environments(installer, int(cache_limit * 2**30)))
            line = release_line(wanted, installer, environments, _has_types_that_numpy_lacks(check))
        trials = BuildTester(check, forms_of(check.actual.graph.model))
        found = narrow_line(line, trials, stored.require_same_fault if stored else lambda *_: None, show)
    is_found = len(found.candidates) == 1
    notes = list(job.notes)
    if not is_found and found.finished and found.failure.is_silent and not stored:
        notes.append(_ONE_FAULT)
    assert found.failure.kind != "drift"
    result = Bisection(
        verdict="found" if is_found else "undecided",
        model=str(stored.folder) if stored else job.labels[0],
        backend=tested.name if specs else tested.label,
        looked_for="fix" if line.seeks_fix else "fault",
        kind=found.failure.kind,
        message=found.failure.message,
        first=found.candidates[0] if is_found else None,
        before=found.before,
        candidates=found.candidates,
        trials=found.trials,
        finished=found.finished,
        seconds=time.monotonic() - started,
        notes=tuple(notes),
    )
    return _added_to_issue(result, stored) if stored and found.finished else result


def _reproducer(model: ModelSource, settings: Settings) -> StoredReproducer | None:
    if not isinstance(model, str | os.PathLike) or not os.path.isdir(model):
        return None
    stored = open_reproducer(Path(model).absolute())
    if given := [name for name in _MAKE_INPUTS if getattr(settings, name)]:
        raise UsageError(
            f"A reproducer has its own inputs, so it takes no {given[0].replace('_', ' ')}. "
            "To use others, give its model.onnx."
        )
    return stored


def _open_build(spec: str) -> Backend:
    return require_onnx(open_backend(spec), "bisect")


def _bad_end(line: BuildLine) -> Backend:
    """Its traits, such as taking only fixed sizes, stand for those of all the builds."""
    try:
        return next(line.bad.setups())
    except BackendError as error:
        raise UsageError(f"The bad end, {line.bad.name}, cannot be set up: {error}") from None


def _has_types_that_numpy_lacks(check: ModelCheck) -> bool:
    case = check.samples[0].case
    return any(array.dtype.isbuiltin == 2 for array in flatten(case.feeds | case.expected).values())


def _added_to_issue(result: Bisection, stored: StoredReproducer) -> Bisection:
    try:
        return replace(result, issue=stored.add_to_issue(result.looked_for, issue_section(result)))
    except (OSError, UsageError) as error:  # The answer took minutes, and is worth having without that.
        return replace(result, notes=(f"The answer was not added to issue.md: {error}", *result.notes))
