"""Comparing two sides over the steps of a model that carries state. Each keeps its own."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from bringup.comparison.compare import Policy, Side, compare, compare_outputs
from bringup.comparison.outcomes import Comparison, Outcome
from bringup.comparison.samples import Sample, SampleSource
from bringup.errors import InputError
from bringup.search.failure import Failure, is_fault
from bringup.search.minimise import shortest_prefix
from bringup.text import shorten
from bringup.values.arrays import Feeds, flatten, largest_finite
from bringup.values.carry import Carry
from bringup.values.case import Case
from bringup.values.fit import InputSet
from bringup.workers import calls
from bringup.workers.steps import StepPlan, StepsRun

_BATCH = 4  # Steps that are tried alone at a time.


@dataclass(frozen=True)
class Steps:
    carry: Carry
    count: int
    source: SampleSource

    def compare(
        self, expected: Side, actual: Side, first: Sample, policy: Policy, *, stops: bool = True
    ) -> Comparison:
        """Compare the steps after `first`, which is step 0, or step 1 where the prompt is left out.

        The one outcome is that of the first bad step, if there is one. The other steps are summaries:
        if it `stops`, only those before that one.
        """
        start = first.step or 0
        count = self.count - start
        truth = self._run(expected, first, StepPlan(self.carry, count))
        if truth.error:
            raise InputError(
                f"The reference stops at step {start + len(truth.outputs)} from {first.label}: "
                f"{shorten(truth.error, 400)} Check --feed, or give fewer --steps."
            )
        run = self._run(actual, first, StepPlan(self.carry, count, truth.tokens))
        judged = [self._judged(actual, first, truth, run, step, policy) for step in range(len(run.outputs))]
        bad = next((step for step, outcome in enumerate(judged) if is_fault(outcome.failure)), len(judged))
        summaries = [
            replace(one.summary, result=replace(one.summary.result, shapes=shapes))
            for one, shapes in zip(judged, truth.shapes, strict=False)
        ]

        def with_outcome(outcome: Outcome, at: int) -> Comparison:
            others = summaries[1:at] if stops else [*summaries[1:at], *summaries[at + 1 :]]
            return Comparison((outcome,), metric=policy.metric, later=tuple(others), asked=count - 1)

        if bad == count:
            return Comparison((), metric=policy.metric, later=tuple(summaries[1:]), asked=count - 1)
        if alone := self._first_wrong_alone(expected, actual, first, bad and start + bad, policy):
            return with_outcome(alone, (alone.sample.step or 0) - start)
        if 0 < bad < len(judged) and len(run.outputs[bad]) > len(run.outputs[bad - 1]):
            bad = self._first_with_bad_state(expected, actual, first, judged, policy)
        if bad < len(judged):
            outcome = judged[bad]
            errors = (*[0.0] * start, *map(_relative_error, judged))
            assert outcome.failure is not None
            said = f"The error passes the tolerance at step {start + bad}, though each step is right alone."
            failure = replace(outcome.failure, message=f"{said} {outcome.failure.message}")
            outcome = replace(outcome, failure=failure, built_up=errors)
        else:
            sample = replace(first, label=_label(first, start + bad), step=start + bad)
            outcome = Outcome(sample, sample.case, Failure("runtime-error", f"On its own state: {run.error}"))
        return with_outcome(outcome, bad)

    def samples(self, first: Sample) -> Iterator[Sample]:
        """Yield each step after the first as a sample of its own, on the reference's state."""
        sample = first
        with self.source.reference.keeping(self.source.graph.model):
            for step in range((first.step or 0) + 1, self.count):
                feeds = sample.case.feeds
                outputs = sample.case.expected
                following = self.carry.advance(feeds, outputs, self.carry.choose(outputs))
                (sample,) = self.source.given([InputSet(_label(first, step), following)])
                yield replace(sample, step=step)

    def batches(self, first: Sample) -> Iterator[list[Sample]]:
        pending = self.samples(first)
        while batch := list(itertools.islice(pending, _BATCH)):
            yield batch

    def _run(self, side: Side, first: Sample, plan: StepPlan) -> StepsRun:
        feeds = first.case.feeds
        reply = side.runner.ask(
            calls.run_steps, side.graph.model, feeds, plan, options=side.options, feeds=[feeds] * plan.steps
        )
        return StepsRun(error=reply.failure.message) if reply.failure else reply.results[0]

    def _judged(
        self, actual: Side, first: Sample, truth: StepsRun, run: StepsRun, step: int, policy: Policy
    ) -> Outcome:
        """Only the first step's inputs are at hand, which is enough to judge outputs without noise."""
        shared = [name for name in truth.outputs[step] if name in run.outputs[step]]
        wanted: Feeds = {name: truth.outputs[step][name] for name in shared}
        case = Case(
            actual.graph.model, first.case.feeds, dict(wanted), first.case.unchecked.intersection(shared)
        )
        number = (first.step or 0) + step
        sample = Sample(_label(first, number), case, first.source, step=number)
        return compare_outputs(None, sample, {name: run.outputs[step][name] for name in shared}, policy)

    def _first_with_bad_state(
        self, expected: Side, actual: Side, first: Sample, judged: list[Outcome], policy: Policy
    ) -> int:
        """A large state comes back only from a run's last step, so shorter runs are made to see it earlier.

        Their last steps replace those in `judged`.
        """

        def ends_badly(length: int) -> bool:
            truth = self._run(expected, first, StepPlan(self.carry, length))
            run = self._run(actual, first, StepPlan(self.carry, length, truth.tokens))
            if len(run.outputs) == len(truth.outputs) == length:
                judged[length - 1] = self._judged(actual, first, truth, run, length - 1, policy)
            return is_fault(judged[length - 1].failure)

        return shortest_prefix(len(judged), ends_badly) - 1

    def _first_wrong_alone(
        self, expected: Side, actual: Side, first: Sample, last: int, policy: Policy
    ) -> Outcome | None:
        """An error may enter the state some steps before it shows, so every step up to `last` is tried.

        After a crash nobody knows the step, and `last` is 0.
        """
        with actual.runner.keeping(actual.graph.model, actual.options):
            for batch in self.batches(first):
                outcomes = compare(expected, actual, batch, replace(policy, stops_at_error=True)).outcomes
                if failing := next((one for one in outcomes if is_fault(one.failure)), None):
                    return failing
                if last and (batch[-1].step or 0) >= last:
                    break
        return None


def _label(first: Sample, step: int) -> str:
    return f"step {step} from {first.label}"


def _relative_error(outcome: Outcome) -> float:
    sizes = {name: largest_finite(array) for name, array in flatten(outcome.case.expected).items()}
    return max((one.max_error / (sizes.get(one.output) or 1) for one in outcome.differences), default=0.0)
