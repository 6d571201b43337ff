"""`bisect`: which release of a backend brought a fault, or its fix?"""

from __future__ import annotations

import os
from collections.abc import Sequence

from bringup.bisecting.result import Bisection
from bringup.formats.sources import ModelSource
from bringup.frame import parsing
from bringup.frame.declaration import Command, job
from bringup.frame.frame import Frame
from bringup.frame.option import NOT_NEGATIVE, argument, listed, option
from bringup.frame.options import INPUTS, TOLERANCE, WORKER_LIMITS, backend_option
from bringup.output import expanded


@job(
    (*INPUTS, "samples", "special_values", "reference", *TOLERANCE, *WORKER_LIMITS, "budget", "on_progress"),
    Command(
        "Loading",
        "bisecting.report:print_bisection",
        ["bisect model.onnx -b ort --good 1.16.0 --bad 1.24.1", "bisect out/fault-1-Relu nightly/*"],
    ),
)
def bisect(
    frame: Frame,
    model: ModelSource = argument("MODEL|REPRODUCER"),
    backend: str | None = backend_option(help="A built-in ONNX backend. Default: ort, or the reproducer's."),
    *,
    good: str | None = option("--good", "VERSION", "A release, or a BUILD, without the fault."),
    bad: str | None = option("--bad", "VERSION", "One with the fault."),
    builds: Sequence[str | os.PathLike[str]] = argument("[BUILD]...", (), gather=tuple),
    python: str | os.PathLike[str] | None = option(
        "--python", "PYTHON", "Install releases for this Python. Default: this one."
    ),
    package: str | None = option("--package", "NAME", "The backend's package, if it is not the usual one."),
    requirements: Sequence[str] = option(
        "--with", "REQUIREMENT", "Install this beside each release.", (), gather=tuple
    ),
    cache_limit: float = option(
        "--cache-limit", "GIB", "Size of kept environments.", 4, parse=parsing.gibibytes, within=NOT_NEGATIVE
    ),
) -> Bisection:
    """Find the release that brought a fault, or its fix.

    If the good release is the newer one, this finds the fix. Each BUILD is an environment or a backend such
    as 'cmd:...', the oldest first. If there are any, they are searched in place of releases. A reproducer's
    issue.md gets the answer.
    """
    from bringup.bisecting.run import Releases, bisect_line

    specs = [os.fspath(build) for build in listed(builds)]
    if specs:
        frame.refuse(["python", "package", "requirements", "cache_limit"], "is for releases, and not builds")
    releases = Releases(
        os.fspath(python) if python else None, package, listed(requirements), int(cache_limit * 2**30)
    )
    return bisect_line(frame, expanded(model), backend, (good, bad), specs, releases)
