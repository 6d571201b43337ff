"""Checks of what a file stores: its names, its attributes and the data of its tensors."""

import functools
import math
from typing import Any

import onnx
import onnx_ir as ir

from bringup.errors import ModelError
from bringup.graph.protos import all_bodies, stored_tensors
from bringup.graph.schemas import schema_of
from bringup.text import quote

AGAIN = "Export the model again."
_TYPE_NAME = onnx.AttributeProto.AttributeType.Name


def check_names(proto: onnx.ModelProto) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes, which nothing can write back."""
    pending = [proto]
    while pending:
        for field, content in pending.pop().ListFields():
            if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
                continue
            items = content if hasattr(content, "extend") else [content]
            if field.type == field.TYPE_STRING:
                if bytes in map(type, items):
                    raise ModelError(f"it is corrupt: one {field.name} in it is not UTF-8 text. {AGAIN}")
            elif field.message_type.name != "TensorProto":  # Listing its fields would copy the data.
                pending += items


def check_attributes(proto: onnx.ModelProto) -> None:
    opset = next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), 0)
    for body in all_bodies(proto):
        for node in body.node:
            for entry in node.attribute:
                wanted = {} if node.domain else _attribute_types(node.op_type, opset)
                if not entry.type or wanted.get(entry.name, entry.type) != entry.type:
                    raise ModelError(
                        f"the attribute {quote(entry.name)} of node {quote(node.name)} has the wrong type"
                        + (
                            f"; it must be {_TYPE_NAME(wanted[entry.name]).lower()}."
                            if entry.name in wanted
                            else "."
                        )
                        + f" {AGAIN}"
                    )


@functools.cache
def _attribute_types(op_type: str, opset: int) -> dict[str, int]:
    if (schema := schema_of(op_type, "", opset)) is None:
        return {}
    attributes: dict[str, Any] = schema.attributes
    return {name: int(entry.type) for name, entry in attributes.items()}


def check_external_places(proto: onnx.ModelProto) -> None:
    """Refuse external data in the rare places where its path would escape the loader's guard."""
    attributes = [entry for body in all_bodies(proto) for node in body.node for entry in node.attribute]
    defaults = [entry for function in proto.functions for entry in function.attribute_proto]
    rare = [
        *(entry.t for entry in defaults),
        *(t for entry in (*attributes, *defaults) for t in entry.tensors),
    ]
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in rare):
        raise ModelError("a list or default attribute refers to external data. Store it in the model.")


def check_tensors(proto: onnx.ModelProto) -> None:
    for tensor in stored_tensors(proto):
        if not tensor.data_type or min(tensor.dims, default=0) < 0:
            raise ModelError(f"the tensor {quote(tensor.name)} has no valid type or shape. {AGAIN}")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _check_external_keys(tensor)
            continue
        if tensor.data_type == onnx.TensorProto.STRING:
            held = len(tensor.string_data)
            needed = math.prod(tensor.dims)
        else:
            wrapped = ir.serde.TensorProtoTensor(tensor)
            held = len(tensor.raw_data) if tensor.HasField("raw_data") else _typed_bytes(wrapped)
            needed = wrapped.nbytes
        if held != needed:
            raise ModelError(f"the data of tensor {quote(tensor.name)} does not fit its shape. {AGAIN}")


def _check_external_keys(tensor: onnx.TensorProto) -> None:
    """onnx passes over a key that it does not know, so a damaged `offset` would read other weights."""
    for index, entry in reversed(list(enumerate(tensor.external_data))):
        if entry.key.startswith("prepacked"):  # ONNX Runtime's cache of the same weights.
            del tensor.external_data[index]
        elif entry.key not in ("location", "offset", "length", "checksum", "basepath"):
            raise ModelError(
                f"the external data of {quote(tensor.name)} has the unknown key {quote(entry.key)}. {AGAIN}"
            )


def _typed_bytes(tensor: ir.serde.TensorProtoTensor) -> int:
    # Each stored number fills at most 8 bytes. Asking for more would allocate from a false shape.
    if tensor.nbytes > 8 * tensor.raw.ByteSize():
        return -1
    try:
        return len(tensor.tobytes())
    except ValueError:
        return -1
