"""Quantised operators such as QLinearConv, written as a float operator between quantisers."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bringup.graph.emit import NodeList
from bringup.graph.walk import constant_of, opset_of

CONTRIB = "com.microsoft"  # Its quantisers take an axis and 16 bits at any opset.
PER_AXIS_OPSET, SIXTEEN_BIT_OPSET = 13, 21


@dataclass(frozen=True)
class _Form:
    """Places among a node's inputs. A scale follows each operand, and a zero point each scale."""

    op: str
    operands: tuple[int, ...]
    output_scale: int
    bias: int | None = None


_FORMS = {
    "QLinearConv": _Form("Conv", (0, 3), 6, bias=8),
    "QLinearMatMul": _Form("MatMul", (0, 3), 6),
    "QGemm": _Form("Gemm", (0, 3), 7, bias=6),
    "QLinearWhere": _Form("Where", (1, 4), 7),
    "QLinearConcat": _Form("Concat", (), 0),
    **{f"QLinear{op}": _Form(op, (0, 3), 6) for op in ("Add", "Mul")},
    **{
        f"QLinear{op}": _Form(op, (0,), 3)
        for op in "Sigmoid LeakyRelu Softmax AveragePool GlobalAveragePool".split()
    },
}


def expand_operator_form(model: ir.Model) -> bool:
    """Do that in place, so that each quantiser is a node that can be taken out. Say if any was."""
    names = NodeList.beside(model)
    nodes = [
        node
        for node in model.graph
        if node.op_type in _FORMS and not node.attributes.get_int("channels_last")
    ]
    for node in nodes:
        emit = names.apart()
        result = _expanded(emit, node, (opset_of(model) or 0) >= PER_AXIS_OPSET)
        if any(one.domain for one in emit.nodes):
            model.opset_imports.setdefault(CONTRIB, 1)
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], emit.nodes, node.outputs, [result])
    return bool(nodes)


def _expanded(emit: NodeList, node: ir.Node, has_axis: bool) -> ir.Value:
    form = _FORMS[node.op_type]
    inputs = [*node.inputs, *[None] * 9]
    weight_axis = {"Conv": 0, "Gemm": 1 - (node.attributes.get_int("transB") or 0)}.get(form.op, -1)

    def dequantised(
        data: ir.Value | None, scale: ir.Value | None, zero: ir.Value | None, axis: int, like: ir.Value | None
    ) -> ir.Value:
        tensor = None if like is None else constant_of(like)
        if tensor is None or tensor.size == 1:
            return emit("DequantizeLinear", data, scale, zero)
        return emit("DequantizeLinear", data, scale, zero, axis=axis, domain="" if has_axis else CONTRIB)

    places = form.operands or range(2, len(node.inputs), 3)
    operands = [
        dequantised(inputs[at], inputs[at + 1], inputs[at + 2], weight_axis, inputs[at + 1]) for at in places
    ]
    if form.bias is not None and (bias := inputs[form.bias]) is not None:
        scale = emit(
            "Mul", emit("Mul", inputs[1], inputs[4]), np.float32(node.attributes.get_float("alpha") or 1)
        )
        operands.append(emit("Mul", emit.cast(bias, ir.DataType.FLOAT), scale))
    attributes = {
        key: value for key, value in node.attributes.items() if key not in ("channels_last", "opset")
    }
    result = emit(form.op, *([inputs[0]] if form.op == "Where" else []), *operands, **attributes)
    emit.nodes[-1].name = node.name
    if inputs[form.output_scale] is None:
        return result
    return emit("QuantizeLinear", result, inputs[form.output_scale], inputs[form.output_scale + 1])
