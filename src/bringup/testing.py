"""One line for a test suite: `assert_agrees(model, backend, inputs)`."""

import os
import shutil
import tempfile
from typing import Any

from bringup.backends.registry import BackendSpec
from bringup.diagnosis.job import diagnose
from bringup.diagnosis.result import Diagnosis
from bringup.formats.sources import format_of
from bringup.text import listing, printable

__all__ = ["assert_agrees"]


def assert_agrees(
    model: object,
    backend: BackendSpec = "ort",
    inputs: object = None,
    *,
    output: str | os.PathLike[str] | None = None,
    allow_drift: bool = False,
    **options: Any,
) -> None:
    """Raise AssertionError, naming the faulty nodes and their reproducers, unless the backend agrees.

    For a PyTorch module or function, `inputs` are its example inputs. Reproducers go to `output`, or to a
    temporary folder that is kept only on failure. Other options are those of `diagnose`.
    """
    __tracebackhide__ = True
    if (
        inputs is not None
        and format_of(model) == "pytorch"
        and not isinstance(model, str | os.PathLike | tuple)
    ):
        model = model, inputs
    elif inputs is not None:
        options["inputs"] = inputs
    folder = output or tempfile.mkdtemp(prefix="bringup-failure-")
    failed = False
    try:
        result = diagnose(model, backend, folder, **options)
        is_excused = allow_drift and result.verdict == "drift" and not result.beyond_rounding
        failed = not (result or is_excused)
    finally:
        if output is None and not failed:
            shutil.rmtree(folder, ignore_errors=True)
    if failed:
        lines = [*_explain(result), f"Report: {os.path.join(folder, 'report.html')}"]
        raise AssertionError("\n".join(map(printable, lines)))


def _explain(result: Diagnosis) -> list[str]:
    lines = [f"{result.backend} does not agree with {result.reference}: {result.verdict}"]
    for fault in result.faults:
        lines += [f"  {fault.kind} at {listing(fault.nodes, 32)} ({listing(fault.ops)}): {fault.message}"]
        if fault.disputed:
            lines.append(f"    {fault.who_says_what}")
        if fault.source:
            lines.append(f"    Source: {fault.source}")
        lines.append(f"    Reproducer: {fault.reproducer}")
    if result.drift:
        lines += [f"  Rounding grows from {result.drift.start}: {result.drift.message}"]
    if result.drift and result.beyond_rounding:
        lines.append(f"  allow_drift does not cover this: {', '.join(result.beyond_rounding)}")
    if result.overflow:
        lines.append(f"  {result.overflow}")
    return [*lines, *(f"  {doubt}" for doubt in result.doubts)]
