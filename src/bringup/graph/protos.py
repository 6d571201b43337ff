"""The edge between protobuf and onnx-ir, with the forms that onnx-ir cannot hold by itself."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from bringup.errors import ModelError
from bringup.text import quote

MAX_DENSE_ELEMENTS = 2**28
# Where a value keeps, serialised, a type that onnx-ir has no class for, such as ZipMap's.
FOREIGN_TYPE = "bringup.foreign_type"

Body = onnx.GraphProto | onnx.FunctionProto


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_bodies(proto: onnx.ModelProto) -> Iterator[Body]:
    """Yield the main graph, each function, and every graph nested in them."""
    pending: list[Body] = [*proto.functions, proto.graph]
    while pending:
        body = pending.pop()
        yield body
        pending.extend(inner for node in body.node for inner in bodies(node))


def stored_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for body in all_bodies(proto):
        yield from getattr(body, "initializer", ())
        yield from (entry.t for node in body.node for entry in node.attribute if entry.HasField("t"))


def is_foreign(kind: onnx.TypeProto) -> bool:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return is_foreign(kind.sequence_type.elem_type)
        case "optional_type":
            return is_foreign(kind.optional_type.elem_type)
        case "map_type" | "opaque_type":
            return True
    return False


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Convert a valid model, changing `proto` on the way. Sparse tensors become dense."""
    foreign: dict[str, bytes] = {}
    for body in all_bodies(proto):
        described = list(body.value_info)
        if isinstance(body, onnx.GraphProto):
            described += [*body.input, *body.output]
            body.initializer.extend(_densify(sparse) for sparse in body.sparse_initializer)
            body.ClearField("sparse_initializer")
        for info in described:
            if is_foreign(info.type):
                foreign[info.name] = info.type.SerializeToString()
                info.ClearField("type")
            elif info.type.HasField("tensor_type") and not info.type.tensor_type.elem_type:
                info.ClearField("type")  # onnx-ir cannot write a shape that has no type.
        for node in body.node:
            if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "sparse_value":
                dense = onnx.helper.make_attribute("value", _densify(node.attribute[0].sparse_tensor))
                node.attribute[0].CopyFrom(dense)
    model = ir.serde.deserialize_model(proto)
    if foreign:
        for value in (*model.graph.inputs, *(v for node in model.graph for v in node.outputs)):
            if value.name in foreign:
                value.meta[FOREIGN_TYPE] = foreign[value.name]
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    values = (*model.graph.inputs, *model.graph.outputs)
    for value, info in zip(values, (*proto.graph.input, *proto.graph.output), strict=True):
        if FOREIGN_TYPE in value.meta:
            info.type.ParseFromString(value.meta[FOREIGN_TYPE])
    return proto


def _densify(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    if math.prod(sparse.dims) > MAX_DENSE_ELEMENTS:
        raise ModelError(
            f"the sparse tensor {quote(name)} has over {MAX_DENSE_ELEMENTS:,} elements when dense. "
            "Store it as a dense tensor in external data."
        )
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise ModelError(f"the sparse tensor {quote(name)} is in external data. Store it in the model.")
    values = onnx.numpy_helper.to_array(sparse.values)
    indices = onnx.numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return onnx.numpy_helper.from_array(dense, name)
