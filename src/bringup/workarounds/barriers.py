"""Nodes that keep every value, and that stop a compiler from fusing the operators on either side."""

from collections.abc import Collection, Sequence
from typing import Any

import onnx_ir as ir

from bringup.graph.copy import copy_model
from bringup.graph.walk import name_of, nested_nodes
from bringup.rules.facts import Facts

Edge = tuple[str, str]  # The operators that write and read a value.

# Optimisers drop Identity and Mul(x, 1), but not these of a value and itself.
_IDEMPOTENT = {ir.DataType.BOOL: "Or"} | {
    ir.DataType[name]: "Max" for name in "FLOAT DOUBLE FLOAT16 INT8 UINT8 INT32 INT64 UINT32 UINT64".split()
}
_MAX_OF_INTEGERS = 12  # The first opset to have it.
_ALLOW_ZERO = 14


def with_barriers(
    edges: Collection[Edge], flat: bool, model: ir.Model, places: Sequence[Sequence[str]]
) -> tuple[ir.Model, set[str]] | None:
    """Return a model with a barrier on such edges inside each place, and the nodes that now read one.

    A `flat` barrier also hides the value's axes, since a Transpose can be moved through a plain one.
    """
    made = copy_model(model)
    changed = set[str]()
    facts = Facts(made)
    taken = {name_of(value) for node in nested_nodes(made.graph) for value in node.outputs}
    taken.update(map(name_of, (*made.graph, *made.graph.inputs, *made.graph.initializers.values())))

    def add(reader: ir.Node, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        name = f"{reader.name}_barrier_{op}"
        while name in taken:
            name += "_"
        taken.add(name)
        made.graph.insert_before(reader, node := ir.node(op, inputs, attributes, name=name))
        node.outputs[0].name = name
        return node.outputs[0]

    def barrier(reader: ir.Node, value: ir.Value, op: str) -> ir.Value:
        if not flat:
            return add(reader, op, value, value)
        row = add(reader, "Flatten", value, axis=0)
        exact = {"allowzero": 1} if facts.opset >= _ALLOW_ZERO else {}
        return add(reader, "Reshape", add(reader, op, row, row), add(reader, "Shape", value), **exact)

    for node, index in edges_inside(made, places, edges):
        value = node.inputs[index]
        assert value is not None
        dtype = facts.dtype(value) or ir.DataType.UNDEFINED
        if op := None if dtype.is_integer() and facts.opset < _MAX_OF_INTEGERS else _IDEMPOTENT.get(dtype):
            node.replace_input_with(index, barrier(node, value, op))
            changed.add(name_of(node))
    return (made, changed) if changed else None


def edges_inside(
    model: ir.Model, places: Sequence[Sequence[str]], edges: Collection[Edge]
) -> list[tuple[ir.Node, int]]:
    """Return each edge of these kinds inside one place, as its reader and the index of an input."""
    by_name = {name_of(node): node for node in model.graph}
    found = (
        (node, index)
        for place in places
        for node in (by_name[name] for name in place if name in by_name)
        for index, value in enumerate(node.inputs)
        if value is not None and (maker := value.producer()) is not None
        if maker.name in place and (maker.op_type, node.op_type) in edges
    )
    return list(dict.fromkeys(found))
