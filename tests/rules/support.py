import numpy as np
import onnx
from onnx import helper

from bringup import graph
from bringup.rules import apply_rules, find_rules
from tests.formats.relay.support import run


def parse(text, opset=18):
    return graph.from_text(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')


def build(nodes, feeds, constants=None, opset=18, outputs=("y",), free=()):
    """Make a model of nodes. The axes in `free` of its first input have no fixed size."""
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [f"d{axis}" if axis in free and not at else size for axis, size in enumerate(array.shape)],
        )
        for at, (name, array) in enumerate(feeds.items())
    ]
    weights = [onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in (constants or {}).items()]
    body = helper.make_graph(
        nodes, "g", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], weights
    )
    proto = helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return graph.load(onnx.shape_inference.infer_shapes(proto))


def node(op, inputs, outputs="y", **attributes):
    return helper.make_node(op, inputs.split(" "), outputs.split(), **attributes)


def ops(model):
    return [one.op_type for one in model.graph]


def rewritten(model, *rules, **options):
    return apply_rules(model, find_rules(rules), **options)


def assert_same(original, edited, feeds, tolerance=1e-4):
    assert [v.name for v in edited.graph.outputs] == [v.name for v in original.graph.outputs]
    onnx.checker.check_model(graph.to_bytes(edited), full_check=True)
    for got, want in zip(run(edited, feeds), run(original, feeds), strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)
