"""Giving a model the inputs and outputs of another, so that one set of samples serves both."""

from collections.abc import Sequence

import onnx_ir as ir

from bringup.errors import ModelError
from bringup.graph.copy import copy_model
from bringup.graph.emit import NodeList
from bringup.graph.walk import defined, name_of, real_inputs
from bringup.text import listing, quote


def with_interface_of(model: ir.Model, like: ir.Model) -> ir.Model:
    """Match by name, or else by place.

    Floats of another width are cast, and outputs that `like` lacks are dropped.
    """
    made = copy_model(model)
    graph = made.graph
    names = NodeList.beside(made, like)
    inputs = _matched(real_inputs(graph), real_inputs(like.graph), "input")
    outputs = _matched(list(graph.outputs), list(like.graph.outputs), "output")
    if len(inputs) < len(real_inputs(graph)):
        extra = (quote(value.name) for value in real_inputs(graph) if value not in inputs)
        raise ModelError(f"Only one of the models takes {listing(extra)}. Give two with the same inputs.")
    for at, (own, wanted) in enumerate(zip(inputs, real_inputs(like.graph), strict=True)):
        if dtype := _other_type(own, wanted):
            emit, inputs[at] = names.apart(), ir.val(name_of(own), dtype, own.shape)
            own.replace_all_uses_with(emit.cast(inputs[at], own.dtype or dtype))
            graph.insert_before(graph[0], emit.nodes)
    for at, (own, wanted) in enumerate(zip(outputs, like.graph.outputs, strict=True)):
        if dtype := _other_type(own, wanted):
            outputs[at] = (emit := names.apart()).cast(own, dtype)
            outputs[at].dtype = dtype
            outputs[at].shape = own.shape
            graph.extend(emit.nodes)
    graph.inputs[:] = [*inputs, *(value for value in graph.inputs if value.is_initializer())]
    graph.outputs[:] = outputs
    by_name = {name_of(value): value for value in defined(graph)}
    for own, wanted in zip([*inputs, *outputs], [*real_inputs(like.graph), *like.graph.outputs], strict=True):
        if (other := by_name.get(name_of(wanted), own)) is not own and other.name == wanted.name:
            other.name = name_of(names.value())
        own.name = wanted.name
    return made


def _matched(own: Sequence[ir.Value], wanted: Sequence[ir.Value], kind: str) -> list[ir.Value]:
    by_name = {name_of(value): value for value in own}
    missing = [value for value in wanted if value.name not in by_name]
    spare = [value for value in own if name_of(value) not in set(map(name_of, wanted))]
    if missing and len(missing) != len(spare):
        raise ModelError(
            f"Only one of the models has the {kind} {listing(quote(value.name) for value in missing)}. "
            "Give two versions of one model, or cut both down with bringup extract."
        )
    by_name |= {name_of(other): value for other, value in zip(missing, spare, strict=False)}
    return [by_name[name_of(value)] for value in wanted]


def _other_type(own: ir.Value, wanted: ir.Value) -> ir.DataType | None:
    if own.dtype is None or wanted.dtype is None or own.dtype == wanted.dtype:
        return None
    both = own.dtype, wanted.dtype
    if all(one.is_floating_point() for one in both) or set(both) == {ir.DataType.INT32, ir.DataType.INT64}:
        return wanted.dtype
    raise ModelError(
        f"{quote(wanted.name)} is {own.dtype.numpy()} in one model and {wanted.dtype.numpy()} in the other. "
        "Convert the model with its inputs and outputs left as they were."
    )
