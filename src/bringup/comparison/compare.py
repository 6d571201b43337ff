"""The one comparison. A side is a model on a backend.

`check` compares one model on two backends, `rewrite` two models on one, and `repair` two on two.
All else that differs between them is in the `Policy`.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from bringup.backends.base import Backend
from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.cuts import Cuts
from bringup.comparison.outputs import Noise, differences_in, failure_in, failure_of_run, judge_outputs
from bringup.comparison.recording import Recording, RecordingError, record
from bringup.comparison.runner import PLAIN, BackendRunner, RunOptions
from bringup.comparison.samples import Sample, with_nan
from bringup.errors import UndecidedError
from bringup.results.differences import Difference
from bringup.results.verdicts import NotCompared, SampleResult
from bringup.search.failure import Failure, is_fault
from bringup.text import listing, quote
from bringup.values.arrays import Value, flatten, is_float
from bringup.values.case import Case, named
from bringup.values.compare import Tolerance

RANDOM_REASON = "Random operators are not compared; what follows them is, on their recorded values."
_NAN_REASON = "The reference itself gives NaN, which can hide a fault. Try other inputs."
_BLIND = "Nothing could be compared: the outputs hold only NaN or random values. Give other --inputs."
UNMEASURED = "The reference could not run with noise, so a small difference may be rounding or a fault."


@dataclass(frozen=True)
class Side:
    graph: GraphAnalysis
    runner: BackendRunner
    options: RunOptions = PLAIN

    @property
    def backend(self) -> Backend:
        return self.options.variant or self.runner.backend


@dataclass(frozen=True)
class Policy:
    tolerance: Tolerance = field(default_factory=Tolerance)
    # Whether a difference passes if rounding-sized noise in the expected side explains it.
    excuses_drift: bool = False
    rounding: float = 0.0  # The size of that noise, for a backend that is less exact than float32.
    # What is done for outputs that are random. `recorded`: the actual side's model is run again, with the
    # values that its random nodes gave on the reference in their place. `seeded`: both sides draw the same
    # numbers, so the outputs are compared like any others. `skipped`: only their types and ranks are.
    random: Literal["recorded", "seeded", "skipped"] = "recorded"
    stops_at_error: bool = False  # Otherwise every sample is tried, though each may cost a hang.


@dataclass(frozen=True)
class Outcome:
    """How one sample went."""

    sample: Sample
    case: Case  # The sample's own; or, if `is_part`, the part of a random model that could be compared.
    failure: Failure | None
    actual: dict[str, Value] = field(default_factory=dict)  # Empty if the backend gave no outputs.
    differences: tuple[Difference, ...] = ()
    is_part: bool = False
    recording: Recording | None = None  # What a failing part was cut from. A new one would hold other draws.

    @property
    def result(self) -> SampleResult:
        failure, label, shapes = self.failure, self.sample.label, dict(self.sample.shapes)
        if failure is None or failure.kind == "drift":
            return SampleResult(label, None, "", self.differences, shapes)
        return SampleResult(label, failure.kind, failure.message, self.differences, shapes)

    @property
    def is_blind(self) -> bool:
        """Whether no wrong number could have shown: all outputs are random or NaN, which agrees with NaN."""
        arrays = flatten(self.case.checked).values()
        is_nan = [bool(is_float(array.dtype) and array.size and np.isnan(array).all()) for array in arrays]
        return all(is_nan) if is_nan else not self.case.checked


@dataclass(frozen=True)
class Comparison:
    outcomes: tuple[Outcome, ...]
    compile_seconds: float | None = None
    run_seconds: float | None = None  # Of the last sample.
    unseen: tuple[NotCompared, ...] = ()  # What the caller knows that the outcomes do not cover.

    @property
    def failing(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if is_fault(outcome.failure)]

    @property
    def doubt(self) -> str:
        """Why, though nothing failed, the two cannot be said to agree; or nothing."""
        if self.failing:
            return ""
        if all(outcome.is_blind for outcome in self.outcomes):
            return _BLIND
        return UNMEASURED if any(o.failure and not o.failure.is_measured for o in self.outcomes) else ""

    @property
    def verdict(self) -> Literal["pass", "fail", "undecided"]:
        return "fail" if self.failing else "undecided" if self.doubt else "pass"

    @property
    def not_compared(self) -> tuple[NotCompared, ...]:
        found = list(self.unseen)
        for outcome in self.outcomes:
            case = outcome.sample.case
            found += [NotCompared(name, RANDOM_REASON) for name in case.expected if name in case.unchecked]
            found += [NotCompared(name, _NAN_REASON) for name in with_nan(case.checked)]
        return tuple(dict.fromkeys(found))

    @property
    def results(self) -> tuple[SampleResult, ...]:
        return tuple(outcome.result for outcome in self.outcomes)

    @property
    def max_error(self) -> float:
        return max((entry.max_error for one in self.outcomes for entry in one.differences), default=0.0)


def compare(expected: Side, actual: Side, samples: Sequence[Sample], policy: Policy) -> Comparison:
    """Run the actual side on samples that the expected side has answered, and judge each."""
    model, outcomes = actual.graph.model, list[Outcome]()
    compile_seconds = run_seconds = None
    batch = len(samples)
    while pending := samples[len(outcomes) :][:batch]:
        reply = actual.runner.run(model, [sample.case.feeds for sample in pending], actual.options)
        compile_seconds = compile_seconds or reply.compile_seconds
        run_seconds = reply.run_seconds or run_seconds
        for sample, outputs in zip(pending, reply.results, strict=False):
            outcome = compare_outputs(expected, sample, named(model, outputs), policy)
            if not is_fault(outcome.failure) and outcome.case.unchecked and policy.random == "recorded":
                outcome = _past_random(expected, actual, outcome, policy)
            outcomes.append(outcome)
        if reply.failure is None:
            continue
        is_lost = reply.failure.kind in ("crash", "hang") and reply.compile_seconds is None
        if is_lost and len(pending) > 1:  # The process is gone, and with it which sample did that.
            batch = 1
            continue
        # A model that does not compile fails on every sample.
        left = samples[len(outcomes) :]
        failed = left if reply.compile_seconds is None and not is_lost else left[:1]
        failure = failure_of_run(reply.failure, actual.graph.words)
        outcomes += [Outcome(sample, sample.case, failure) for sample in failed]
        if policy.stops_at_error:
            break
    return Comparison(tuple(outcomes), compile_seconds, run_seconds)


def compare_outputs(
    expected: Side | None, sample: Sample, actual: dict[str, Value], policy: Policy
) -> Outcome:
    """Judge outputs that are at hand. The expected side is needed only to excuse drift."""
    if policy.random == "seeded":
        sample = replace(sample, case=replace(sample.case, unchecked=frozenset()))
    return _judged(expected, Outcome(sample, sample.case, None, actual), policy)


def with_drift_excused(expected: Side, outcome: Outcome, policy: Policy) -> Outcome:
    """Return the outcome with drift for its failure, if rounding-sized noise explains that."""
    if outcome.failure is None or not outcome.actual:
        return outcome
    case = outcome.case
    if not outcome.is_part:
        with suppress(RecordingError):  # The noise then goes by the types that the model states.
            case = replace(case, facts=record(expected.runner, expected.graph, case.feeds).facts)
    noise = Noise(expected.runner, expected.graph.dialect, policy.rounding)
    return replace(outcome, failure=judge_outputs(case, outcome.actual, policy.tolerance, noise))


def _judged(expected: Side | None, outcome: Outcome, policy: Policy) -> Outcome:
    found = differences_in(outcome.case, outcome.actual, policy.tolerance)
    differences = tuple(entry for entries in found.values() for entry in entries)
    outcome = replace(outcome, failure=failure_in(found), differences=differences)
    return with_drift_excused(expected, outcome, policy) if expected and policy.excuses_drift else outcome


def _past_random(expected: Side, actual: Side, whole: Outcome, policy: Policy) -> Outcome:
    if not actual.backend.takes_parts:
        raise UndecidedError(
            "The model has random operators, so it must be compared in parts, and an artifact runs only "
            "whole. Check the model with -b, or compare the outputs of `bringup run`."
        )
    recording = record(expected.runner, actual.graph, whole.case.feeds)
    if (part := Cuts(recording, dynamic=False).past_random()) is None:
        return whole
    reply = actual.runner.run(part.model, [part.feeds], actual.options)
    outcome = Outcome(whole.sample, part, None, is_part=True)
    if reply.failure:
        outcome = replace(outcome, failure=failure_of_run(reply.failure, actual.graph.words))
    else:
        outcome = _judged(expected, replace(outcome, actual=named(part.model, reply.results[0])), policy)
    return replace(outcome, recording=recording) if outcome.failure else outcome


def notes_on(not_compared: Sequence[NotCompared]) -> list[str]:
    by_reason = defaultdict(list)
    for entry in not_compared:
        by_reason[entry.reason].append(quote(entry.output))
    return [f"{reason} ({listing(names, 3)})" for reason, names in by_reason.items()]
