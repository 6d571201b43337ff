"""Edits that make a broken model run again. Each returns a new model."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial

import onnx
import onnx_ir as ir

from bringup.errors import ModelError
from bringup.graph.copy import copy_model
from bringup.graph.cut import initializer
from bringup.graph.emit import NodeList, all_graphs
from bringup.graph.evaluate import infer_node
from bringup.graph.flow import needed_for, reached_from
from bringup.graph.opsets import inline_functions
from bringup.graph.partition import drop_unused_domains
from bringup.graph.shapes import Inferred, dims_of
from bringup.graph.walk import constant_of, defined, name_of, opset_of, reads, writes
from bringup.precision.opsets import converted
from bringup.precision.quantisers import drop_unneeded
from bringup.values.case import ArrayType


def misdeclared(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Return the values that are declared with another type than their node gives, with that type."""
    found: dict[ir.Value, ir.DataType] = {}
    for graph in all_graphs(model.graph):
        for node in graph:
            for value, dtype in _given_types(node, opset_of(model) or 1).items():
                if value.dtype not in (None, dtype):
                    found[value] = dtype
    return found


def _given_types(node: ir.Node, opset: int) -> dict[ir.Value, ir.DataType]:
    operands = [value for value in node.inputs if value is not None]
    if node.domain or not all(isinstance(value.type, ir.TensorType) for value in operands):
        return {}
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        known = {name_of(value): Inferred(value.type, dims_of(value)) for value in operands}
        given = infer_node(node, schema, known, {})
    except (ValueError, onnx.defs.SchemaError):
        return {}
    dtypes = ((value, given[name_of(value)].dtype) for value in writes(node) if value.name in given)
    return {value: dtype for value, dtype in dtypes if dtype}


def undeclared(model: ir.Model) -> ir.Model:
    made = copy_model(model)
    for node in (node for graph in all_graphs(made.graph) for node in graph):
        for value in (value for value in writes(node) if not value.is_graph_output()):
            value.type = None
            value.shape = None
    return made


def cast_as_declared(model: ir.Model, given: Mapping[ir.Value, ir.DataType]) -> ir.Model:
    made = copy_model(model)
    names = NodeList.beside(made)
    for graph, copied in zip(all_graphs(model.graph), all_graphs(made.graph), strict=True):
        for value, own in zip(defined(graph), defined(copied), strict=True):
            node = own.producer()
            if value not in given or node is None or own.dtype is None:
                continue
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", int(own.dtype))
                continue
            emit = names.apart()
            cast = emit.cast(emit.value(), own.dtype)
            _take_place_of(own, cast, emit)
            emit.nodes[0].replace_input_with(0, own)
            copied.insert_after(node, emit.nodes)
    return made


def with_cast(model: ir.Model, reader: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Model:
    """Cast a value for one node that reads it."""
    made = copy_model(model)
    own = made.graph.node(name_of(reader))
    emit = NodeList.beside(made)
    for at, operand in enumerate(own.inputs):
        if operand is not None and operand.name == value.name:
            own.replace_input_with(at, emit.cast(operand, dtype))
    made.graph.insert_before(own, emit.nodes)
    return made


def with_original_nodes(
    model: ir.Model,
    broken: ir.Node,
    original: ir.Model,
    types: Mapping[str, ArrayType],
    true_types: Mapping[str, ArrayType],
) -> ir.Model | None:
    """Compute what follows a node as the original does, up to the first values that both have by name.

    `types` are of the values that the model computed before it stopped, and `true_types` the original's.
    """
    original = inline_functions(original)
    with suppress(ModelError):  # Most operators are the same in both opsets, and a run tells.
        original = converted(original, opset_of(model) or 1)
    made = copy_model(model)
    node = made.graph.node(name_of(broken))
    theirs = {name_of(value): value for value in defined(original.graph)}
    spoiled = reached_from(node.outputs, made.graph)
    sound = {
        theirs[name]: value
        for value in defined(made.graph)
        if (name := name_of(value)) in true_types
        and name in theirs
        and value not in spoiled
        and constant_of(value) is None
        and (name not in types or types[name].shape == true_types[name].shape)
    }
    targets = _first_named(node, [name for name, value in theirs.items() if value.producer()])
    emit = NodeList.beside(made, original)
    taken = {name_of(one) for one in made.graph}
    copies: dict[ir.Value, ir.Value] = {}
    operand = partial(_operand, made.graph, emit, sound, copies, true_types)
    needed = needed_for((theirs[name_of(value)] for value in targets), sound)
    for one in (one for one in original.graph if one in needed):
        outputs = emit.copy(one, {value: operand(value) for value in reads(one)})
        copies.update(zip(one.outputs, outputs, strict=True))
        if one.name not in taken or one.name == node.name:
            emit.nodes[-1].name = one.name
    for value in targets:
        copy = copies[theirs[name_of(value)]]
        dtype = value.dtype or _narrow_type(node, types, true_types.get(name_of(value)))
        is_cast = dtype is not None and dtype != _type_of(name_of(value), true_types)
        _take_place_of(value, emit.cast(copy, dtype) if dtype and is_cast else copy, emit)
    made.graph.insert_before(node, emit.nodes)
    made.graph.sort()
    drop_unneeded(made.graph)
    made.opset_imports.update({**original.opset_imports, **made.opset_imports})
    drop_unused_domains(made)
    return None if node.graph else made


def _first_named(node: ir.Node, names: Collection[str]) -> list[ir.Value]:
    known = set(names)
    found = []
    pending = dict.fromkeys(writes(node))
    seen = set(pending)
    while pending:
        value, _ = pending.popitem()
        if value.name in known:
            found.append(value)
            continue
        following = (one for reader in value.consumers() for one in writes(reader))
        pending |= dict.fromkeys(one for one in following if one not in seen)
        seen.update(pending)
    return found


def _operand(
    graph: ir.Graph,
    emit: NodeList,
    sound: Mapping[ir.Value, ir.Value],
    copies: dict[ir.Value, ir.Value],
    true_types: Mapping[str, ArrayType],
    value: ir.Value,
) -> ir.Value:
    """Return what stands for a value of the original, in the type that it has there."""
    if value in copies:
        return copies[value]
    if value in sound:
        dtype = _type_of(name_of(value), true_types)
        is_same = dtype is None or sound[value].dtype == dtype
        copies[value] = sound[value] if dtype is None or is_same else emit.cast(sound[value], dtype)
    elif (tensor := constant_of(value)) is not None:
        copies[value] = initializer(emit.value().name, tensor)
        graph.register_initializer(copies[value])
    else:  # An input that is no array.
        copies[value] = next(one for one in graph.inputs if one.name == value.name)
    return copies[value]


def _type_of(name: str, types: Mapping[str, ArrayType]) -> ir.DataType | None:
    return ir.DataType.from_numpy(types[name].dtype) if name in types else None


def _narrow_type(node: ir.Node, types: Mapping[str, ArrayType], true: ArrayType | None) -> ir.DataType | None:
    """Where the file does not say, a node that reads float16 is taken to give that too."""
    dtypes = [_type_of(name_of(value), types) or value.dtype for value in reads(node)]
    is_half = true is not None and true.dtype.kind == "f" and ir.DataType.FLOAT16 in dtypes
    return ir.DataType.FLOAT16 if is_half else None


def _take_place_of(old: ir.Value, new: ir.Value, emit: NodeList) -> None:
    name = old.name
    old.name = emit.value().name
    new.name = name
    new.type = old.type
    new.shape = old.shape if old.is_graph_output() else None
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.type = None
