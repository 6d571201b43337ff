"""Run-time switches in a graph, so that one compile can try any set of changes to a model."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from bringup.graph.copy import copy_model
from bringup.graph.emit import Change, NodeList, change_values

SWITCHES = "bringup.switches"  # The name of the extra input: one bool for each switch.
Branch = Callable[[NodeList], Sequence[ir.Value]]


def switches_input() -> ir.Value:
    return ir.val(SWITCHES, ir.DataType.BOOL, ir.Shape([None]))


def switched_on(numbers: Iterable[int], count: int) -> dict[str, NDArray[np.bool_]]:
    """Return the extra feed that turns these switches on, and the rest off."""
    positions = np.zeros(count, bool)
    positions[list(numbers)] = True
    return {SWITCHES: positions}


def choose(emit: NodeList, switches: ir.Value, number: int, on: Branch, off: Branch) -> Sequence[ir.Value]:
    """Emit an If, and not a Where, so that what is switched off costs no time."""

    def body(branch: Branch) -> ir.Graph:
        inner = emit.apart()
        results = branch(inner)
        own = {value for node in inner.nodes for value in node.outputs}
        outputs: list[ir.Value] = []
        for value in results:  # A body's outputs must be its own, and distinct.
            outputs.append(value if value in own and value not in outputs else inner("Identity", value))
        return ir.Graph([], outputs, nodes=inner.nodes, name="branch")

    then = body(on)
    otherwise = body(off)
    condition = emit("Gather", switches, np.int64(number))
    return emit.several("If", len(then.outputs), condition, then_branch=then, else_branch=otherwise)


def with_switched_changes(model: ir.Model, changes: Sequence[tuple[str, Change]]) -> ir.Model:
    """Return a copy in which the Nth switch passes the Nth named value through its change."""
    made = copy_model(model)
    switches = switches_input()
    made.graph.inputs.append(switches)
    made.opset_imports.setdefault("", 17)

    def switched(number: int, change: Change, emit: NodeList, value: ir.Value) -> ir.Value:
        return choose(emit, switches, number, lambda inner: [change(inner, value)], lambda _: [value])[0]

    wrapped = {name: partial(switched, number, change) for number, (name, change) in enumerate(changes)}
    change_values(made.graph, wrapped, NodeList.beside(made))
    return made
