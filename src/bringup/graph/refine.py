"""The best that is known of each value's type and shape, beyond what ONNX's inference gives.

That inference stops at contrib operators, and in older opsets at any computed shape.
"""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import onnx
import onnx_ir as ir

from bringup.graph.copy import copy_description
from bringup.graph.evaluate import evaluate, infer_node, measure
from bringup.graph.external import in_memory
from bringup.graph.operators import Trait, has_trait
from bringup.graph.run_time_sizes import SUSPECT_OPERATORS, corrected_types
from bringup.graph.schemas import same_typed_inputs
from bringup.graph.shapes import Dim, Inferred, dims_of, infer, is_static, set_dims, to_type_proto, volume
from bringup.graph.walk import (
    constant_of,
    defined,
    name_of,
    nested_nodes,
    opset_of,
    real_inputs,
    subgraphs,
    writes,
)

Known = dict[str, Inferred]
_SMALL = 64  # Elements. Shapes and their arithmetic are never larger.


def describe_values(model: ir.Model, *, declared: bool = True) -> Known:
    """Return types and shapes by name. With `declared`, the file's own fill the gaps, unless stale."""
    known = infer(model)
    static_inputs = all(is_static(dims_of(value)) for value in real_inputs(model.graph))
    if static_inputs and not all(_is_settled(known, v) for node in model.graph for v in writes(node)):
        _fold_shapes(model, known)
    values = defined(model.graph)
    for value in values:
        if name_of(value) not in known:
            tied = (known.get(name_of(other)) for other in same_typed_inputs(value))
            if kind := next((entry.type for entry in tied if entry and entry.type), None):
                known[name_of(value)] = Inferred(kind, None)
    stated = [(name_of(v), dims_of(v)) for v in values if declared and name_of(v) in known]
    if not any(_conflict(dims, known[name]) for name, dims in stated):
        filled = dict(known)
        for name, dims in stated:
            found = filled[name].dims
            if dims is not None:
                merged = dims if found is None else tuple(map(_better, found, dims))
                filled[name] = Inferred(filled[name].type, merged)
        # Most files have their shapes from ONNX's inference, and so have its mistakes too.
        if filled != known and not any(_has_wrong_size(node, filled) for node in model.graph):
            return filled
    return known


def _has_wrong_size(node: ir.Node, known: Known) -> bool:
    if node.op_type not in SUSPECT_OPERATORS:
        return False
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name in known]
    types = {name_of(value): to_type_proto(known[name_of(value)]) for value in values}
    return bool(corrected_types(ir.serde.serialize_node(node), types, _small_constants(values).get))


def _small_constants(values: Iterable[ir.Value]) -> dict[str, Any]:
    return {
        name_of(value): in_memory(tensor).numpy()
        for value in values
        if (tensor := constant_of(value)) is not None and tensor.size <= _SMALL
    }


def set_description(value: ir.Value, known: Inferred | None) -> None:
    if known is not None and known.type is not None:
        denotation = value.type and value.type.denotation
        value.type = copy.copy(known.type)
        value.type.denotation = denotation or known.type.denotation
    set_dims(value, known.dims if known else None)


def stand_in(value: ir.Value, known: Inferred | None) -> ir.Value:
    """Return a new value to feed in place of one that a cut leaves outside. An input stays as declared."""
    copy_description(value, made := ir.Value())
    if value.producer() is not None or value.const_value is not None:
        set_description(made, known)
    return made


def is_guess(dim: Dim) -> bool:
    """Say whether a dimension is unknown, or has only a name that inference made up."""
    return dim is None or (isinstance(dim, str) and dim.startswith("unk__"))


def _better(found: Dim, stated: Dim) -> Dim:
    return stated if is_guess(found) and not is_guess(stated) else found


def _conflict(stated: tuple[Dim, ...] | None, known: Inferred) -> bool:
    if stated is None or known.dims is None:
        return False
    return len(stated) != len(known.dims) or any(
        isinstance(a, int) and a != b and not is_guess(b) for a, b in zip(stated, known.dims, strict=True)
    )


def _is_settled(known: Mapping[str, Inferred], value: ir.Value) -> bool:
    return name_of(value) in known and is_static(known[name_of(value)].dims)


def _fold_shapes(model: ir.Model, known: Known) -> None:
    """Go through the nodes once, working out the values of shapes and inferring again with them."""
    opset = opset_of(model) or 1
    constants: dict[str, Any] = {}
    for node in model.graph:
        given = {name_of(value): value for value in node.inputs if value is not None}
        if node.domain or not given or any(True for _ in subgraphs(node)):
            continue
        # Best effort: a node that the library cannot handle leaves its shapes unknown.
        with suppress(Exception):
            constants.update(_small_constants(given.values()))
            feeds = {name: constants[name] for name in given if name in constants}
            if not all(_is_settled(known, value) for value in writes(node)):
                schema = onnx.defs.get_schema(node.op_type, opset)
                found = infer_node(node, schema, {name: known[name] for name in given}, feeds)
                known.update({name: entry for name, entry in found.items() if is_static(entry.dims)})
            output = name_of(node.outputs[0])
            if has_trait(node.op_type, Trait.MEASURES):
                if (sizes := measure(node, known[next(iter(given))].dims)) is not None:
                    constants[output] = sizes
            elif has_trait(node.op_type, Trait.ON_SHAPES) and feeds.keys() == given.keys():
                size = volume(known[output].dims)
                if size is not None and size <= _SMALL:
                    constants.update(evaluate(node, opset, feeds) or {})


def element_types(model: ir.Model) -> dict[str, ir.DataType]:
    """Return the element type of each tensor by name, in bodies too.

    Where a contrib operator's is neither inferred nor stated, it is taken to be that of its first float.
    """
    types = {name: entry.dtype for name, entry in infer(model).items() if entry.dtype}
    for node in nested_nodes(model.graph):
        for value in (value for value in writes(node) if value.name not in types):
            operands = node.inputs if node.domain else same_typed_inputs(value)
            tied = [types[name_of(other)] for other in operands if other is not None and other.name in types]
            if node.domain:
                tied = [dtype for dtype in tied if dtype.is_floating_point()]
            if isinstance(value.type, ir.TensorType):
                tied = [value.type.dtype]
            elif node.op_type == "Cast":
                tied = [dtype for dtype in ir.DataType if dtype == node.attributes.get_int("to")]
            if tied and (value.type is None or isinstance(value.type, ir.TensorType)):
                types[name_of(value)] = tied[0]
    return types
