"""What 16-bit arithmetic does to a comparison: how near outputs can be, and whether values overflow."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir

from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.recorded import RecordedValues, RecordingError, SubstitutedValues
from bringup.comparison.recording import Recording, record
from bringup.comparison.runner import BackendRunner
from bringup.graph import float16
from bringup.graph.emit import Change, NodeList, with_values_changed
from bringup.graph.external import in_memory
from bringup.graph.switches import switched_on, with_switched_changes
from bringup.graph.walk import constant_of, defined, is_constant, name_of
from bringup.results.samples import Overflow
from bringup.search.minimise import shortest_prefix
from bringup.values.arrays import Feeds, largest_finite
from bringup.values.compare import Tolerance
from bringup.values.powers import relative_error

BFLOAT16_STEP = 2.0**-7
_LEAST_STEPS, MOST_STEPS = 4, 16  # How many steps of its format an output may be off by default.
LOOSEST = 1 / 16
_HARMFUL = MOST_STEPS * float16.STEP  # A relative error that rounding alone does not reach.


def default_tolerance(given: Tolerance, graph: GraphAnalysis, rounding: float) -> Tolerance:
    """Return the tolerance for a model's outputs, by the arithmetic of the model and of the backend.

    Formats of under 16 bits lose more than any
    tolerance for single elements could allow and still catch a fault: those need a metric.
    """
    if float16.STEP <= rounding <= BFLOAT16_STEP:
        step = rounding
        depth = max(1, float16.rounding_depth(graph.model))
    else:
        step = float16.STEP
        depth = graph.float16_depth
    if not depth:
        return given
    return replace(given, min_rtol=max(rounding_allowance(step, depth), given.min_rtol or 0.0))


def rounding_allowance(step: float, depth: int) -> float:
    """Return the relative error that so many roundings in a row may add up to, in a format of this step."""
    return min(min(_LEAST_STEPS * math.sqrt(depth), MOST_STEPS) * step, LOOSEST)


def find_overflow(
    reference: BackendRunner, graph: GraphAnalysis, feeds: Feeds, rounding: float
) -> Overflow | None:
    """Return where float16's range begins to harm the outputs, if it does.

    The first infinity says little: an attention mask overflows too, and does no harm. So ever more of the
    values that pass the range are made to overflow, in the model's order, until the outputs suffer.
    """
    is_backends = rounding == float16.STEP and graph.dialect.can_cast
    if graph.random or not (is_backends or graph.float16_depth):
        return None
    wide = GraphAnalysis(graph.widened.model) if graph.widened else graph
    try:
        recording = record(reference, wide, feeds)
    except RecordingError:
        return None
    halves = graph.widened.halves if graph.widened else frozenset()
    past = {
        value: size
        for value, size in _past_the_range(recording).items()
        if is_backends or value.name in halves
    }
    if not past:
        return None
    order = list(past)
    # Converters bring constants to the end of the range. Arithmetic overflows to infinity.
    changes = [(name_of(v), float16.saturated if is_constant(v) else float16.in_ieee_range) for v in order]
    model = with_switched_changes(wide.model, changes)

    @cache
    def outputs(count: int) -> Feeds:
        return reference.outputs(model, {**feeds, **switched_on(range(count), len(order))}) or {}

    def is_harmed(count: int) -> bool:
        return relative_error(outputs(0), outputs(count)) > _HARMFUL

    with reference.keeping(model):
        if not is_harmed(len(order)):
            return None
        first = order[shortest_prefix(len(order), is_harmed) - 1]
    node = None if is_constant(first) else first.producer()
    named = ("", "") if node is None else (name_of(node), node.op_type)
    value = name_of(first)
    if node is not None and (own := next((one for one in graph.nodes if one.name == node.name), None)):
        value = name_of(own.outputs[first.index() or 0])  # Widening renames a value that is an output.
    return Overflow(value, *named, past[first], len(past), first.name in halves)


def _past_the_range(recording: Recording) -> dict[ir.Value, float]:
    found = {}
    for value in defined(recording.graph.model.graph):
        array = recording.values.get(name_of(value))
        tensor = constant_of(value)
        if (
            tensor is not None
            and tensor.dtype == float16.SINGLE
            and tensor.size <= float16.MOST_MASK_ELEMENTS
        ):
            array = in_memory(tensor).numpy()
        size = largest_finite(array) if isinstance(array, np.ndarray) and array.dtype == np.float32 else 0.0
        if size > float16.LARGEST:
            found[value] = size
    return found


def record_without_overflow(reference: BackendRunner, graph: GraphAnalysis, feeds: Feeds) -> Recording:
    """Record a float16 model with each overflow saturated. On NaN, no later node could be judged."""
    plain = record(reference, graph, feeds)
    if graph.widened is None:
        return plain

    def held(emit: NodeList, value: ir.Value) -> ir.Value:
        return float16.rounded(emit, float16.saturated(emit, value))

    changes: Mapping[str, Change] = dict.fromkeys(graph.widened.halves - graph.widened.stored, held)
    assert isinstance(plain.values, RecordedValues)
    plain.values.release()  # From here on, little more than its types is read.
    try:
        finite = record(reference, GraphAnalysis(with_values_changed(graph.widened.model, changes)), feeds)
    except RecordingError:
        return plain
    return replace(plain, values=SubstitutedValues(plain.values, finite.values))
