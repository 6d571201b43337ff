"""Checking that a model converted from the user's program computes what the program does."""

from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.compare import Policy, Side, compare_outputs
from bringup.comparison.recording import record
from bringup.comparison.runner import BackendRunner
from bringup.comparison.samples import SampleSource
from bringup.errors import UndecidedError
from bringup.formats.opened import Opened, Original
from bringup.graph.origins import origin_of
from bringup.graph.walk import name_of, writes
from bringup.results.differences import show
from bringup.results.samples import NotCompared
from bringup.search.failure import is_fault
from bringup.text import printable, quote
from bringup.values.case import InputSet
from bringup.values.compare import Tolerance, agree

_UNMATCHED = "The converted model has no output of this name, so the conversion was not checked for it."


def require_own_conversion(reference: BackendRunner, opened: Opened) -> None:
    """Raise if bringup's own conversion is wrong. This is for jobs that prepare no check of their own."""
    assert opened.original is not None
    require_faithful(Side(GraphAnalysis(opened.model), reference), opened.original, Tolerance())


def require_faithful(reference: Side, original: Original, tolerance: Tolerance) -> list[NotCompared]:
    """Raise if the converter is at fault. Return the outputs for which that could not be told."""
    (sample,) = SampleSource(reference.graph, reference.runner).given(
        [InputSet("the example", original.example)]
    )
    expected = sample.case.expected
    own = original.outputs
    if len(expected) == len(own):  # The converter may have had to rename some.
        own = dict(zip(expected, own.values(), strict=True))
    actual = {name: value for name, value in own.items() if name in expected}
    failure = compare_outputs(reference, sample, actual, Policy(tolerance, excuses_drift=True)).failure
    if failure is None or not is_fault(failure):
        return [NotCompared(name, _UNMATCHED) for name in own if name not in expected]
    worst = failure.differences[0]
    if worst.kind == "wrong-value":
        converted = show(worst.expected)
        wanted = show(worst.actual)
    else:
        converted = worst.expected_type
        wanted = worst.actual_type
    cause = "The exporter is at fault, not the backend"
    if original.is_own_conversion:
        cause = "The conversion does not match its original"
    raise UndecidedError(
        f"{cause}: what {original.converter} wrote, run on the reference, "
        f"gives {converted} in {quote(worst.output)}, where the program itself gives {wanted}."
        f"{_first_difference(reference, original)} {original.advice}".rstrip()
    )


def _first_difference(reference: Side, original: Original) -> str:
    if not (wanted := original.inner_values()):
        return ""
    values = record(reference.runner, reference.graph, original.example).values
    for node in reference.graph.nodes:
        for name in map(name_of, writes(node)):
            if name in wanted and name in values and not agree(values[name], wanted[name], Tolerance(1e-3)):
                origin = origin_of(node)
                where = f", from {origin.source}: {origin.code}" if origin and origin.source else ""
                return printable(f" They first differ at {node.op_type} {quote(node.name)}{where}.")
    return ""
