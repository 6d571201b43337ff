"""Trying one build: it is good, it has the known fault, or it says nothing of that fault."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from bringup.backends.base import Backend
from bringup.bisecting.line import NamedBuild
from bringup.bisecting.models import PLAIN_HEADER, header_of, trivial_case
from bringup.bisecting.result import BuildTrial
from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.delegation import with_host_noted
from bringup.comparison.first_check import ModelCheck
from bringup.comparison.low_precision import rounding_allowance
from bringup.comparison.outcomes import Outcome
from bringup.comparison.outputs import differences_in, failure_in
from bringup.comparison.runner import RunOptions
from bringup.errors import BackendError, DeviceError
from bringup.search.failure import Failure
from bringup.search.sameness import across_releases
from bringup.text import without_paths
from bringup.values.case import named
from bringup.values.compare import Tolerance, agree

RUNS = 3  # Each in a new process. One wrong answer would send the search into the wrong half for good.
_SAME_VALUES = 1e-3  # Two releases with one fault still round in their own ways.


class UnusableError(Exception):
    """A build cannot say whether it has the fault. The message is the reason."""


@dataclass(frozen=True)
class KnownFault:
    outcome: Outcome
    failure: Failure
    tolerance: Tolerance
    has_steady_values: bool = True  # Those from uninitialised memory change, and are the same fault still.

    def is_shown_by(self, outcome: Outcome) -> bool:
        if outcome.failure is None or not across_releases(self.failure, outcome.failure):
            return False
        if self.failure.kind != "wrong-value" or not self.has_steady_values:
            return True
        near = replace(self.tolerance, min_rtol=max(self.tolerance.min_rtol or 0, _SAME_VALUES))
        return all(
            name in outcome.actual and agree(outcome.actual[name], value, near)
            for name, value in self.outcome.actual.items()
            if name not in self.outcome.case.unchecked
        )


@dataclass(frozen=True)
class BuildTester:
    check: ModelCheck  # Its expected side is the reference of this environment, and never a build.
    forms: Sequence[ir.Model]  # Of the model, the truest first. A build gets the first that it can load.

    def of_sample(self, outcome: Outcome) -> BuildTester:
        return replace(self, check=replace(self.check, samples=[outcome.sample], later=None))

    def judge(self, build: NamedBuild, known: KnownFault) -> BuildTrial:
        trial = BuildTrial(build.name, "skipped")
        try:
            backend, form = self.set_up(build)
            trial = self.described(build, backend, form)
            outcomes = self.repeated(backend, form, self.failing(backend, form))
        except UnusableError as error:
            return replace(trial, message=str(error))
        failures = [outcome.failure for outcome in outcomes if outcome and outcome.failure]
        if not failures:
            return replace(trial, status="good")
        shown = [outcome is not None and known.is_shown_by(outcome) for outcome in outcomes]
        if all(shown):
            return replace(trial, status="bad", message=failures[0].message)
        why = "has the fault in only some runs" if any(shown) else "fails in another way"
        return replace(trial, message=f"{why}: {without_paths(failures[0].message)}")

    def described(self, build: NamedBuild, backend: Backend, form: ir.Model) -> BuildTrial:
        """Return a trial that has no result yet."""
        # The names say which environment has each package, and so does the build's own.
        versions = {re.sub(r" \(in .*", "", name): text for name, text in backend.versions().items() if text}
        ran_as = "" if form is self.check.actual.graph.model else _words(header_of(form))
        return BuildTrial(build.name, "skipped", versions=versions, ran_as=ran_as)

    def set_up(self, build: NamedBuild) -> tuple[Backend, ir.Model]:
        """Return a build, and a form of the model under whose header it is right on a trivial one.

        So a crash on import, or an opset that is too new, is told from the fault whatever its words are.
        """
        problem = ""
        try:
            for backend in build.setups():
                for form in self.forms:
                    if not (problem := self._trivial_problem(backend, header := header_of(form))):
                        return backend, form
                if header != PLAIN_HEADER and not self._trivial_problem(backend, PLAIN_HEADER):
                    raise UnusableError(f"cannot load {_words(header)}: {problem}")
        except BackendError as error:
            if not problem:  # If there is one, it says more than that its remedy cannot be installed.
                raise UnusableError(f"cannot be set up: {error}") from None
        raise UnusableError(f"cannot run a trivial model: {problem}")

    def failing(self, backend: Backend, form: ir.Model) -> Outcome | None:
        """Return the first sample that fails by more than rounding explains, or None if all agree."""
        policy = replace(self.check.policy, rounding=backend.rounding, stops_at_error=True)
        graph = GraphAnalysis(form, self.check.actual.graph.dialect)
        actual = replace(self.check.actual, graph=graph, options=RunOptions(backend, fresh=True))
        check = replace(self.check, actual=actual, policy=policy)
        try:
            comparison = with_host_noted(check.of_graph(), actual, check.samples[0].case.feeds)
            later = itertools.chain.from_iterable(check.later_failing(comparison))
            outcome = next(itertools.chain(comparison.failing, later), None)
        except BackendError as error:
            raise UnusableError(f"cannot run the model: {error}") from None
        if outcome is None and comparison.verdict != "pass":
            raise UnusableError(f"cannot be judged: {comparison.doubt or 'its results vary.'}")
        return outcome

    def repeated(self, backend: Backend, form: ir.Model, first: Outcome | None) -> list[Outcome | None]:
        if first and first.failure and first.failure.kind == "hang":  # Each would cost a whole time limit.
            return [first]
        return [first, *(self.failing(backend, form) for _ in range(RUNS - 1))]

    def _trivial_problem(self, backend: Backend, header: tuple[int, int]) -> str:
        case = trivial_case(*header)
        try:
            reply = self.check.actual.runner.run(case.model, [case.feeds], RunOptions(backend, fresh=True))
        except DeviceError:
            raise
        except BackendError as error:
            return str(error)
        failure = reply.failure or failure_in(
            differences_in(
                case,
                named(case.model, reply.results[0]),
                Tolerance(min_rtol=rounding_allowance(backend.rounding, 1)),
            )
        )
        return without_paths(failure.message or failure.kind) if failure else ""


def _words(header: tuple[int, int]) -> str:
    return f"IR version {header[0]} with opset {header[1]}"
