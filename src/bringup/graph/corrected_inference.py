"""ONNX's shape inference on a whole model, with the sizes of `run_time_sizes` and all that follows from them.

Inference takes no corrections. So a node that it gets wrong is replaced by new inputs of the right
types, and it runs again. A model with no such node is inferred once.
"""

import functools
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import onnx
import onnx.inliner

from bringup.graph.protos import all_bodies, bodies
from bringup.graph.run_time_sizes import SUSPECT_OPERATORS, corrected_types

STAND_IN = "bringup.run_time_size/"  # How the names of the new inputs start.
_Constants = Mapping[str, onnx.TensorProto | onnx.AttributeProto]


def infer_corrected(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model with inferred types, which is not for running. `proto` keeps the replacements."""
    is_suspect = has_suspects(proto)
    if proto.functions and has_suspects(onnx.ModelProto(functions=proto.functions)):
        # Inference does not give the types inside a function, which differ from call to call.
        proto.CopyFrom(onnx.inliner.inline_local_functions(proto))
    while True:  # Each round but the last removes a suspect.
        typed: onnx.ModelProto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
        if not is_suspect or not _replace_wrong(proto.graph, proto.graph, typed.graph, {}, {}):
            return typed
        for body in all_bodies(proto):  # What a body states may have come from the same inference.
            computed = {name for node in body.node for name in node.output}
            for info in (*body.value_info, *(body.output if isinstance(body, onnx.GraphProto) else ())):
                if info.name in computed and info.type.HasField("tensor_type"):
                    info.type.tensor_type.ClearField("shape")


def has_suspects(proto: onnx.ModelProto) -> bool:
    return any(node.op_type in SUSPECT_OPERATORS for body in all_bodies(proto) for node in body.node)


def _replace_wrong(
    main: onnx.GraphProto,
    graph: onnx.GraphProto,
    typed: onnx.GraphProto,
    outer_types: Mapping[str, onnx.TypeProto],
    outer_constants: _Constants,
) -> bool:
    """Replace the nodes that have wrong sizes and come after no other such. Say whether there were any."""
    own = {info.name: info.type for info in (*typed.value_info, *typed.output, *typed.input)}
    own |= {t.name: onnx.helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}
    constants = {**outer_constants, **{tensor.name: tensor for tensor in graph.initializer}}
    types = ChainMap(own, dict(outer_types))
    lookup = functools.partial(_array, constants)
    stale: set[str] = set()
    wrong = []
    for place, (node, twin) in enumerate(zip(graph.node, typed.node, strict=True)):
        inner = list(zip(bodies(node), bodies(twin), strict=True))
        # A body may read any earlier value.
        is_after_wrong = bool(stale) and (bool(inner) or not stale.isdisjoint(node.input))
        if node.op_type == "Constant" and node.attribute and node.output:
            constants[node.output[0]] = node.attribute[0]
        elif is_after_wrong or any(_replace_wrong(main, *pair, types, constants) for pair in inner):
            stale.update(filter(None, node.output))
        elif found := corrected_types(node, types, lookup):
            stale.update(found)
            wrong.append((place, found))
    for place, found in reversed(wrong):
        del graph.node[place]
        for name, kind in found.items():
            stand_in = main.input.add(name=f"{STAND_IN}{len(main.input)}", type=kind)
            graph.node.insert(place, onnx.helper.make_node("Identity", [stand_in.name], [name]))
    return bool(stale)


def _array(constants: _Constants, name: str) -> Any:
    held: Any = constants.get(name)
    if isinstance(held, onnx.AttributeProto):
        held = onnx.helper.get_attribute_value(held)
    if isinstance(held, onnx.TensorProto):
        return None if held.data_location == held.EXTERNAL else onnx.numpy_helper.to_array(held)
    return held
