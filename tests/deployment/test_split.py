import numpy as np
import pytest

import bringup as library
from bringup import Session, graph
from bringup.backends.registry import resolve
from bringup.deployment.split import Split
from bringup.frame.wiring import open_backend
from bringup.graph.partition import partition
from bringup.graph.shapes import dims_of
from tests.deployment.common import DYNAMIC, affine_inputs, assert_affine, random, with_weights
from tests.support.models import chain, random_graph, text_model


@pytest.mark.parametrize("seed", range(6))
def test_any_assignment_of_nodes_computes_the_same(seed, tmp_path):
    rng, model = np.random.default_rng(seed), graph.load(random_graph(40, seed))
    graph.save(model, tmp_path / "model.onnx")
    sides = [resolve("reference") for _ in range(3)]
    split = Split(sides[0], nodes={node.name: sides[rng.integers(3)] for node in model.graph})
    feeds = {"x": random(3, 4), "y": random(3, 4) + 1}
    whole, parts = (backend.compile(tmp_path / "model.onnx")(feeds) for backend in (sides[0], split))
    np.testing.assert_array_equal(parts, whole)
    for backend, piece in split.pieces(model):
        assert all(split.nodes[node.name] is backend for node in piece.nodes)


def test_independent_nodes_of_a_side_share_a_piece_and_equal_dimensions_a_name():
    model = graph.from_text(
        """g (float[?,4] x) => (float[?,4] y) { [a] p = Sin(x) [b] q = Erf(p) [c] r = Cos(p)
            [d] s = Erf(r) [e] y = Add(q, s) }"""
    )
    pieces = partition(model, lambda node: node.op_type == "Erf")
    assert [[node.name for node in piece.nodes] for piece in pieces] == [["a", "c"], ["b", "d"], ["e"]]
    first, second = map(dims_of, pieces[2].model.graph.inputs)
    assert first == second and isinstance(first[0], str)


@pytest.mark.toolchain
def test_outputs_may_be_inputs_constants_and_captured_values():
    model = text_model(
        """g (float[2] x, bool c) => (float[2] x, float[2] k, float[2] y, float[2] p) <float[2] k = {1, 2}> {
            [a] p = Neg(x) [dead] d = Sin(p)
            [b] y = If(c) <then_branch = t () => (float[2] u) { u = Add(p, k) },
                           else_branch = e () => (float[2] v) { v = Abs(x) }> }"""
    )
    assert library.check(model, "split:node:a=openvino,host=ort", samples=2).verdict == "pass"


@pytest.mark.toolchain
def test_open_shapes_cross_the_cuts_of_a_session_and_of_one_artifact(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    backend = "split:node:product=iree,node:sum=tvm"
    made = library.compile(DYNAMIC, backend, tmp_path / "artifact")
    assert [piece.backend for piece in made.pieces] == ["iree", "tvm"]
    for source in ((DYNAMIC, backend), (made.path,)):
        with Session(*source) as session:
            for shapes in (((3, 4), (4, 5), (3, 5)), ((6, 2), (2, 7), (1, 7))):
                assert_affine(session.run(feeds := affine_inputs(*shapes))["Y"], feeds)


@pytest.mark.toolchain
def test_a_shape_from_the_host_reaches_a_compiler_as_a_constant():
    model = text_model(
        """g (float[n] x) => (float[?] y) <int64[1] second = {1}, int64[2] ends = {1, 0}> {
            [find] i = NonZero(x) [size] s = Shape(i) [count] m = Gather(s, second)
            pads = Mul(m, ends) y = Pad(x, pads) }"""
    )
    host = resolve("reference")
    with Session(
        model, Split(resolve("tvm"), nodes=dict.fromkeys(["find", "size", "count"], host))
    ) as session:
        assert session.run(np.float32([0, 5, 0]))["y"].tolist() == [0, 0, 5, 0]
        assert session.run(np.float32([4, 5, 0]))["y"].tolist() == [0, 0, 4, 5, 0]


def wrong_on_sigmoid(path, feeds):
    import onnx
    from onnx.reference import ReferenceEvaluator

    wrong = any(node.op_type == "Sigmoid" for node in onnx.load(path).graph.node)
    return [value + wrong for value in ReferenceEvaluator(path).run(None, feeds)]


def test_diagnose_blames_the_region_on_a_faulty_backend(tmp_path):
    model = with_weights("g (float[2,4] x) => (float[2,4] y) { a = Tanh(x) b = Erf(a) y = Sigmoid(b) }")
    parts = library.offload(model, "nnapi", tmp_path / "parts.onnx").output
    backend = Split(resolve("ort"), regions={"nnapi": resolve(wrong_on_sigmoid)})
    (fault,) = library.diagnose(parts, backend, tmp_path / "out").faults
    assert (fault.kind, fault.nodes) == ("wrong-value", ("nnapi_1",))
    backend.regions["nnapi_1"] = resolve("reference")
    assert library.check(parts, backend).verdict == "pass"


@pytest.mark.toolchain
def test_options_and_devices_go_to_the_right_parts():
    backend = open_backend(
        "split:a=[tvm:pipeline=zero,cpu=generic],b=iree@ssh://me@h,host=openvino", "rpc://h:1"
    )
    assert [part.label for part in backend.parts] == [
        "openvino",
        "tvm:pipeline=zero,cpu=generic@rpc://h:1",
        "iree@ssh://me@h",
    ]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("split:", "nothing is placed"),
        ("split:nnapi", "incomplete"),
        ("split:nnapi=ort,nnapi=tvm", "repeated"),
        ("split:nnapi=ort", "Partition it first"),
        ("split:node:rel0=ort", "Did you mean 'relu0'"),
    ],
)
def test_a_split_that_places_nothing_is_refused(spec, cause):
    with pytest.raises(library.BackendError, match=cause):
        library.run(chain("Relu"), spec)
