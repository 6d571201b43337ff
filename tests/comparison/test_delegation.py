"""A backend that leaves its work to a host is told from one that does it."""

import numpy as np
import pytest

import bringup
from bringup import graph
from bringup.backends.abilities import AssignedOp, Assignment
from bringup.backends.work_taken import work_assigned
from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.compare import Side
from bringup.comparison.delegation import left_to_host
from bringup.comparison.runner import BackendRunner, TimeLimit
from bringup.formats.registry import open_model
from bringup.frame.wiring import open_backend
from bringup.workarounds.setup import Setup
from bringup.workers.staging import ModelFiles
from bringup.workers.workspace import Workspace

NO_NODE = "took no node"
NO_PRODUCT = "took none of this model's convolutions"
LAYERS = """g (float[n,4] x) => (float[n,4] y) <float[4,4] w = {1,0,2,1,3,1,0,2,1,1,0,2,3,1,2,0}> {
    [product] p = MatMul(x, w)  [tanh] t = Tanh(p)  [unread] u = Neg(t)  [erf] y = Erf(t) }"""
FEEDS = {"x": np.ones((2, 4), np.float32)}


def said_of(backend, model=LAYERS, feeds=FEEDS):
    backend = open_backend(backend)
    model = graph.from_text(model) if isinstance(model, str) else model
    with Workspace() as workspace:
        runner = BackendRunner(backend, workspace.start(backend), ModelFiles(workspace.folder), TimeLimit())
        return left_to_host(Side(GraphAnalysis(model), runner), feeds)


def assert_says(said, wanted):
    assert wanted in said if wanted else said == ""


@pytest.mark.parametrize(
    "spec",
    ["ort", "reference", "sim:format=float16", "ort:provider=cuda", "ort:provider=cpu,fallback=allow"],
)
def test_a_backend_with_no_host_is_not_asked(spec):
    class NoWorkers:
        backend = open_backend(spec)

    assert left_to_host(Side(GraphAnalysis(graph.from_text(LAYERS)), NoWorkers()), FEEDS) == ""


@pytest.mark.parametrize(
    ("spec", "wanted"),
    [
        ("split:node:product=sim:format=float16", ""),
        ("split:node:tanh=sim:format=float16", NO_PRODUCT),
        ("split:node:unread=sim:format=float16", NO_NODE),
        ("split:node:tanh=ort,host=reference", NO_PRODUCT),
        ("split:node:tanh=reference,host=ort", ""),
        ("split:node:product=reference,host=ort", NO_PRODUCT),
        ("split:node:tanh=ort,host=sim:format=float16", ""),
        ("split:node:product=sim:target=hlscnn", NO_NODE),
    ],
)
def test_a_split_is_about_the_backends_that_are_not_its_host(spec, wanted):
    assert_says(said_of(spec), wanted)


@pytest.mark.parametrize(
    ("nodes", "wanted"), [(("tanh",), ""), (("product",), NO_PRODUCT), (("product", "tanh", "erf"), NO_NODE)]
)
@pytest.mark.parametrize("reference", ["reference", "sim:format=float16"])
def test_a_repair_is_about_its_host_whatever_it_falls_back_on(nodes, wanted, reference):
    repaired = Setup(fallback_nodes=nodes).backend(open_backend("ort"), open_backend(reference))
    assert_says(said_of(repaired), wanted)


def test_any_node_is_enough_in_a_model_whose_only_product_is_of_constants():
    model = """g (float[2,2] x) => (float[2,2] y) <float[2,2] w = {1,2,3,4}> {
        p = MatMul(w, w)  [sum] y = Add(x, p) }"""
    assert said_of("split:node:sum=sim:format=float16", model, {"x": np.ones((2, 2), np.float32)}) == ""


@pytest.mark.parametrize(("node", "wanted"), [("product", ""), ("tanh", NO_PRODUCT), ("unread", NO_NODE)])
@pytest.mark.parametrize("dims", [None, {"n": 2}])
def test_an_artifact_is_judged_as_the_split_that_made_it(node, wanted, dims, tmp_path):
    spec = f"split:node:{node}=ort,host=reference"
    made = bringup.compile(graph.from_text(LAYERS), spec, tmp_path / "artifact", dims=dims)
    result = bringup.check(graph.from_text(LAYERS), artifact=made.path, inputs=FEEDS)
    assert result.verdict == ("undecided" if wanted else "pass") and wanted in " ".join(result.notes)


def test_a_simulated_target_must_take_something():
    assert NO_NODE in said_of("sim:target=hlscnn")
    convolution = "g (float[1,1,2,2] x) => (float[1,1,2,2] y) <float[1,1,1,1] w = {2}> { y = Conv(x, w) }"
    assert said_of("sim:target=hlscnn", convolution, {"x": np.ones((1, 1, 2, 2), np.float32)}) == ""


class Npu(bringup.Backend):
    name = "npu"
    known_options = ("takes",)

    def compile(self, path):
        return open_backend("reference").compile(path)

    def assign(self, path):
        taken = self.options["takes"].split()
        nodes = graph.load(path).graph
        return Assignment(tuple(AssignedOp("op", 0 if n.name in taken else None, (n.name,)) for n in nodes))


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"takes": ""}, NO_NODE),
        ({"takes": "tanh erf"}, NO_PRODUCT),
        ({"takes": "product"}, ""),
        ({}, "could not be told"),
    ],
)
def test_a_backend_of_the_users_is_asked_through_assign(options, wanted):
    assert_says(said_of(Npu(options)), wanted)


@pytest.mark.parametrize(
    ("taken", "left", "is_taken"),
    [
        (AssignedOp("Add", 0, ("product",)), AssignedOp("MatMul", None, ("product",)), False),
        (AssignedOp("Add", 0, ("product",)), AssignedOp("MatMul", None), False),
        (AssignedOp("aten.mm.default", 0), AssignedOp("aten.view.default", None, ("product",)), True),
        (AssignedOp("fused", 0), AssignedOp("other", None, ("erf",)), True),
        (AssignedOp("fused", 0), AssignedOp("other", None), False),
    ],
)
def test_a_node_that_the_toolchain_takes_apart_is_where_its_product_is(taken, left, is_taken):
    assert work_assigned(graph.from_text(LAYERS), Assignment((taken, left))).multiply_adds == is_taken


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("y = Det(x)", NO_NODE),
        ("p = MatMul(x, x)  y = Det(p)", ""),
        ('t = Tanh(x)  p = Einsum<equation = "ii,jj->">(t, t)  y = Neg(p)', NO_PRODUCT),
    ],
)
def test_a_provider_that_may_fall_back_is_asked(body, wanted):
    model = f"g (float[4,4] x) => (float y) {{ {body} }}"
    assert_says(said_of("qnn:fallback=allow", model, {"x": np.ones((4, 4), np.float32)}), wanted)


@pytest.mark.toolchain
def test_openvino_has_a_host_only_behind_another_device():
    hosted = {"HETERO:NPU,CPU": True, "AUTO:GPU,CPU": True, "HETERO:CPU": False, "AUTO": False, "GPU": False}
    assert {name: bool(open_backend(f"openvino:device={name}").falls_back_on) for name in hosted} == hosted

    class Core:
        def query_model(self, *_):
            return {"conv": "CPU", "relu": "NPU"}

    assert open_backend("openvino:device=HETERO:NPU,CPU")._taken(Core(), None) == {"relu"}


@pytest.mark.toolchain
def test_pytorch_backends_must_take_calls_too():
    import torch

    class Layers(torch.nn.Module):
        def forward(self, x):
            return torch.mm(x, x).sigmoid()

    class Undelegated(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(0)

    layers, undelegated = (
        open_model((kind(), (torch.ones(4, 4),)), None, "fx").model for kind in (Layers, Undelegated)
    )
    product, sigmoid = (node.name for node in layers.graph)
    compiler = open_backend("fx:aot_eager")
    assert said_of(compiler.falling_back([sigmoid]), layers) == ""
    assert NO_PRODUCT in said_of(compiler.falling_back([product]), layers)
    assert NO_NODE in said_of(compiler.falling_back([product, sigmoid]), layers)
    assert NO_NODE in said_of("executorch", undelegated)
    assert said_of("executorch:delegate=portable", undelegated) == ""
