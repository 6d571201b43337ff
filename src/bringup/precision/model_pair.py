"""An original and a changed model, with the samples and the criterion that they are compared by."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.compare import Policy, Side, compare_all, compare_outputs
from bringup.comparison.delegation import with_host_noted
from bringup.comparison.first_check import ModelCheck
from bringup.comparison.low_precision import default_tolerance
from bringup.comparison.outcomes import Comparison
from bringup.comparison.runner import BackendRunner
from bringup.comparison.samples import Sample, SampleSource
from bringup.errors import ModelError
from bringup.graph.walk import nested_nodes
from bringup.precision.effects import EffectMeter
from bringup.precision.interface import with_interface_of
from bringup.precision.result import BackendShare
from bringup.precision.samples import for_ranking
from bringup.results.samples import Progress
from bringup.search.failure import is_fault
from bringup.text import shorten
from bringup.values.arrays import Feeds
from bringup.values.metrics import BUILT_IN, Metric, mean, sqnr
from bringup.values.powers import relative_error

# For a quantised model, where no tolerance for single elements makes sense. It is a cosine of about 0.98,
# and unlike a cosine it sees a wrong scale.
_QUANTISED = Metric("sqnr", sqnr, 14.0, looks_for_ruin=True)
_QUANTISERS = re.compile(r"uantize|QLinear|QGemm|QAttention|Integer|NBits|Bnb4")


@dataclass(frozen=True)
class ModelPair:
    check: ModelCheck  # Of the original: its expected side and its samples serve.
    source: SampleSource
    changed: GraphAnalysis  # With the original's inputs and outputs.
    backend: BackendRunner | None
    policy: Policy

    @classmethod
    def of(
        cls, check: ModelCheck, source: SampleSource, changed: ir.Model, *, has_backend: bool
    ) -> ModelPair:
        check = check.with_steps_as_samples()
        graph = GraphAnalysis(with_interface_of(changed, source.graph.model))
        policy = check.policy
        tolerance = default_tolerance(policy.tolerance, graph, 0.0)
        metric = policy.metric
        has_bounds = tolerance.rtol is not None or tolerance.atol is not None
        others = [Metric(name, function) for name, function in BUILT_IN.items()]
        is_quantised = _quantisers(graph.model) > _quantisers(source.graph.model)
        if is_quantised and not has_bounds and (metric is None or metric.at_least is None):
            metric, others = _QUANTISED, [*others, *filter(None, [metric])]
        policy = replace(
            policy, tolerance=tolerance, metric=metric, other_metrics=tuple(others), random="skipped"
        )
        return cls(check, source, graph, check.actual.runner if has_backend else None, policy)

    @property
    def criterion(self) -> str:
        if (metric := self.policy.metric) and metric.at_least is not None:
            return f"{metric.name} at least {metric.at_least:g}"
        return "each element within the tolerance"

    @property
    def reference(self) -> BackendRunner:
        return self.check.expected.runner

    def meter(self, samples: Sequence[Sample], on_progress: Callable[[Progress], None] | None) -> EffectMeter:
        def on_run() -> None:
            if on_progress:
                on_progress(Progress("Measuring layers", 0, self.reference.probes, 0))

        return EffectMeter(
            self.reference,
            for_ranking(self.source, samples),
            self.check.policy.metric,
            self.policy.judged,
            on_run,
        )

    def compare_all(self) -> tuple[Comparison, BackendShare | None]:
        """Compare on every sample: on the backend if there is one, with how much of the loss is that's."""
        check = self.check
        plain = compare_all(
            check.expected, Side(self.changed, self.reference), check.samples, check.later, self.policy
        )
        require_outputs(plain, "The reference cannot run the changed model")
        if self.backend is None:
            return plain, None
        actual = Side(self.changed, self.backend)
        whole = compare_all(check.expected, actual, check.samples, check.later, self.policy)
        whole = with_host_noted(whole, actual, check.samples[0].case.feeds)
        return whole, None if whole.has_errors else self._share(plain, whole)

    def _share(self, plain: Comparison, whole: Comparison) -> BackendShare:
        assert self.backend is not None
        own = Side(self.changed, self.reference)
        pairs = list(zip(plain.outcomes, whole.outcomes, strict=True))
        policy = Policy(
            excuses_drift=True,
            rounding=self.backend.backend.rounding,
            random="skipped",
            judged=self.policy.judged,
        )
        # Noisy runs are costly, so only the sample that the backend is furthest off on is tried.
        first, second = max(pairs, key=lambda pair: self._error(pair[0].actual, pair[1].actual))
        sample = replace(
            first.sample, case=replace(first.case, model=self.changed.model, expected=first.actual)
        )
        return BackendShare(
            self.backend.backend.label,
            mean([self._error(a.case.checked, a.actual) for a, _ in pairs]),
            mean([self._error(b.case.checked, b.actual) for _, b in pairs]),
            mean([self._error(a.actual, b.actual) for a, b in pairs]),
            not is_fault(compare_outputs(own, sample, second.actual, policy).failure),
            plain.metrics,
        )

    def _error(self, expected: Feeds, actual: Feeds) -> float:
        judged = self.policy.judged
        return relative_error(
            {name: value for name, value in expected.items() if not judged or name in judged}, actual
        )


def require_outputs(comparison: Comparison, complaint: str) -> None:
    if comparison.has_errors:
        message = next(result.message for result in comparison.results if result.kind and not result.outputs)
        raise ModelError(f"{complaint}: {shorten(message, 400)} Check that it suits these inputs.")


def _quantisers(model: ir.Model) -> int:
    nodes = [*model.graph, *(node for function in model.functions.values() for node in function)]
    return sum(bool(_QUANTISERS.search(node.op_type)) for node in nested_nodes(nodes))
