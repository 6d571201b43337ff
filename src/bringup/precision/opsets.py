"""Keeping a mix of two models at the changed model's opset, which a user chose for their runtime."""

from collections.abc import Iterator
from contextlib import suppress

import onnx_ir as ir

from bringup.comparison.runner import BackendRunner
from bringup.errors import ModelError
from bringup.graph.copy import copy_model
from bringup.graph.emit import NodeList, all_graphs
from bringup.graph.opsets import convert_opset
from bringup.graph.refine import describe_values
from bringup.graph.shapes import contradiction
from bringup.graph.walk import name_of, opset_of
from bringup.values.arrays import Feeds
from bringup.values.compare import Tolerance, agree

_ONE_AXIS_OPSET = 13  # Before it, these operators work over all the axes from theirs on.
_OVER_AN_AXIS = ("Softmax", "LogSoftmax", "Hardmax")


def converted(model: ir.Model, opset: int) -> ir.Model:
    """As `convert_opset`, without the converter's known change of meaning."""
    if opset < _ONE_AXIS_OPSET <= (opset_of(model) or 0):
        model = _with_last_axes(model)
    return convert_opset(model, opset)


def at_opset(model: ir.Model, opset: int, reference: BackendRunner, feeds: Feeds) -> ir.Model:
    """Return the model at an earlier opset if it computes the same there, and else as it is."""
    if (opset_of(model) or 0) <= opset or (wanted := reference.outputs(model, feeds)) is None:
        return model
    for made in _at_earlier(model, opset):
        outputs = reference.outputs(made, feeds)
        if outputs and agree(list(outputs.values()), list(wanted.values()), Tolerance()):
            return made
    return model


def _at_earlier(model: ir.Model, opset: int) -> Iterator[ir.Model]:
    with suppress(ModelError):
        yield converted(model, opset)
    # The converter lacks many steps down, even where a new version only added types.
    made = _with_last_axes(model) if opset < _ONE_AXIS_OPSET <= (opset_of(model) or 0) else copy_model(model)
    made.opset_imports[""] = opset
    if not contradiction(made):
        yield made


def _with_last_axes(model: ir.Model) -> ir.Model:
    """Make each Softmax work on the last axis, where every opset means the same."""
    made = copy_model(model)
    known = describe_values(made)
    names = NodeList.beside(made)
    for graph in all_graphs(made.graph):
        for node in [node for node in graph if node.op_type in _OVER_AN_AXIS and not node.domain]:
            source = node.inputs[0]
            result = node.outputs[0]
            assert source is not None
            axis = node.attributes.get_int("axis", -1) or 0
            dims = known[name_of(source)].dims if source.name in known else None
            if dims is None and axis != -1:
                continue
            last = -1 if dims is None else len(dims) - 1
            node.attributes["axis"] = ir.AttrInt64("axis", last)
            if axis in (-1, last):
                continue
            order = list(range(last + 1))
            order[axis], order[last] = order[last], order[axis]
            emit = names.apart()
            moved = emit(node.op_type, emit("Transpose", source, perm=order), axis=last)
            back = emit("Transpose", moved, perm=order)
            emit.nodes[1].name = node.name
            ir.convenience.replace_nodes_and_values(graph, node, [node], emit.nodes, [result], [back])
    return made
