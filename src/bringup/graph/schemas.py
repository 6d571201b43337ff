"""Operator schemas, ONNX's and ONNX Runtime's, and what they say about types."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from bringup.text import printable, shorten

Type = TypeVar("Type")


@functools.cache
def schema_of(op: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def runtime_schemas() -> dict[tuple[str, str], Any]:
    """Return ONNX Runtime's newest schema of each operator, by domain and name."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.capi import onnxruntime_pybind11_state as native

    schemas = sorted(native.get_all_operator_schema(), key=lambda schema: schema.since_version)
    return {(schema.domain, schema.name): schema for schema in schemas}


@functools.cache
def type_variables(domain: str, op_type: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the type variable of each input and of each output. Equal variables mean equal types."""
    if op_type in ("If", "Loop", "Scan", "SequenceMap"):  # Their one variable stands for many types.
        return (), ()
    if onnx.defs.has(op_type, domain):
        schema = onnx.defs.get_schema(op_type, domain=domain)
        return tuple(p.type_str for p in schema.inputs), tuple(p.type_str for p in schema.outputs)
    if (other := runtime_schemas().get((domain, op_type))) is not None:
        return tuple(p.typeStr for p in other.inputs), tuple(p.typeStr for p in other.outputs)
    return (), ()


def variable_at(variables: tuple[str, ...], index: int) -> str | None:
    """The last parameter of an operator may repeat."""
    return variables[min(index, len(variables) - 1)] if variables else None


def same_typed_inputs(value: ir.Value) -> list[ir.Value]:
    """Return the inputs of a value's node that must have the value's own type."""
    node = value.producer()
    if node is None:
        return []
    inputs, outputs = type_variables(node.domain, node.op_type)
    wanted = variable_at(outputs, value.index() or 0)
    return [
        given
        for place, given in enumerate(node.inputs)
        if given is not None and wanted and variable_at(inputs, place) == wanted
    ]


def operand_types(domain: str, op_type: str, known: Sequence[Type | None]) -> list[Type | None]:
    """Return each operand's type: its own, or else that of one which the schema gives the same type."""
    variables = type_variables(domain, op_type)[0]
    places = [variable_at(variables, place) for place in range(len(known))]
    bound: dict[str, Type] = {}
    for variable, dtype in zip(places, known, strict=True):
        if variable and dtype is not None:
            bound.setdefault(variable, dtype)
    return [
        bound.get(variable or "") if own is None else own for variable, own in zip(places, known, strict=True)
    ]


def attribute_for(schema: onnx.defs.OpSchema, name: str, setting: Any) -> onnx.AttributeProto:
    """Return an attribute of the type that the schema declares, whatever kind of number it is given as."""
    kind: Any = schema.attributes[name].type
    if kind.name == "TENSOR":
        return onnx.helper.make_attribute(name, onnx.numpy_helper.from_array(np.asarray(setting)))
    convert: Callable[[Any], Any] = {"INT": int, "FLOAT": float}.get(
        kind.name.removesuffix("S"), lambda text: text
    )
    value = list(map(convert, setting)) if kind.name.endswith("S") else convert(np.asarray(setting).item())
    return onnx.helper.make_attribute(name, value, attr_type=kind.value)


def output_types(
    schema: onnx.defs.OpSchema,
    node: onnx.NodeProto,
    types: dict[str, onnx.TypeProto],
    constants: dict[str, onnx.TensorProto],
    opset: int | None = None,
) -> dict[str, onnx.TypeProto]:
    """Infer a node's outputs from its inputs. Raises ValueError, with ONNX's reason, if it is not valid."""
    imports = None if opset is None else [onnx.helper.make_opsetid("", opset)]
    try:
        return onnx.shape_inference.infer_node_outputs(schema, node, types, constants, opset_imports=imports)
    except Exception as error:  # ONNX's C++ throws several kinds.
        raise ValueError(shorten(printable(re.sub(r"\[\w+\] ", "", str(error))), 200)) from error
