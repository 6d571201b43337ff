"""`checked`: a `torch.compile` backend that checks another, graph by graph."""

import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bringup.backends.pytorch import Fx, require_dynamo
from bringup.diagnosis.job import TEMPLATE, diagnose
from bringup.diagnosis.result import Diagnosis
from bringup.errors import BringupError
from bringup.output_folder import OutputFolder
from bringup.report.json import write_report
from bringup.text import listing, printable
from bringup.values.compare import Tolerance


class DisagreementWarning(UserWarning):
    """A compiled graph failed, or disagreed with eager PyTorch."""


class Checked:
    """What `checked` returns. `diagnoses` has a result for each graph that did not agree."""

    def __init__(self, backend: str | Callable[..., Any], output: Path, tolerance: Tolerance) -> None:
        self.diagnoses: list[Diagnosis] = []
        self._backend = backend.removeprefix("fx:") if isinstance(backend, str) else backend
        self._output = output
        self._tolerance = tolerance

    def __call__(self, module: Any, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        import copy

        import torch

        from bringup.comparison.compare import Policy, compare_outputs
        from bringup.comparison.samples import Sample
        from bringup.formats.pytorch.live import copies, eager_case, results_of

        compiler = self._backend if callable(self._backend) else Fx(self._backend).function()
        # A compiler may edit the graph that it is given.
        original = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        try:
            compiled = compiler(module, example_inputs)
        except Exception as error:
            self._diagnose(
                original, [int(v) if isinstance(v, torch.SymInt) else v for v in example_inputs], repr(error)
            )
            raise
        unchecked = True

        def run(*inputs: Any) -> Any:
            nonlocal unchecked
            if not unchecked:
                return compiled(*inputs)
            unchecked = False
            before = copies(inputs)
            try:
                outputs = compiled(*inputs)
            except Exception as error:
                self._diagnose(original, before, repr(error))
                raise
            sample = Sample("the first inputs", eager_case(original, before))
            outcome = compare_outputs(None, sample, results_of(outputs, inputs), Policy(self._tolerance))
            if outcome.failure or sample.case.unchecked:  # A diagnosis can compare what follows random calls.
                self._diagnose(original, before, outcome.failure.message if outcome.failure else "")
            return outputs

        return run

    def _diagnose(self, module: Any, inputs: Sequence[Any], seen: str) -> None:
        """`seen` is what went wrong in this process, if anything did."""
        folder = next(path for n in itertools.count(1) if not (path := self._output / f"graph-{n}").exists())
        backend = "inductor" if self._backend == "inductor" else Fx(self._backend)
        bounds = self._tolerance
        try:
            result = diagnose((module, tuple(inputs)), backend, folder, rtol=bounds.rtol, atol=bounds.atol)
        except BringupError as error:
            what = "disagrees, and cannot be diagnosed" if seen else "has random calls, and cannot be checked"
            warnings.warn(f"A compiled graph {what}: {error}", DisagreementWarning, 2)
            return
        if not seen and result.verdict not in ("fault", "drift"):
            return
        if result.verdict == "pass":
            doubt = f"It disagreed inside torch.compile, and agrees in a fresh process. ({seen})"
            result = replace(result, verdict="undecided", doubts=(doubt,))
            write_report(OutputFolder(folder), result, TEMPLATE)
        self.diagnoses.append(result)
        found = [f"{listing(fault.ops)} at {fault.source or listing(fault.nodes)}" for fault in result.faults]
        what = listing(found) or next(iter(result.doubts), result.verdict)
        warnings.warn(printable(f"A compiled graph disagrees: {what}. See {folder}"), DisagreementWarning, 2)


def checked(
    backend: str | Callable[..., Any] = "inductor",
    output: str | os.PathLike[str] = "bringup-out",
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Checked:
    """Wrap a `torch.compile` backend so that each graph is checked on its first real inputs.

    Where one disagrees with eager PyTorch, a diagnosis goes to `output/graph-N`, with a warning.
    """
    require_dynamo()
    return Checked(backend, Path(output).absolute(), Tolerance(rtol, atol))
