"""Measuring what changes do to a model's outputs, on a model that has a switch for each."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from bringup.comparison.runner import PLAIN, BackendRunner, RunOptions
from bringup.comparison.samples import Sample
from bringup.errors import UndecidedError
from bringup.graph.save import weight_bytes
from bringup.graph.switches import switched_on
from bringup.search.ranking import harm_of, measure_effects
from bringup.text import shorten
from bringup.values.arrays import Feeds
from bringup.values.case import named
from bringup.values.metrics import Metric, Reading, mean, pooled
from bringup.values.padding import without_padding
from bringup.values.powers import relative_error
from bringup.workers.threads import in_parallel

_PARALLEL_BYTES = 1 << 28  # Of weights. Past this, memory may not hold the model twice.
_MOST_MULTIPLY_ADDS = 1.5e12  # For all the runs of one ranking: about a minute on one core.
_LEAST_RUNS, _MOST_RUNS = 64, 2000


@dataclass(frozen=True)
class Effect:
    error: float  # The norm of the outputs' error, over that of the outputs, without their padding.
    score: float | None  # By the metric, if there is one.


Measure: TypeAlias = Callable[[Sequence[Iterable[int]]], list[Effect]]  # Takes sets of switches to turn on.


@dataclass(frozen=True)
class EffectMeter:
    reference: BackendRunner
    samples: Sequence[Sample]
    metric: Metric | None = None
    judged: frozenset[str] = frozenset()
    on_run: Callable[[], None] = lambda: None

    @contextmanager
    def of(self, model: ir.Model, switches: int) -> Iterator[Measure]:
        backend = self.reference.backend
        jobs = 1
        options = PLAIN
        # Runs side by side on a thread each take half the CPU time of runs in turn on several.
        if "threads" in backend.known_options and weight_bytes(model) < _PARALLEL_BYTES:
            jobs = self.reference.jobs
            options = RunOptions(backend.with_options({"threads": "1"}))

        def one(numbers: Iterable[int]) -> Effect:
            return self.measure(model, switched_on(numbers, switches), options)

        with self.reference.keeping(model, options):
            yield lambda sets: in_parallel(one, sets, jobs)

    def measure(self, model: ir.Model, more: Feeds, options: RunOptions = PLAIN) -> Effect:
        self.on_run()
        reply = self.reference.run(model, [{**sample.case.feeds, **more} for sample in self.samples], options)
        if reply.failure and reply.compile_seconds is None:
            raise UndecidedError(
                f"The reference cannot run a mix of the two models: {shorten(reply.failure.message, 300)}"
            )
        if reply.failure:  # A wrong number can be an index, or decide a shape.
            return Effect(math.inf, math.nan if self.metric else None)
        errors = []
        readings = []
        for sample, outputs in zip(self.samples, reply.results, strict=True):
            feeds = sample.case.feeds
            expected = {k: v for k, v in sample.case.checked.items() if not self.judged or k in self.judged}
            actual = {name: value for name, value in named(model, outputs).items() if name in expected}
            errors.append(
                relative_error(without_padding(expected, feeds), without_padding(actual, feeds)) ** 2
            )
            if self.metric:
                is_sound = self.metric.is_built_in or errors[-1] < math.inf
                readings.append(
                    self.metric.read(expected, actual, feeds) if is_sound else Reading(self.metric, math.nan)
                )
        return Effect(math.sqrt(mean(errors)), pooled(readings) if readings else None)


def effects_of(
    items: Sequence[Sequence[int]], measure: Measure, multiply_adds: int, deadline: float = math.inf
) -> dict[range, Effect]:
    """Measure items, each a set of switches, by groups of their places.

    `multiply_adds` are those of one run.
    """
    if not items:
        return {}
    most = min(max(_LEAST_RUNS, _MOST_MULTIPLY_ADDS / max(1, multiply_adds)), _MOST_RUNS)
    if deadline < math.inf:
        measure([(), ()])  # The first runs compile.
        started = time.monotonic()
        measure([items[0], items[-1]])
        most = min(most, max(2, 1.5 * (deadline - started) / (time.monotonic() - started)))

    def together(groups: Sequence[range]) -> list[Effect]:
        return measure([[number for place in group for number in items[place]] for group in groups])

    results: dict[range, Effect] = {}
    for step in measure_effects(len(items), together, lambda effect: harm_of(effect.error), int(most)):
        results = step
        if time.monotonic() > deadline:
            break
    return results
