"""A model on a simulated accelerator.

Each invocation rounds what enters it, computes in float on the reference, and rounds what leaves: first
to the format of sums, then to that of activations. So a sum saturates once, at its end.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from bringup.backends.composite import blaming
from bringup.backends.ort import Reference
from bringup.deployment.split import region_names
from bringup.deployment.variants import runner_for
from bringup.graph.external import in_memory
from bringup.graph.load import load, revalidate
from bringup.graph.operators import shape_settings_of
from bringup.graph.opsets import inline_functions
from bringup.graph.partition import Piece, partition
from bringup.graph.walk import name_of, real_inputs
from bringup.results.simulation import InvocationReading, Simulation, TensorReading
from bringup.targets.description import Target
from bringup.targets.formats import format_name, round_to
from bringup.targets.numbers import NumberFormat, Numbers
from bringup.targets.outline import INVOCATION, PATTERN, outline
from bringup.targets.plan import make_plan
from bringup.values.arrays import is_float, widen

_NAME = "bringup.name"  # Inlining may rename a node.
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
Values = dict[str, Any]


class Simulated:
    def __init__(self, path: Path, target: Target, *, flexible: bool) -> None:
        model = _marked(load(path), target, flexible)
        self._label, self._outputs = target.label, list(map(name_of, model.graph.outputs))
        pieces = partition(
            model, lambda node: 1 + int(node.metadata_props.get(INVOCATION, -1)), in_order=True
        )
        self._steps = [_RoundedPiece(piece, target.numbers if piece.side else Numbers()) for piece in pieces]

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        values = dict(feeds)
        for step in self._steps:
            values |= step.rounded(values, None)
        return [values[name] for name in self._outputs]

    def watch(self, feeds: Mapping[str, Any]) -> Simulation:
        values, floats, found = dict(feeds), dict(feeds), list[InvocationReading]()
        for step in self._steps:
            tensors: list[TensorReading] = []
            results = step.rounded(values, tensors)
            floats |= step.exact(floats)
            if step.piece.side:
                nodes = step.piece.nodes
                names = tuple(node.metadata_props[_NAME] for node in nodes)
                errors = _error(results, step.exact(values)), _error(results, floats)
                pattern = nodes[0].metadata_props.get(PATTERN, "")
                found.append(InvocationReading(len(found), pattern, names, tuple(tensors), *errors))
            values |= results
        # Of equals the first is taken: what follows an overflow only passes it on.
        worst = max(found, key=lambda one: one.error, default=None)
        return Simulation(self._label, tuple(found), worst.index if worst else None)


def _marked(model: ir.Model, target: Target, flexible: bool) -> ir.Model:
    """Return the model with no functions, and with its invocation on each node that the target runs."""
    regions = {node.op_identifier(): region_names(model, node)[1:] for node in model.graph}
    ours = {key for key, names in regions.items() if names == (target.name,)}
    inner = [node for key in ours for node in model.functions[key]]
    if not inner or not all(INVOCATION in node.metadata_props for node in inner):
        plain = revalidate(inline_functions(model)) if model.functions else model
        model = outline(make_plan(plain, [target], flexible=flexible))
        ours = set(model.functions)
    for key, function in model.functions.items():
        for node in function:
            node.metadata_props[_NAME] = name_of(node)
            if key not in ours:
                node.metadata_props.pop(INVOCATION, None)
    return inline_functions(model)


class _RoundedPiece:
    def __init__(self, piece: Piece, numbers: Numbers) -> None:
        self.piece, self._numbers = piece, numbers
        self._constants = _lift_constants(piece.model) if piece.side else {}
        self._roles = {
            name_of(v): _role(v, v.name in self._constants) for v in real_inputs(piece.model.graph)
        }
        self._runner = blaming(Reference(), compiling=False)(runner_for(Reference(), piece.model))

    def exact(self, values: Values) -> Values:
        return self._compute(self._feeds(values))

    def rounded(self, values: Values, seen: list[TensorReading] | None) -> Values:
        numbers = self._numbers
        # A bias is added in the accumulator.
        kinds = {
            "input": numbers.activations,
            "weight": numbers.weights,
            "bias": numbers.sums or numbers.weights,
        }
        feeds = {
            name: _round(self._roles[name], name, value, kinds.get(self._roles[name]), seen)
            for name, value in self._feeds(values).items()
        }
        return {
            name: _round(
                "output", name, _round("sum", name, value, numbers.sums, seen), numbers.activations, seen
            )
            for name, value in self._compute(feeds).items()
        }

    def _feeds(self, values: Values) -> Values:
        return {
            name: self._constants[name] if name in self._constants else values[name] for name in self._roles
        }

    def _compute(self, feeds: Values) -> Values:
        return dict(zip(self.piece.outputs, self._runner(feeds), strict=True))


def _lift_constants(model: ir.Model) -> Values:
    """Make inputs of the float constants, so that one compiled piece takes them rounded and not."""
    graph, lifted = model.graph, {}
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    model.ir_version = max(model.ir_version, 4)
    for name, value in list(graph.initializers.items()):
        if (
            value.const_value is not None
            and value.const_value.dtype.is_floating_point()
            and _role(value, True)
        ):
            lifted[name] = in_memory(value.const_value).numpy()
            del graph.initializers[name]
            value.const_value = None
            if not value.is_graph_input():
                graph.inputs.append(value)
    return lifted


def _role(value: ir.Value, constant: bool) -> str:
    """Name the port that a value enters by. A setting, such as the scales of Resize, has none."""
    for node, index in value.uses():
        if value in shape_settings_of(node):
            return ""
        if node.op_type in _PRODUCTS:
            return ("input", "weight", "bias")[index]
        if node.op_type == "Add" and (constant or (index == 1 and len(value.shape or ()) == 1)):
            return "bias"
    return "weight" if constant else "input"


def _round(
    role: str, name: str, value: Any, kind: NumberFormat | None, seen: list[TensorReading] | None
) -> Any:
    if kind is None or not isinstance(value, np.ndarray) or not is_float(value.dtype) or not value.size:
        return value
    made = round_to(kind, value)
    if seen is not None:
        low, high = (float(extreme.reduce(widen(value), axis=None)) for extreme in (np.fmin, np.fmax))
        shares = made.saturated / value.size, made.vanished / value.size
        seen.append(TensorReading(role, name, format_name(kind), low, high, *shares))
    return made.values


def _error(results: Values, exact: Values) -> float:
    pairs: Sequence[tuple[Any, Any]] = [
        (widen(value), widen(exact[name]))
        for name, value in results.items()
        if isinstance(value, np.ndarray) and is_float(value.dtype)
    ]
    gap = size = 0.0
    for got, want in pairs:
        if got.shape != want.shape:
            return math.inf
        finite = np.isfinite(want)
        gap += float(np.square(got[finite] - want[finite]).sum())
        size += float(np.square(want[finite]).sum())
    if not gap:
        return 0.0
    return math.sqrt(gap / size) if size and not math.isnan(gap) else math.inf
