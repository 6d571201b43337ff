"""Verdicts that must hold where the reference, the harness or the inputs are what is wrong."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import bringup
from tests.support import planted
from tests.support.command import bringup as command
from tests.support.models import chain, saved, text_model


def script_status(fault):
    return subprocess.run([sys.executable, fault.reproducer / "repro.py"], capture_output=True).returncode


def retyped(old, new):
    def run(path, feeds):
        model = onnx.load(path)
        for node in model.graph.node:
            node.op_type = new if node.op_type == old else node.op_type
        return planted.run_changed(model, path, feeds)

    return run


@pytest.mark.toolchain
def test_a_fault_of_the_reference_is_disputed_and_left_alone(tmp_path):
    path = saved(chain("Neg", "Tanh", "Abs"), tmp_path)
    wrong = f"{planted.__file__}:wrong_tanh"
    done = command("diagnose", path, "-b", "openvino", "--reference", wrong, "-o", tmp_path / "out")
    assert done.status == 1 and "1 disputed" in done.out
    assert done.out.index("onnx.reference agrees with the backend") < done.out.index("at tanh1")
    (report,) = (tmp_path / "out").glob("fault-*/issue.md")
    assert report.read_text().split("\n\n")[1].startswith("Disputed: onnx.reference agrees with the backend")


def test_a_fault_of_the_backend_has_its_second_opinion_and_its_sample(tmp_path):
    samples = [{"x": np.full((4, 8), value, np.float32)} for value in (30, 1)]
    (fault,) = bringup.diagnose(
        chain("Tanh", shape=(4, 8)), planted.wrong_tanh, tmp_path, inputs=samples
    ).faults
    assert (fault.disputed, fault.opinions) == (False, (bringup.Opinion("onnx.reference", "reference"),))
    assert fault.sample == bringup.check(chain("Tanh", shape=(4, 8)), inputs=samples).samples[1].label


@pytest.mark.toolchain
def test_repair_mends_all_but_the_disputed_node_unless_the_reference_is_trusted(tmp_path):
    model, backend = chain("Tanh", "Erf", "Abs"), retyped("Erf", "Sin")
    result = bringup.repair(model, backend, tmp_path / "a", reference=planted.wrong_tanh)
    assert (result.verdict, result.disputed_nodes) == ("repaired", ("tanh0",))
    touched = {*result.fallback_nodes, *(name for change in result.rewrites for name in change.nodes)}
    assert touched == {"erf1"}
    pool = """g (float[1,1,6,6] x) => (float[1,1,4,4] y) { [pool] y = AveragePool <kernel_shape = [3, 3],
        strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1> (x) }"""
    arguments = "repair", saved(text_model(pool, 18), tmp_path), "-b", "openvino", "--json", "-o"
    left, trusted = (
        command(*arguments, tmp_path / "b"),
        command(*arguments, tmp_path / "c", "--trust-reference"),
    )
    assert (left.status, left.json["verdict"], left.json["disputed_nodes"]) == (3, "unchanged", ["pool"])
    assert (trusted.status, trusted.json["verdict"], trusted.json["disputed_nodes"]) == (0, "repaired", [])


SELECTING = """g (float[4,8] x) => (float[4,8] y) <float z = {0}> {
    [neg] a = Neg(x) [cmp] m = Greater(a, z) [sel] s = Where(m, a, x)
    [act] e = Erf(s) [out] y = Add(e, x) }"""


@pytest.mark.parametrize("side", ["inputs", "outputs"])
@pytest.mark.parametrize(("old", "new", "node"), [("Erf", "Sin", "act"), ("Greater", "Less", "cmp")])
def test_no_node_is_blamed_for_a_type_that_only_a_cut_exposes(tmp_path, side, old, new, node):
    def only_floats(path, feeds):
        if side == "inputs":
            feeds = {name: value.astype(np.float32) for name, value in feeds.items()}
        outputs = retyped(old, new)(path, feeds)
        return [y.astype(np.float32) for y in outputs] if side == "outputs" else outputs

    result = bringup.diagnose(text_model(SELECTING), only_floats, tmp_path)
    assert ([fault.nodes for fault in result.faults], result.doubts) == ([(node,)], ())


@pytest.mark.parametrize("mix", [lambda y: y[::-1], lambda y: y[:1]], ids=["reversed", "first"])
def test_no_node_is_blamed_for_a_harness_that_mixes_outputs_up(tmp_path, mix):
    model = text_model("g (float[4] x) => (float[4] y, float[4] z) { a = Neg(x) y = Tanh(a) z = Sin(a) }")
    result = bringup.diagnose(model, lambda path, feeds: mix(planted.healthy(path, feeds)), tmp_path)
    assert (result.verdict, result.faults) == ("undecided", ()) and "in order" in result.doubts[0]


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "body",
    [
        "<int32 e = {3}, int32 k = {500}> { t = Mul(x, k) y = Pow(t, e) }",
        "<int32 k = {1000}> { t = Mul(x, k) s = Mul(t, t) y = Mul(s, t) }",
        "<int32 k = {60}> { t = Mul(x, k) s = Cast<to = 3>(t) y = Cast<to = 6>(s) }",
    ],
)
def test_generated_integers_do_not_overflow(body):
    model = text_model(f"g (int32[N] x) => (int32[N] y) {body}")
    result = bringup.check(model, "openvino", dims={"N": 32})
    assert result.verdict == "pass" and any("made smaller" in note for note in result.notes)
    y = bringup.run(model, "reference", dims={"N": 32}).outputs["y"]
    assert y.min() > 0


@pytest.mark.parametrize(
    "text",
    [
        "g (float[2,6] x, int64[2] s) => (float[a,b] y) { t = Tanh(x) y = Reshape(t, s) }",
        "g (float[N,6] x, int64[3] s) => (float[a,b,c] y) { y = Reshape(x, s) }",
        "g (float[2,6] x, int64[2] s) => (float[a,b,c,d] y) { y = Unsqueeze(x, s) }",
        "g (float[1,6,1] x, int64[2] s) => (float[a] y) { y = Squeeze(x, s) }",
        "g (float[7] x, int64[2] s) => (float[a] y, float[b] z) { y, z = Split(x, s) }",
    ],
)
def test_an_input_that_is_a_setting_gets_a_valid_value(text):
    assert bringup.check(text_model(text)).verdict == "pass"


@pytest.mark.parametrize(("scale", "verdict"), [(0.5, "fault"), (0.1, "drift")])
def test_a_tie_is_a_fault_only_where_it_is_exact(tmp_path, scale, verdict):
    def halves_up(path, feeds):
        model = onnx.load(path)
        values = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer} | feeds
        if model.graph.node[0].op_type != "QuantizeLinear":
            return planted.healthy(path, feeds)
        return [np.floor(values["x"] / values["s"] + 0.5).clip(0, 255).astype(np.uint8)]

    model = text_model(
        f"g (float[32] x) => (uint8[32] y) <float s = {{{scale}}}> {{ y = QuantizeLinear(x, s) }}"
    )
    x = np.float32(np.r_[np.arange(16) + 0.5, np.arange(16) + 0.3]) * np.float32(scale)
    assert bringup.diagnose(model, halves_up, tmp_path, inputs={"x": x}).verdict == verdict


def test_a_lost_sign_of_zero_is_blamed_on_the_node_that_lost_it(tmp_path):
    def subtracts_to_negate(path, feeds):
        model = onnx.load(path)
        for node in model.graph.node:
            if node.op_type == "Neg":
                node.op_type, node.input[:] = "Sub", ["nought", node.input[0]]
        model.graph.initializer.append(onnx.helper.make_tensor("nought", 1, [], [0]))
        return planted.run_changed(model, path, feeds)

    inputs = {"x": np.float32([[-1, 2, 3]])}
    model = chain("Relu", "Neg", "Reciprocal", "Atan", shape=(1, 3))
    (fault,) = bringup.diagnose(model, subtracts_to_negate, tmp_path, inputs=inputs).faults
    assert fault.nodes == ("neg1",) and "sign" in fault.message and script_status(fault) == 1
    assert (
        bringup.check(chain("Relu", "Neg", shape=(1, 3)), subtracts_to_negate, inputs=inputs).verdict
        == "pass"
    )


@pytest.mark.parametrize("backend", ["iree:target=rocm", "iree:target=cuda"])
def test_a_backend_that_is_set_up_wrongly_is_an_error(tmp_path, backend):
    done = command("diagnose", saved(chain("Relu"), tmp_path), "-b", backend, "-o", tmp_path / "out")
    assert done.status == 2 and "IREE refuses" in done.err


@pytest.mark.toolchain
@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_precision_is_used_or_refused(precision):
    model = text_model("g (float[64,64] x) => (float[64,64] y) { y = MatMul(x, x) }")
    try:
        result = bringup.check(model, f"openvino:precision={precision}")
    except bringup.BackendError as error:
        assert "silently" in str(error)  # Which it is depends on the CPU.
    else:
        assert result.samples[0].outputs[0].max_error > 1e-3


def test_a_pass_states_its_samples_and_sizes(tmp_path):
    path = saved(text_model("g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }"), tmp_path)
    result = bringup.diagnose(path, "ort", tmp_path / "out")
    sizes = {sample.shapes["x"] for sample in result.samples}
    assert result.verdict == "pass" and (1, 3) in sizes and len(sizes) > 1
    for job in ("check", "diagnose"):
        out = command(job, path, cwd=tmp_path).out
        assert all(f"x {list(size)}" in out for size in sizes)


@pytest.mark.slow
def test_a_spent_budget_still_says_that_the_model_fails(tmp_path):
    path = saved(chain("Neg", "Tanh", "Abs"), tmp_path)
    done = command("diagnose", path, "-b", f"{planted.__file__}:slow_on_parts", "--budget", "8", cwd=tmp_path)
    assert (
        done.status == 3 and "The model fails on seed 0: wrong-value" in done.out and "To resume" in done.out
    )
