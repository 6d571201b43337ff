from pathlib import Path

import numpy as np
import onnx
import pytest

import bringup as library
from bringup.backends.ort import Reference
from tests.precision.models import (
    cnn,
    encoder,
    halved,
    images,
    norm_model,
    normal,
    on_onnxruntime,
    quantised,
    sentences,
)
from tests.support import planted
from tests.support.command import bringup
from tests.support.models import saved, text_model

COS_FLOOR = "g (float16[3] x) => (float16[3] y) { [cos] c = Cos(x) [floor] y = Floor(c) }"
SMALL = {"x": np.float16([0.001, 0.01, 1])}


def scales(op, factor, backend=planted.healthy):
    """Return a backend on which each node of an operator is a few percent off."""

    def run(path, feeds):
        model = onnx.load(path)
        for node in [node for node in model.graph.node if node.op_type == op]:
            y, node.output[0] = node.output[0], f"{node.output[0]}_raw"
            lines = [
                ("Constant", [], f"{y}_f"),
                ("CastLike", [f"{y}_f", f"{y}_raw"], f"{y}_k"),
                ("Mul", [f"{y}_raw", f"{y}_k"], y),
            ]
            for kind, inputs, output in lines:
                model.graph.node.append(
                    onnx.helper.make_node(
                        kind, inputs, [output], **({} if inputs else {"value_float": factor})
                    )
                )
        onnx.save(model, changed := f"{path}.changed")
        return backend(changed, feeds)

    return run


@pytest.mark.parametrize(
    "text",
    [
        COS_FLOOR,
        "g (float[3] x) => (float[3] y) { h = Cast<to=10>(x) c = Cos(h) f = Floor(c) y = Cast<to=1>(f) }",
        """g (float16[3] x) => (float16[3] y) <bool yes = {1}> { y = If(yes) <
            then_branch = a () => (float16[3] p) { c = Cos(x) p = Floor(c) },
            else_branch = b () => (float16[3] q) { q = Identity(x) }> }""",
    ],
)
def test_the_reference_rounds_every_value_whether_or_not_it_is_an_output(text, tmp_path):
    x = SMALL["x"].astype(np.float16 if "(float16[3] x" in text else np.float32)
    assert Reference().compile(saved(text_model(text), tmp_path))({"x": x})[0].tolist() == [1, 1, 0]


@pytest.mark.parametrize("backend", ["tvm", "ort"])
def test_a_backend_may_round_every_value_or_keep_float32(backend, tmp_path):
    assert library.repair(text_model(COS_FLOOR), backend, tmp_path, inputs=SMALL).verdict == "unchanged"


def test_a_backend_may_not_skip_a_rounding_that_the_model_asks_for():
    model = text_model("g (float[64] x) => (float[64] y) { h = Cast<to=10>(x) y = Cast<to=1>(h) }")
    assert library.check(model, lambda _, feeds: [feeds["x"]]).verdict == "fail"


def test_the_tolerance_follows_the_arithmetic_and_not_the_type_of_the_outputs():
    rtols = [
        library.check(model, backend, inputs=images(0)).samples[0].outputs[0].rtol
        for model, backend in ((cnn(), "ort"), (halved(cnn()), "ort"), (cnn(), "sim:format=float16"))
    ]
    assert rtols[0] == 1e-4 and 4 / 1024 < rtols[1] == rtols[2] <= 16 / 1024


@pytest.mark.toolchain
def test_a_models_own_overflow_is_named_and_no_node_is_blamed(tmp_path):
    result = library.diagnose(halved(norm_model()), "openvino", tmp_path, inputs={"x": normal(4, 16)})
    assert (result.faults, result.doubts, result.overflow.node, result.overflow.is_the_models) == (
        (),
        (),
        "square",
        True,
    )


def test_the_simulator_fails_on_an_overflow_and_names_it(tmp_path):
    done = bringup("check", saved(norm_model(), tmp_path), "-b", "sim:format=float16", env={"COLUMNS": "200"})
    assert (
        done.status == 1
        and "overflows float16, from Pow 'square' on" in done.out
        and "Most harmful: #1, square" in done.out
    )


def test_an_overflow_on_the_backend_is_drift_and_is_repaired(tmp_path):
    feeds = {"x": normal(4, 16)}
    result = library.diagnose(norm_model(), "sim:format=float16", tmp_path, inputs=feeds)
    assert (result.verdict, result.overflow.node) == ("drift", "square")
    repaired = library.repair(norm_model(), "sim:format=float16", tmp_path / "repair", inputs=feeds)
    assert repaired.fallback_nodes == ("square", "mean", "root")


def test_a_saturated_mask_is_harmless(tmp_path):
    result = library.diagnose(encoder(), "sim:format=float16", tmp_path, inputs=sentences(0))
    assert (result.verdict, result.overflow, result.drift) == ("pass", None, None)


def test_the_simulator_rounds_as_a_float16_model_does():
    feeds = images(0)
    simulated = library.run(cnn(), "sim:format=fp16", inputs=feeds).outputs["y"]
    assert np.array_equal(simulated, library.run(halved(cnn()), "reference", inputs=feeds).outputs["y"])
    assert not np.allclose(simulated, on_onnxruntime(cnn(), feeds), rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "feeds", "op", "node"),
    [
        (lambda: halved(encoder()), sentences(0), "Softmax", "softmax"),
        (lambda: halved(encoder()), sentences(0), "Add", "masked"),  # The mask that it adds excuses nothing.
        (lambda: halved(norm_model()), {"x": normal(4, 16)}, "Tanh", "bend"),  # After an overflow.
    ],
)
def test_a_small_fault_in_float16_stays_visible(model, feeds, op, node, tmp_path):
    result = library.diagnose(model(), scales(op, 1.03), tmp_path, inputs=feeds)
    assert [fault.nodes for fault in result.faults] == [(node,)]


def test_a_fault_beside_a_mask_is_found_on_a_float16_backend(tmp_path):
    def simulated(path, feeds):
        return library.open_backend("sim:format=float16").compile(Path(path))(feeds)

    result = library.diagnose(encoder(), scales("Tanh", 1.03, simulated), tmp_path, inputs=sentences(0))
    assert [fault.nodes for fault in result.faults] == [("bend",)]


@pytest.mark.parametrize("text", ["float8", "fixed<0,3>", "fixed", "adaptivfloat<4,4>"])
def test_an_unknown_format_is_refused(text):
    with pytest.raises(library.BackendError, match="is not a number format"):
        library.open_backend(f"sim:format={text}")


def test_a_kernel_that_adds_a_residual_before_rounding_has_no_fault(tmp_path):
    model = quantised(cnn(activation=False), [images(0)], tmp_path)

    def fuses(path, feeds):
        graph = (fused := onnx.load(path)).graph
        makers = {node.output[0]: node for node in graph.node}
        for add in (node for node in graph.node if node.op_type == "Add" and "c" in makers):
            if all(name in makers for name in ("c_QuantizeLinear_Output", add.input[0])):
                add.input[0] = "c"
        return planted.run_changed(fused, path, feeds)

    assert library.diagnose(model, fuses, tmp_path / "out", inputs=images(0)).verdict == "drift"
