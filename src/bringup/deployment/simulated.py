"""A model on a simulated accelerator, as one graph for the reference to run.

Each invocation rounds what enters it, computes in float, and rounds what leaves: first to the format of sums,
then to that of activations. So a sum saturates once, at its end.
"""

import functools
from collections.abc import Mapping, MutableMapping, Sequence
from functools import partial

import onnx_ir as ir

from bringup.deployment.invocations import Invocations, SimulatedCall
from bringup.graph import float16
from bringup.graph.copy import Copier, graph_like, model_like
from bringup.graph.emit import NodeList, change_values
from bringup.graph.external import in_memory
from bringup.graph.flow import known_before_running
from bringup.graph.switches import choose, switches_input
from bringup.graph.walk import constant_of, is_constant_node, name_of, nested_nodes, reads, subgraphs, writes
from bringup.targets.formats import emit_rounding
from bringup.targets.numbers import Float16, NumberFormat, Numbers
from bringup.values.arrays import largest_finite

Values = MutableMapping[ir.Value, ir.Value]  # From the model's values to those of the graph being built.


def format_of_role(numbers: Numbers, role: str) -> NumberFormat | None:
    bias = numbers.sums or numbers.weights  # A bias is added in the accumulator.
    return {"weight": numbers.weights, "bias": bias, "sum": numbers.sums}.get(role, numbers.activations)


class SimulatedGraph:
    def __init__(self, invocations: Invocations, numbers: Numbers) -> None:
        self._invocations = invocations
        self._numbers = numbers
        self._model = invocations.model
        self._early = known_before_running(self._model)
        self._ends = {one.nodes[-1]: number for number, one in enumerate(invocations.every)}
        self._rounded: dict[tuple[NodeList, ir.Value, NumberFormat], ir.Value] = {}
        self._may_be_huge_constant = functools.cache(self._is_early_or_huge)
        self._inside = {node for one in invocations.every for node in one.nodes}

    def plain(self) -> ir.Model:
        return self._build(None, watches=False)[0]

    def switched(self) -> ir.Model:
        """The Nth switch makes the Nth invocation round."""
        return self._build(switches_input(), watches=False)[0]

    def watched(self) -> tuple[ir.Model, list[dict[tuple[str, ir.Value], int]]]:
        """Return a model with more outputs, and for each invocation their places, by kind and value.

        The kinds: `float`, an input or an output with nothing rounded anywhere; `sum` and `alone`, an output
        before and after rounding, on those inputs; and `total`, the output with every invocation rounding.
        """
        return self._build(None, watches=True)

    def _build(
        self, switches: ir.Value | None, *, watches: bool
    ) -> tuple[ir.Model, list[dict[tuple[str, ir.Value], int]]]:
        graph = self._model.graph
        emit = NodeList.beside(self._model)
        copier = Copier()
        inputs = [copier.value(value) for value in graph.inputs]
        weights = [copier.value(value) for value in graph.initializers.values()]
        values = copier.values
        floats = dict(copier.values)
        seen: list[dict[tuple[str, ir.Value], ir.Value]] = []
        for node in graph:
            if watches:
                floats |= _copied(emit, [node], floats)
            if node not in self._inside:
                emit.nodes.append(copier.node(node))
            elif node in self._ends:
                one = self._invocations.every[self._ends[node]]
                on = partial(self._results, one, values)
                off = partial(_exact, one, values)
                results = on(emit) if switches is None else choose(emit, switches, self._ends[node], on, off)
                if watches:
                    sums, alone = self._rounding(one, floats, emit)
                    kinds = {"sum": sums, "alone": alone, "total": results}
                    seen.append(
                        {
                            ("float", v): floats[v]
                            for v in (*one.roles, *one.outputs)
                            if constant_of(v) is None
                        }
                    )
                    seen[-1] |= {
                        (k, v): made[at] for k, made in kinds.items() for at, v in enumerate(one.outputs)
                    }
                values.update(zip(one.outputs, results, strict=True))
        outputs = list(dict.fromkeys(value for ports in seen for value in ports.values()))
        outputs = outputs or [emit("Identity", values[value]) for value in graph.outputs]
        place = {value: at for at, value in enumerate(outputs)}
        made = graph_like(
            graph, inputs if switches is None else [*inputs, switches], outputs, emit.nodes, weights
        )
        made.opset_imports.setdefault("", 17)
        return model_like(self._model, made), [{key: place[v] for key, v in ports.items()} for ports in seen]

    def _results(self, one: SimulatedCall, values: Values, emit: NodeList) -> list[ir.Value]:
        return self._rounding(one, values, emit)[1]

    def _rounding(
        self, one: SimulatedCall, values: Values, emit: NodeList
    ) -> tuple[list[ir.Value], list[ir.Value]]:
        """Emit an invocation. Return its outputs before and after they are rounded."""
        entering = {value: values[value] for node in one.nodes for value in reads(node) if value in values}
        entering |= {
            value: self._round(role, value, emit, values[value]) for value, role in one.roles.items()
        }
        start = len(emit.nodes)
        sums = _exact(one, entering, emit)
        for body in (body for node in emit.nodes[start:] for body in subgraphs(node)):
            self._round_inside(body, emit)
        is_once = self._numbers.sums == self._numbers.activations
        pairs = zip(one.outputs, sums, strict=True)
        return sums, [
            self._round("output", own, emit, made if is_once else self._round("sum", own, emit, made))
            for own, made in pairs
        ]

    def _round_inside(self, body: ir.Graph, emit: NodeList) -> None:
        """The nodes of an If or a Loop keep their names in a copy, and so their types are known."""
        made = (value for node in nested_nodes(body) for value in writes(node) if not is_constant_node(node))
        change_values(
            body,
            {
                name_of(value): partial(self._round, "output", value)
                for value in made
                if value.name in self._invocations.floats
            },
            emit,
        )

    def _round(self, role: str, own: ir.Value, emit: NodeList, value: ir.Value) -> ir.Value:
        kind = format_of_role(self._numbers, role)
        dtype = self._invocations.floats.get(name_of(own))
        if kind is None or dtype is None:
            return value
        if (emit, value, kind) not in self._rounded:
            is_huge = kind == Float16() and dtype == float16.SINGLE and self._may_be_huge_constant(own)
            made = emit_rounding(kind, emit, float16.saturated(emit, value) if is_huge else value, dtype)
            self._rounded[emit, value, kind] = self._rounded[emit, made, kind] = made  # Twice is as once.
        return self._rounded[emit, value, kind]

    def _is_early_or_huge(self, value: ir.Value) -> bool:
        """Compilers bring a constant to the end of the range: as an infinity, a mask times 0 would be NaN."""
        if (tensor := constant_of(value)) is None:
            return value in self._early
        return (
            tensor.size <= float16.MOST_MASK_ELEMENTS
            and largest_finite(in_memory(tensor).numpy()) > float16.LARGEST.item()
        )


def _exact(one: SimulatedCall, values: Mapping[ir.Value, ir.Value], emit: NodeList) -> list[ir.Value]:
    made = _copied(emit, one.nodes, values)
    return [made[value] for value in one.outputs]


def _copied(
    emit: NodeList, nodes: Sequence[ir.Node], values: Mapping[ir.Value, ir.Value]
) -> dict[ir.Value, ir.Value]:
    made: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        operands = {value: made[value] if value in made else values[value] for value in reads(node)}
        made.update(zip(node.outputs, emit.copy(node, operands), strict=True))
    return made
