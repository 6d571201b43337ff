"""Checking that an edited model computes what its original does, before it is written."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.compare import Policy, Side, compare, compare_outputs
from bringup.comparison.outcomes import UNMEASURED, Comparison, Outcome, notes_on
from bringup.comparison.runner import BackendRunner
from bringup.comparison.samples import SampleSource
from bringup.errors import InputError, ModelError, UndecidedError
from bringup.formats.dialect import Dialect
from bringup.formats.onnx.dialect import ONNX
from bringup.graph.copy import copy_model
from bringup.graph.flow import is_random
from bringup.graph.walk import is_constant_node, name_of, nested_nodes, writes
from bringup.results.rewrites import Equivalence
from bringup.rules.attributes import attribute_names
from bringup.rules.draft import RULE
from bringup.rules.facts import Facts
from bringup.text import shorten
from bringup.values.compare import Tolerance
from bringup.values.given import Inputs, open_inputs

APPROXIMATE_TOLERANCE = 0.02  # Of an element, plus as much of its tensor's usual size.
_DRIFTS = "Some values are past the tolerance, but no further than rounding noise moves them."
_MOST_INNER = 1000
_INNER_BYTES = 128 * 2**20
_UNKNOWN_BYTES = 2**20
_CARRIED = frozenset(ir.DataType[name] for name in "FLOAT DOUBLE FLOAT16 BOOL INT32 INT64".split())


@dataclass(frozen=True)
class EditCheck:
    """The inputs of the check, and its tolerance."""

    inputs: Inputs | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    seeds: range = range(1)
    tolerance: Tolerance = field(default_factory=Tolerance)
    dialect: Dialect = ONNX


def check_equivalence(
    reference: BackendRunner,
    original: ir.Model,
    versions: Sequence[ir.Model],
    check: EditCheck,
    *,
    approximate: bool = False,
) -> Equivalence:
    """Compare each edited version with the original. Raise UndecidedError if that shows nothing.

    Inner values are compared too, since a Softmax or an ArgMax at the end hides much.
    """
    facts = Facts(original)
    chosen = [[] if approximate else _shared_values(facts, edited) for edited in versions]
    inner = list(dict.fromkeys(name for names in chosen for name in names))
    expected = Side(GraphAnalysis(_observed(original, inner), check.dialect), reference)
    source = SampleSource(expected.graph, reference, check.dims, check.shapes)
    given = open_inputs(check.inputs, original, check.dims, check.shapes)
    samples = source.given(given) if given else source.generated(check.seeds)
    policy = Policy(
        Tolerance(min_rtol=APPROXIMATE_TOLERANCE)
        if approximate and check.tolerance == Tolerance()
        else check.tolerance,
        # Noisy runs of a random model would differ by its own draws, which would pass for rounding.
        excuses_drift=not approximate and not expected.graph.random,
        random="seeded" if check.dialect.takes_seeds else "skipped",
    )
    outcomes: list[Outcome] = []
    for edited, names in zip(versions, chosen, strict=True):
        comparison = compare(
            expected, Side(GraphAnalysis(_observed(edited, names), check.dialect), reference), samples, policy
        )
        outcomes += [_of_outputs(outcome, original, policy) for outcome in comparison.outcomes]
        for outcome in comparison.failing:
            assert outcome.failure is not None
            if not outcome.actual:
                message = f"The result does not run: {shorten(outcome.failure.message, 400)}"
                return Equivalence("fail", message, len(samples), 0, None)
            worst = Comparison(tuple(outcomes), asked=len(outcomes)).max_error
            return Equivalence("fail", outcome.failure.message, len(samples), len(inner), worst)
    whole = Comparison(tuple(outcomes), asked=len(samples) * len(versions))
    if whole.is_blind or UNMEASURED in whole.judgement.gaps:
        raise UndecidedError(whole.doubt)
    caveats = [_DRIFTS] if any(outcome.failure for outcome in outcomes) else []
    message = whole.doubt or " ".join([*caveats, *notes_on(whole.not_compared)])
    return Equivalence(whole.verdict, message, len(samples), len(inner), whole.max_error, whole.not_compared)


def _of_outputs(outcome: Outcome, original: ir.Model, policy: Policy) -> Outcome:
    """Leave the inner values out. They can fail a check, but what is reported is about the outputs."""
    names = dict.fromkeys(map(name_of, original.graph.outputs))
    case = replace(outcome.case, expected={name: outcome.case.expected[name] for name in names})
    actual = {name: value for name, value in outcome.actual.items() if name in names}
    return replace(
        compare_outputs(None, replace(outcome.sample, case=case), actual, policy), failure=outcome.failure
    )


def check_before_writing(
    reference: BackendRunner,
    original: ir.Model,
    versions: Sequence[ir.Model],
    check: EditCheck,
    *,
    approximate: bool,
) -> Equivalence:
    """Check an edit for a command that has `--no-check`. It passes or fails, or else this raises."""
    try:
        result = check_equivalence(reference, original, versions, check, approximate=approximate)
        if result.verdict == "undecided":
            raise UndecidedError(result.message)
        return result
    except (ModelError, InputError, UndecidedError) as error:
        raise type(error)(f"The result cannot be checked; --no-check writes it anyway. {error}") from error


def _shared_values(facts: Facts, edited: ir.Model) -> list[str]:
    """Choose values that a rule or a region computes under their old names, spread over the graph."""
    changed = {
        name_of(value)
        for node in edited.graph
        if RULE in node.metadata_props or node.op_identifier() in edited.functions
        for value in writes(node)
    }
    values = [
        value
        for node in facts.model.graph
        for value in writes(node)
        if value.name in changed
        and not value.is_graph_output()
        and not is_constant_node(node)
        and facts.dtype(value) in _CARRIED
        and value not in facts.fixed
    ]
    sizes = {value: facts.nbytes(value) or _UNKNOWN_BYTES for value in values}
    values = [value for value in values if sizes[value] < _INNER_BYTES // 2]
    stride = 1 + max(len(values) // _MOST_INNER, sum(sizes[value] for value in values) // _INNER_BYTES)
    return [name_of(value) for value in values[::stride]]


def _observed(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """Return a copy with more outputs, whose random operators draw the same numbers on every load."""
    made = copy_model(model)
    values = {name_of(value): value for node in made.graph for value in node.outputs}
    made.graph.outputs.extend(values[name] for name in names)
    for node in nested_nodes(
        [*made.graph, *(node for function in made.functions.values() for node in function)]
    ):
        if "seed" in attribute_names(node.op_type, node.domain) and is_random(made, node):
            seed = zlib.crc32(name_of(node.outputs[0]).encode()) % 2**20
            node.attributes["seed"] = (
                ir.AttrInt64("seed", seed) if node.op_type == "Dropout" else ir.AttrFloat32("seed", seed)
            )
    return made
