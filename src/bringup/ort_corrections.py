"""Edits that make ONNX Runtime compute what a model means, where its own kernels are known not to.

- On x86 without VNNI, products with an int8 operand add their terms in pairs, in 16 bits, which saturate.
  Those of two uint8 operands are exact on every CPU, so int8 values and zero points are shifted up by 128.
- ReduceMax and ReduceMin drop a NaN or keep it, by its place and the width of the CPU's vectors.
- A chain of float16 nodes is computed in float32 and rounded only at outputs, so that exposing a value
  changes the result. Here every float16 value is rounded, whether it is an output or not.

Reproducers hold copies of these functions, so they follow the rule in backends/scripts.py.
"""

from typing import Any


def may_need_correcting(data: bytes) -> bool:
    """Look at a serialised model, without the cost of importing onnx."""
    import re

    operators = rb"Integer|QLinear|QGemm|QAttention|DynamicQuantize|ReduceM(ax|in)"
    # The type 10, float16, as protobuf writes it for a value, for a tensor and for an attribute.
    float16 = rb"\x12.\x0a.\x08\x0a|\x10\x0a[\x2a\x42\x4a]|(to|type)\x18\x0a"
    return re.search(operators + b"|" + float16, data, re.S) is not None


def correct_node(node: Any, types: dict[str, int]) -> list[Any]:
    """Return nodes that compute what a node should. `types` has ONNX's element types by name."""
    import numpy as np
    import onnx

    # The place of each integer operand, with that of its zero point. None is the output.
    operands: dict[str, dict[int | None, int]] = {
        "MatMulInteger": {0: 2, 1: 3},
        "ConvInteger": {0: 2, 1: 3},
        "QLinearMatMul": {0: 2, 3: 5, None: 7},
        "QLinearConv": {0: 2, 3: 5, None: 7},
        "QGemm": {0: 2, 3: 5, None: 8},
        "QAttention": {1: 7},
        "MatMulIntegerToFloat": {0: 4, 1: 5},
        "DynamicQuantizeMatMul": {1: 3},
        "DynamicQuantizeLSTM": {1: 9, 2: 11},
    }
    kinds = onnx.TensorProto
    result = next(filter(None, node.output), "")
    nodes: list[Any] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{result}/corrected_{len(nodes)}"
        nodes.append(onnx.helper.make_node(op, inputs, [name], **attributes))
        return name

    def number(value: float, kind: int) -> str:
        array = np.array(value, onnx.helper.tensor_dtype_to_np_dtype(kind))
        return add("Constant", value=onnx.numpy_helper.from_array(array))

    def shifted(name: str, by: int, to: int) -> str:
        return add("Cast", add("Add", add("Cast", name, to=kinds.INT32), number(by, kinds.INT32)), to=to)

    def add_like_node(op: str, inputs: list[str]) -> str:
        name = add(op, *inputs, domain=node.domain)
        nodes[-1].attribute.extend(node.attribute)
        return name

    inputs = list(node.input)
    if node.op_type in ("ReduceMax", "ReduceMin") and not node.domain:
        if (kind := types.get(inputs[0])) not in (kinds.FLOAT, kinds.DOUBLE, kinds.FLOAT16):
            return [node]
        plain = add_like_node(node.op_type, inputs)
        nans = add_like_node("ReduceMax", [add("Cast", add("IsNaN", inputs[0]), to=kinds.FLOAT), *inputs[1:]])
        add("Where", add("Greater", nans, number(0, kinds.FLOAT)), number(np.nan, kind), plain)
        nodes[-1].output[0] = result
        return nodes
    signed = []
    for place, zero in operands.get(node.op_type, {}).items():
        names = [inputs[at] for at in (place, zero) if at is not None and at < len(inputs)]
        if node.domain in ("", "com.microsoft") and kinds.INT8 in map(types.get, names):
            signed.append(place)
            inputs += [""] * (zero + 1 - len(inputs))
            inputs[zero] = (
                shifted(inputs[zero], 128, kinds.UINT8) if inputs[zero] else number(128, kinds.UINT8)
            )
            if place is not None:
                inputs[place] = shifted(inputs[place], 128, kinds.UINT8)
    if not signed:
        return [node]
    unsigned = add_like_node(node.op_type, inputs)
    if None in signed:
        shifted(unsigned, -128, kinds.INT8)
    nodes[-1].output[:] = node.output
    return nodes


def round_outputs(node: Any, types: dict[str, int], halves: set[str]) -> list[Any]:
    """Rename a node's float16 outputs, and return the nodes that round them under their old names.

    ONNX Runtime widens a lone float16 Identity along with its neighbours, but never two in a row.
    `halves` gathers the values that may be float16: after a contrib operator no type is inferred.
    """
    import onnx

    half = onnx.TensorProto.FLOAT16
    nodes = []
    reads_half = any(name in halves or types.get(name) == half for name in node.input)
    is_cast = any(attribute.name == "to" and attribute.i == half for attribute in node.attribute)
    may_be = is_cast or (reads_half and not any(word in node.op_type for word in ("Sequence", "Optional")))
    for at, name in enumerate(node.output):
        if (
            name
            and node.op_type != "Constant"
            and (types.get(name) == half or (may_be and not types.get(name)))
        ):
            halves.add(name)
            node.output[at] = f"{name}/unrounded"
            nodes.append(onnx.helper.make_node("Identity", [f"{name}/unrounded"], [f"{name}/rounded"]))
            nodes.append(onnx.helper.make_node("Identity", [f"{name}/rounded"], [name]))
    return nodes


def corrected(data: bytes) -> bytes | None:
    """Return a serialised model with the corrections, or None if it needs none."""
    if not may_need_correcting(data):
        return None
    import onnx
    import onnx.inliner

    model = onnx.load_from_string(data)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)  # Inside a function, no type is known.
    if not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.add(version=17)
    if any(entry.domain in ("", "ai.onnx") and entry.version < 9 for entry in model.opset_import):
        return None  # It has no IsNaN, and no integer products.
    types: dict[str, int] = {}
    halves: set[str] = set()

    def correct(graph: Any, typed: Any, is_body: bool = True) -> bool:
        described = (*typed.input, *typed.value_info, *typed.output)
        others = {
            info.name: -1 for info in described if info.type.WhichOneof("value") not in (None, "tensor_type")
        }
        types.update({info.name: info.type.tensor_type.elem_type for info in described} | others)
        types.update({tensor.name: tensor.data_type for tensor in typed.initializer})
        changed = False
        nodes = []
        for node, twin in zip(graph.node, typed.node, strict=True):
            for attribute, other in zip(node.attribute, twin.attribute, strict=True):
                changed |= attribute.HasField("g") and correct(attribute.g, other.g)
            nodes += correct_node(node, types)
            # Outputs are rounded anyway, and a lone node's reproducer can then use plain ONNX Runtime.
            if len(graph.node) > 1 or is_body:
                nodes += round_outputs(nodes[-1], types, halves)
        changed |= len(nodes) > len(graph.node)
        made = onnx.GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(made.node)
        return changed

    is_changed = correct(model.graph, onnx.shape_inference.infer_shapes(model).graph, is_body=False)
    return bytes(model.SerializeToString()) if is_changed else None
