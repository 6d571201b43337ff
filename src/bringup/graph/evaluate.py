"""Working out one node before the model runs: its values on constants, or else their types and shapes."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper

from bringup.graph.run_time_sizes import corrected_types
from bringup.graph.schemas import output_types
from bringup.graph.shapes import Dims, Inferred, from_type_proto, to_type_proto
from bringup.graph.walk import name_of, writes
from bringup.ort_corrections import corrected

Arrays = Mapping[str, NDArray[Any]]


def evaluate(node: ir.Node, opset: int, feeds: Arrays) -> Arrays | None:
    """Return the node's outputs by name, or None if they cannot be computed.

    ONNX Runtime computes them, since `onnx.reference` gets some operators wrong.
    """
    if any(array.dtype.kind not in "biuf" for array in feeds.values()) or _traps(node, feeds):
        return None
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    names = list(map(name_of, writes(node)))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    graph = helper.make_graph([ir.serde.serialize_node(node)], "constant", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    data = model.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    try:
        session = onnxruntime.InferenceSession(corrected(data) or data, options, ["CPUExecutionProvider"])
        results: list[Any] = session.run(names, dict(feeds))
    except Exception:  # It has a class for each status, and no common base.
        return None
    return dict(zip(names, results, strict=True)) if all(isinstance(r, np.ndarray) for r in results) else None


def _traps(node: ir.Node, feeds: Arrays) -> bool:
    """Say whether an integer division would raise SIGFPE. This runs in the user's own process."""
    if node.op_type not in ("Div", "Mod") or any(array.dtype.kind not in "iu" for array in feeds.values()):
        return False
    top, bottom = (feeds[name_of(value)] for value in node.inputs if value is not None)
    return not bottom.all() or bool((bottom == -1).any() and (top == np.iinfo(top.dtype).min).any())


def measure(node: ir.Node, dims: Dims | None) -> NDArray[np.int64] | None:
    """Return what a Shape or a Size gives for these dimensions, if all that it reads are fixed."""
    if dims is None:
        return None
    read = dims[node.attributes.get_int("start") : node.attributes.get_int("end")]
    sizes = [dim for dim in read if isinstance(dim, int)]
    if len(sizes) < len(read):
        return None
    return np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64)


def infer_node(
    node: ir.Node, schema: onnx.defs.OpSchema, inputs: Mapping[str, Inferred], constants: Arrays
) -> dict[str, Inferred]:
    """Return the types and run-time shapes of a node's outputs. Raise ValueError if it is not valid."""
    proto = ir.serde.serialize_node(node)
    types = {name: to_type_proto(one) for name, one in inputs.items()}
    data = {name: onnx.numpy_helper.from_array(array) for name, array in constants.items()}
    results = output_types(schema, proto, types, data)
    results |= corrected_types(proto, types | results, constants.get)
    return {name: from_type_proto(kind) or Inferred(None, None) for name, kind in results.items()}
