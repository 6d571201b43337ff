"""Operators written out as the ONNX specification, or the model, defines them."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from bringup.graph.flow import is_random
from bringup.graph.protos import bodies
from bringup.graph.schemas import schema_of
from bringup.graph.walk import constant_of, subgraphs
from bringup.rules.builder import HALF_TYPES, Builder
from bringup.rules.builtin.widening import cast_back, computes_in_half, wide_inputs
from bringup.rules.draft import RuleDeclinedError, is_used
from bringup.rules.match import Match
from bringup.rules.rule import rule

# Their bodies overflow in Exp, or take a variance as the difference of two large means.
_UNSTABLE = ("Softplus", "ReduceLogSumExp", "GroupNormalization", "MeanVarianceNormalization")
_BEYOND_FLOAT32 = [ir.DataType[name] for name in ("DOUBLE", "INT32", "INT64", "UINT32", "UINT64")]


@rule("*")
def expand_function(m: Match, op: Builder) -> Sequence[ir.Value | None] | None:
    """A function, ONNX's or the model's own, becomes its body."""
    own = m.facts.model.functions.get(m.node.op_identifier())
    schema: Any = None if m.node.domain else schema_of(m.node.op_type, "", m.opset)
    if own is None and not (schema and (schema.has_function or schema.has_context_dependent_function)):
        return None
    if is_random(m.facts.model, m.node) or list(subgraphs(m.node)):
        raise RuleDeclinedError("it is random, or has a body of its own")
    if own is not None:
        body = ir.serde.serialize_function(own)
        return _inline(m, op, body, m.node.inputs, {entry.name: entry for entry in body.attribute_proto})
    if m.node.op_type in _UNSTABLE:
        raise RuleDeclinedError("its body loses precision that the operator keeps")
    if m.node.op_type == "Attention" and m.attribute("is_causal") and m.get("past_key") is not None:
        raise RuleDeclinedError("its body and ONNX Runtime can disagree on a causal mask with a past")
    if m.node.op_type == "Celu" and m.attribute("alpha") < 0:
        raise RuleDeclinedError("its body and its formula differ for a negative alpha")
    if m.node.op_type == "LayerNormalization":
        return [_layer_norm(m, op)]
    # ONNX's bodies take their sums, squares and constants in the type of the data.
    widens = computes_in_half(m)
    inputs = wide_inputs(m, op) if widens else m.node.inputs
    defaults = {name: entry.default_value for name, entry in schema.attributes.items()}
    results = _inline(m, op, _body(m, schema, inputs), inputs, defaults)
    if _narrows(m, op):
        raise RuleDeclinedError("its body computes in a narrower type than that of its data")
    return cast_back(m, op, results) if widens else results


def _narrows(m: Match, op: Builder) -> bool:
    """Say whether the new nodes take numbers of the result's type through a float that cannot hold them."""
    dtype = m.facts.dtype(m.node.outputs[0])
    if dtype not in _BEYOND_FLOAT32:
        return False
    casts = [(node.inputs[0], node.outputs[0]) for node in op.nodes if node.op_type == "Cast"]
    return any(
        old is not None
        and m.facts.dtype(old) == dtype
        and m.facts.dtype(new) in (ir.DataType.FLOAT, *HALF_TYPES)
        for old, new in casts
    )


def _inline(
    m: Match,
    op: Builder,
    body: onnx.FunctionProto,
    inputs: Sequence[ir.Value | None],
    defaults: Mapping[str, onnx.AttributeProto],
) -> list[ir.Value | None]:
    versions = {e.domain: e.version for e in body.opset_import}
    ours = m.facts.model.opset_imports
    values = {name: value for name, value in zip(body.input, inputs, strict=False) if name}
    for node in body.node:
        if node.domain:
            fits = node.domain in ours and versions.get(node.domain) == ours[node.domain]
        else:
            written, here = (
                schema_of(node.op_type, "", opset) for opset in (versions.get("", m.opset), m.opset)
            )
            fits = written is not None and here is not None and _form(written) == _form(here)
        if not fits or node.overload or list(bodies(node)):
            raise RuleDeclinedError(f"its body's {node.op_type} cannot be written in the main graph")
        attributes = [one for given in node.attribute if (one := _attribute(m, defaults, given))]
        made = _copy(m, op, node, [values.get(name) for name in node.input], attributes)
        for name, value in zip(node.output, made, strict=True):
            if name:
                values[name] = value
            else:  # An omitted output can change what an operator does, as BatchNormalization's did.
                value.name = ""
    return [
        values.get(new) if is_used(old) else None
        for old, new in zip(m.node.outputs, body.output, strict=False)
    ]


def _form(schema: onnx.defs.OpSchema) -> object:
    """Versions of an operator that agree in this differ only in the types that they take."""
    if schema.name == "Constant":
        return None
    defaults = {name: entry.default_value.SerializeToString() for name, entry in schema.attributes.items()}
    # These attributes came with the 8-bit floats, and apply to nothing else.
    return [p.name for p in schema.inputs], {
        k: v for k, v in defaults.items() if k not in ("saturate", "round_mode")
    }


def _body(m: Match, schema: Any, inputs: Sequence[ir.Value | None]) -> onnx.FunctionProto:
    dependent = schema.has_context_dependent_function
    versions = (
        schema.context_dependent_function_opset_versions if dependent else schema.function_opset_versions
    )
    version = max((one for one in versions if one <= m.opset), default=min(versions))
    if dependent:
        types = [
            onnx.TypeProto()
            if value is None
            else onnx.helper.make_tensor_type_proto(m.dtype(value), m.facts.dims(value))
            for value in inputs
        ]
        node = ir.serde.serialize_node(m.node).SerializeToString()
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                version, node, [t.SerializeToString() for t in types]
            )
        except (RuntimeError, ValueError):
            data = b""
    else:
        data = schema.get_function_with_opset_version(version)
    proto: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    if not proto.node:
        raise RuleDeclinedError("ONNX has no body for this form of it")
    return proto


def _attribute(
    m: Match, defaults: Mapping[str, onnx.AttributeProto], given: onnx.AttributeProto
) -> ir.Attr | None:
    if not (name := given.ref_attr_name):
        return ir.serde.deserialize_attribute(given)

    source = m.node.attributes.get(name)
    if source is None and name in defaults and defaults[name].type:
        source = ir.serde.deserialize_attribute(defaults[name])
    return None if source is None else ir.Attr(given.name, source.type, source.value)


def _copy(
    m: Match, op: Builder, node: onnx.NodeProto, inputs: list[Any], attributes: list[ir.Attr]
) -> list[ir.Value]:
    if (node.op_type, node.domain) == ("Constant", ""):
        if (tensor := constant_of(ir.Node("", "Constant", [], attributes).outputs[0])) is None:
            raise RuleDeclinedError("its body needs an attribute that it omits")
        return [op.constant(tensor.numpy())]
    if (
        node.op_type == "CastLike"
        and m.facts.dtype(inputs[1])
        and all(entry.name == "saturate" and entry.value for entry in attributes)
    ):
        return [op.folded(op.cast(inputs[0], m.dtype(inputs[1])))]  # So that a constant stays one.
    return list(op.add(node.op_type, inputs, attributes, len(node.output), node.domain))


def _layer_norm(m: Match, op: Builder) -> ir.Value:
    """As the specification's text has it. Its body takes the variance without centring."""
    x = op.wide(m["X"])
    axes = list(range(m.attribute("axis") % m.rank("X"), m.rank("X")))
    centred = op.Sub(x, op.ReduceMean(x, axes=axes))
    spread = op.Sqrt(op.Add(op.ReduceMean(op.Mul(centred, centred), axes=axes), m.attribute("epsilon")))
    y = op.Mul(op.Div(centred, spread), op.wide(m["Scale"]))
    return op.cast(y if (bias := m.get("B")) is None else op.Add(y, op.wide(bias)), m.dtype("X"))
