import json
import subprocess
import sys
import time
from collections import defaultdict

import numpy as np
import onnx
import onnxruntime
import pytest

import bringup
from bringup.backends.abilities import KernelTime
from bringup.backends.ort import OnnxRuntime, compile_ort
from bringup.comparison.analysis import GraphAnalysis
from bringup.profiling.layers import nodes_of_kernels
from bringup.results.timing import Timing
from bringup.workers.timing import Repeats, time_runs
from tests.support import planted
from tests.support.command import ROOT
from tests.support.command import bringup as command
from tests.support.models import chain, saved, text_model

CNN = ROOT / "examples" / "cnn.onnxtxt"


class SlowOn(bringup.Backend):
    """Each run sleeps for each node that has one of these names or operators."""

    name = "slow"

    def __init__(self, *words):
        super().__init__()
        self.words = set(words)

    def compile(self, path):
        slow = sum(bool(self.words & {node.name, node.op_type}) for node in onnx.load(path).graph.node)
        run = compile_ort(path, "ORT_DISABLE_ALL", threads=1)
        return lambda feeds: (time.sleep(0.03 * slow) if slow else None, run(feeds))[1]


@pytest.mark.slow
def test_of_equal_nodes_the_slow_one_is_first_and_its_reproducer_shows_it(tmp_path):
    model = text_model("g (float[4] x) => (float[4] y) { [a] p = Tanh(x) [b] q = Tanh(p) [c] y = Tanh(q) }")
    result = bringup.profile(model, SlowOn("b"), tmp_path)
    assert (result.verdict, result.method) == ("measured", "cuts")
    assert result.layers[0].nodes == result.slowest.nodes == ("b",)
    assert sorted(layer.nodes for layer in result.layers) == [("a",), ("b",), ("c",)]
    assert result.accounted == sum(layer.seconds for layer in result.layers) / result.timing.seconds
    done = subprocess.run(
        [sys.executable, result.slowest.reproducer / "repro.py"],
        capture_output=True,
        cwd=ROOT,
        env={"PYTHONPATH": str(ROOT)},
    )
    assert (done.returncode, done.stdout[:17]) == (1, b"The backend takes"), done.stderr


class CostlyCalls(SlowOn):
    """As over a slow link: each call waits, and so does each array and each byte that it moves."""

    def compile(self, path):
        run = super().compile(path)

        def call(feeds):
            outputs = run(feeds)
            time.sleep(0.02 + sum(0.01 + 1e-7 * array.nbytes for array in (*feeds.values(), *outputs)))
            return outputs

        return call


WIDENS = """g (float[8] x) => (float y) <int64[1] times = {20000}> {
    [a] p = Sin(x) [b] q = Sum(p, x, p) [c] r = Tile(q, times) [d] s = Neg(r)
    [e] y = ReduceMax<keepdims = 0>(s) }"""


@pytest.mark.slow
def test_no_node_is_charged_with_the_cost_of_a_call(tmp_path):
    result = bringup.profile(text_model(WIDENS), CostlyCalls(), tmp_path)
    assert result.slowest is None and not list(tmp_path.glob("slow-*"))
    assert len(result.layers) == 5 and result.call_seconds


@pytest.mark.slow
def test_a_slow_node_is_found_behind_costly_calls_and_its_script_passes_once_it_is_not(tmp_path):
    slowest = bringup.profile(text_model(WIDENS), CostlyCalls("a"), tmp_path).slowest
    assert slowest.nodes == ("a",)
    script = [sys.executable, slowest.reproducer / "repro.py"]
    assert subprocess.run(script, cwd=ROOT, env={"PYTHONPATH": str(ROOT)}).returncode == 1
    model = onnx.load(slowest.reproducer / "model.onnx")
    model.graph.node[0].name = "quick"
    onnx.save(model, slowest.reproducer / "model.onnx")
    assert subprocess.run(script, cwd=ROOT, env={"PYTHONPATH": str(ROOT)}).returncode == 0


@pytest.mark.slow
def test_an_operator_that_times_a_call_may_be_the_slow_one(tmp_path):
    assert bringup.profile(chain("Sin", "Relu"), SlowOn("Relu"), tmp_path).slowest.nodes == ("relu1",)


@pytest.mark.parametrize("backend", ["ort", "ort:level=none"])
def test_the_unnamed_kernels_of_an_expanded_function_are_one_layer(tmp_path, backend):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21, "own" : 1]>
        g (float[1,4,8,8] x, bool c) => (float[1,4,8,8] y) <float[4] k = {1, 2, 3, 4}> {
            [swish] a = HardSwish(x) [mish] b = Mish(a) [norm] d = GroupNormalization<num_groups = 2>(b, k, k)
            [if] e = If(c) <
                then_branch = t () => (float[1,4,8,8] p) { p = Softplus(d) },
                else_branch = u () => (float[1,4,8,8] q) { q = Softplus(d) }>
            [call] f = own.F(e) [relu] y = Relu(f) }
        <domain: "own", opset_import: ["" : 21]> F (i) => (o) { t = Sin(i) [cos] u = Cos(t) o = Mish(u) }"""
    )
    layers = bringup.profile(model, backend, tmp_path).layers
    kernels = {layer.nodes: layer.kernel for layer in layers}
    assert sorted(kernels) == sorted((node.name,) for node in model.graph.node)
    assert kernels["mish",] == "Softplus+Tanh+Mul" and kernels["call",] == "Sin+Cos+Softplus+Tanh+Mul"
    assert all(layer.reference_seconds is not None for layer in layers)


@pytest.mark.slow
def test_a_rule_that_is_faster_is_found_and_its_command_works(tmp_path):
    model = text_model(
        "g (float[4] x) => (float[4] y) { [a] p = Sum(x, x, x) q = Tanh(p) [b] y = Sum(q, q, q) }"
    )
    faster = bringup.profile(model, SlowOn("Sum"), tmp_path / "out").slowest.faster
    assert (faster.rule, faster.nodes) == ("sum-to-adds", ("a", "b"))
    rewritten = bringup.rewrite(model, [faster.rule], nodes=faster.nodes).model
    assert [node.op_type for node in rewritten.graph].count("Sum") == 0


@pytest.mark.slow
def test_a_faster_form_that_the_backend_gets_wrong_is_not_offered(tmp_path):
    class WrongAdd(SlowOn):
        def compile(self, path):
            run, is_wrong = super().compile(path), b"Add" in path.read_bytes()
            return lambda feeds: [output + is_wrong for output in run(feeds)]

    model = text_model("g (float[4] x) => (float[4] y) { y = Sum(x, x, x) }")
    slowest = bringup.profile(model, WrongAdd("Sum"), tmp_path).slowest
    assert "sum-to-adds" in slowest.rules_tried
    assert slowest.faster is None


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("wrong_tanh", "wrong-value"), ("segfaults_on_tanh", "crash")])
def test_a_model_that_is_wrong_or_does_not_run_fails(tmp_path, name, kind):
    done = command("profile", saved(chain("Tanh"), tmp_path), "-b", planted.backend(name), cwd=tmp_path)
    assert (done.status, done.out[:4]) == (1, "FAIL")
    assert kind in done.out and "bringup diagnose" in done.out


@pytest.mark.toolchain
def test_the_dense_convolution_is_first_on_tvm_and_the_tuned_pipeline_agrees(tmp_path):
    report = command("profile", CNN, "-b", "tvm", "-o", tmp_path, "--json").json
    first = report["layers"][0]
    assert (first["nodes"], first["multiply_adds"]) == (["dense"], 32 * 32 * 9 * 56 * 56)
    assert first["seconds"] > first["reference_seconds"] > 0
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert bringup.check(CNN, "tvm:pipeline=tuned").verdict == "pass"


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "text",
    [
        "g (float[n,6] x, float[6,7] w) => (float[n,7] y) { p = MatMul(x, w) y = Softmax(p) }",
        "g (float[3,40] x) => (float y, int64[3,1] z) { y = ReduceSum<keepdims=0>(x) z = ArgMax<axis=1>(x) }",
        "g (float[2,9] x) => (float[2,9] y) <int64 a = {1}> { y = CumSum(x, a) }",
    ],
)
def test_the_tuned_pipeline_is_right_on_dynamic_sizes_reductions_and_scans(text):
    assert bringup.check(text_model(text), "tvm:pipeline=tuned").verdict == "pass"


@pytest.mark.toolchain
def test_the_tuned_pipeline_schedules_a_kernel_and_its_script_stands_alone(tmp_path):
    from bringup.backends.tvm import Tvm, import_relax

    names = {}
    exec(Tvm({"pipeline": "tuned"}).script(), names)
    text = names["tune_tvm"](import_relax(onnx.parser.parse_model(CNN.read_text()))).script()
    assert "T.parallel" in text and "T.vectorized" in text


@pytest.mark.parametrize("backend", ["ort", "openvino"])
def test_a_profiler_names_the_model_s_own_nodes_once_each(tmp_path, backend):
    model = onnx.parser.parse_model(CNN.read_text())
    for info in list(model.graph.input[1:]):  # As constants, the weights let convolutions be fused.
        shape = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        weight = np.random.default_rng(0).standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, info.name))
        model.graph.input.remove(info)
    result = bringup.profile(model, backend, tmp_path)
    assert result.method == "profiler"
    groups = sorted(layer.nodes for layer in result.layers if layer.nodes)
    assert ("widen", "rectify") in groups
    assert sorted(sum(groups, ())) == sorted(node.name for node in model.graph.node)


@pytest.mark.parametrize("backend", ["ort", "openvino"])
def test_a_product_that_is_fused_with_its_bias_keeps_both_nodes(tmp_path, backend):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]> g (float[1,64,256] x) => (float[1,64,256] y) {
        [a] p = MatMul(x, w) [b] q = Add(p, k) [c] r = Sin(q) [d] s = MatMul(r, w) [e] y = Add(s, k) }"""
    )
    for name, shape in {"w": (256, 256), "k": (256,)}.items():
        weight = np.random.default_rng(0).standard_normal(shape, np.float32) / 16
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    layers = bringup.profile(model, backend, tmp_path).layers
    assert sorted(layer.nodes for layer in layers if layer.nodes) == [("a", "b"), ("c",), ("d", "e")]


def test_kernel_times_are_those_of_onnx_runtime_s_own_trace(tmp_path, monkeypatch):
    traces, end = [], onnxruntime.InferenceSession.end_profiling

    def end_and_read(session):
        with open(path := end(session)) as file:
            traces.extend(json.load(file))
        return path

    monkeypatch.setattr(onnxruntime.InferenceSession, "end_profiling", end_and_read)
    path = saved(
        text_model("g (float[900] x) => (float[900] y) { [a] p = Sin(x) [b] y = Tanh(p) }"), tmp_path
    )
    kernels = OnnxRuntime().kernel_times(path, {"x": np.ones(900, np.float32)}, 3)
    times = defaultdict(list)
    for event in traces:
        times[event["name"]].append(event["dur"] / 1e6)
    assert [(one.names[0], one.seconds) for one in kernels] == [
        (name, sorted(times[f"{name}_kernel_time"][1:])[1]) for name in "ab"
    ]


def test_a_fused_kernel_takes_the_nodes_between_its_inputs_and_its_output():
    model = bringup.graph.from_text(
        "g (float[4] x) => (float[4] y) { [a] p = Neg(x) [b] q = Erf(p) [c] r = Mul(q, p) [d] y = Abs(r) }"
    )
    kernels = [
        KernelTime("Neg", 1, ("a", "p"), ()),
        KernelTime("Gelu", 1, ("fused", "r"), ("p",)),
        KernelTime("Reorder", 1),
        KernelTime("Abs", 1, ("d", "y"), ("r",)),
    ]
    groups = nodes_of_kernels(GraphAnalysis(model), kernels)
    assert [[node.name for node in group] for group in groups] == [["a"], ["b", "c"], [], ["d"]]


@pytest.mark.toolchain
def test_a_pytorch_model_is_profiled_by_its_calls(tmp_path):
    result = bringup.profile(f"{ROOT}/examples/classifier.py:build", "fx:aot_eager", tmp_path)
    assert (result.verdict, result.method) == ("measured", "cuts")
    assert result.layers and all(layer.reference_seconds for layer in result.layers)


def test_runs_stop_at_their_limits():
    assert time_runs(lambda: None, 0.0, Repeats(0, 4, 60)).runs == 4
    assert time_runs(lambda: 1 / 0, 9.0, Repeats(1, 4, 5)) == Timing(9.0, 9.0, 9.0, 0)
