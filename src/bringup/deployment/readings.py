"""What a simulated accelerator's formats did in one run: to each tensor, and to the model's outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bringup.backends.base import Runner
from bringup.deployment.invocations import Invocations, SimulatedCall
from bringup.deployment.simulated import SimulatedGraph, format_of_role
from bringup.graph.external import in_memory
from bringup.graph.switches import switched_on
from bringup.graph.walk import constant_of, name_of
from bringup.results.simulation import InvocationReading, Simulation, TensorReading
from bringup.search.ranking import harm_of, measure_effects
from bringup.targets.formats import format_name, round_to
from bringup.targets.numbers import NumberFormat, Numbers
from bringup.values.arrays import Array, Feeds
from bringup.values.powers import relative_error

_MOST_RUNS = 24
_MOST_READ = 1 << 14  # Elements. The shares of a larger tensor are those of a sample, with its two extremes.


def watch(
    label: str,
    invocations: Invocations,
    numbers: Numbers,
    compile_model: Callable[[ir.Model], Runner],
    feeds: Feeds,
) -> Simulation:
    if not invocations.every:
        return Simulation(label, (), None)
    graph = SimulatedGraph(invocations, numbers)
    effects = _effects(compile_model(graph.switched()), len(invocations.every), feeds)
    model, places = graph.watched()
    outputs = compile_model(model)(feeds)
    found = []
    for index, (one, ports) in enumerate(zip(invocations.every, places, strict=True)):
        seen = {key: outputs[at] for key, at in ports.items()}
        leaving = [value for value in one.outputs if value.name in invocations.floats]
        floats, alone, total = (
            {name_of(v): seen[kind, v] for v in leaving} for kind in ("float", "alone", "total")
        )
        tensors = _tensors(one, leaving, seen, numbers)
        errors = relative_error(floats, alone), relative_error(floats, total)
        found.append(InvocationReading(index, one.pattern, one.names, tensors, *errors, effects.get(index)))
    # Of equals the first is taken: what follows an overflow only passes it on.
    worst = max(found, key=lambda one: one.error)
    most_harmful = max(found, key=lambda one: harm_of(one.effect or 0.0))
    return Simulation(label, tuple(found), worst.index, most_harmful.index if most_harmful.effect else None)


def _effects(run: Runner, count: int, feeds: Feeds) -> dict[int, float]:
    def outputs(numbers: Sequence[int]) -> Feeds:
        return {str(at): value for at, value in enumerate(run({**feeds, **switched_on(numbers, count)}))}

    exact = outputs(())
    *_, groups = measure_effects(
        count, lambda groups: [relative_error(exact, outputs(group)) for group in groups], harm_of, _MOST_RUNS
    )
    return {
        number: effect
        for group, effect in groups.items()
        if len(group) == 1 or not effect
        for number in group
    }


def _tensors(
    one: SimulatedCall,
    leaving: Sequence[ir.Value],
    seen: Mapping[tuple[str, ir.Value], Any],
    numbers: Numbers,
) -> tuple[TensorReading, ...]:
    ports = []
    for value, role in one.roles.items():
        tensor = constant_of(value)
        ports.append((role, value, seen["float", value] if tensor is None else in_memory(tensor).numpy()))
    for value in leaving:
        total = seen["sum", value]
        ports += [
            ("sum", value, total),
            ("output", value, round_to(numbers.sums, total).values if numbers.sums else total),
        ]
    return tuple(
        _reading(role, name_of(value), array, kind)
        for role, value, array in ports
        if (kind := format_of_role(numbers, role)) and array.size
    )


def _reading(role: str, name: str, array: Array, kind: NumberFormat) -> TensorReading:
    low, high = (extreme.reduce(array, axis=None) for extreme in (np.fmin, np.fmax))
    if array.size > _MOST_READ:
        array = np.append(array.ravel()[:: array.size // _MOST_READ | 1], [low, high])
    made = round_to(kind, array)
    shares = made.saturated / array.size, made.vanished / array.size
    return TensorReading(role, name, format_name(kind), float(low), float(high), *shares)
