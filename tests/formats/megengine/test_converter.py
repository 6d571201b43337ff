"""The converter, on dumps that MegEngine made."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from bringup.formats.emit import ConversionError
from bringup.formats.megengine.convert import CONVERTERS, convert_dump
from bringup.formats.megengine.dump import read_dump
from bringup.formats.megengine.ops_math import MODES
from tests.formats.megengine.stored import CONVERTED, DUMPS, edited
from tests.support.command import ROOT


@pytest.mark.parametrize("name", CONVERTED)
def test_a_conversion_gives_megengines_values(name):
    dump = read_dump(DUMPS / f"{name}.npz")
    converted = convert_dump(dump, name)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(ir.to_proto(converted.model).SerializeToString(), options)
    feeds = {key: dump.values[number] for key, number in converted.inputs.items()}
    tolerance = 3e-3 if name == "float16" else 1e-5
    for key, number in converted.outputs.items():
        (actual,) = session.run([key], feeds)
        np.testing.assert_allclose(actual, dump.values[number], tolerance, tolerance, False, key, strict=True)


def test_every_operator_and_mode_is_in_a_stored_dump_and_in_the_manual():
    operators = [one for name in CONVERTED for one in read_dump(DUMPS / f"{name}.npz").operators]
    assert {one.type for one in operators} == set(CONVERTERS)
    assert {one.parameters["mode"] for one in operators if one.type == "Elemwise"} == set(MODES)
    page = (ROOT / "docs/formats.md").read_text()
    assert [name for name in (*CONVERTERS, *MODES) if f"`{name.removesuffix('Forward')}`" not in page] == []


def test_nodes_are_named_after_their_modules_and_shape_arithmetic_is_gone():
    graph = convert_dump(read_dump(DUMPS / "cnn-plain.npz"), "cnn").model.graph
    assert graph.node("4.body.1.BatchNorm").op_type == "BatchNormalization"
    assert [value.name for value in (*graph.inputs, *graph.outputs)] == ["x", "y"]
    assert not {"Shape", "Slice", "Concat"} & {node.op_type for node in graph}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("refused-operators", ["'Elemwise' (mode 'SIN')", "'Cumsum' (unknown", "'Argsort' (unknown"]),
        ("refused-nchw88", ["converted: 'ConvBias' (format 'NCHW88')."]),
        ("refused-int8", ["'QuantizedS8'"]),
    ],
)
def test_all_that_is_unsupported_is_named_at_once(name, words):
    with pytest.raises(ConversionError) as caught:
        convert_dump(read_dump(DUMPS / f"{name}.npz"), name)
    assert [word for word in words if word not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("operator", "change", "words"),
    [
        ("ConvolutionForward", {"mode": "CONVOLUTION"}, "mode 'CONVOLUTION'"),
        ("ConvolutionForward", {"novel": 1}, "unknown parameter 'novel'"),
        ("ConvolutionForward", {"pad_h": 0}, r"MegEngine gives float32\[2,4,8,8\]"),
        ("BatchNormForward", {"fwd_mode": "TRAINING"}, "fwd_mode 'TRAINING'"),
        ("BatchNormForward", {"scale": 2}, "scale '2'"),
        ("PoolingForward", {"format": "NHWC"}, "format 'NHWC'"),
        ("Elemwise", {"mode": "\x1b[2J"}, r"mode '\\x1b\[2J'"),
    ],
)
def test_an_unknown_parameter_or_value_is_named(tmp_path, operator, change, words):
    def edit(graph, _):
        next(one for one in graph["operators"] if one["type"] == operator)["parameters"].update(change)

    with pytest.raises(ConversionError, match=words):
        convert_dump(read_dump(edited("cnn-plain", tmp_path / "dump.npz", edit)), "cnn")
