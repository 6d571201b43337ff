import numpy as np
import pytest

import bringup
from bringup import RunError, Session, graph
from bringup.backends.tvm import Tvm
from bringup.deployment.specialise import setting_inputs, specialise, variant_key
from bringup.graph.symbols import accepts, generalise
from tests.deployment.common import BACKENDS, DYNAMIC, affine_inputs, assert_affine, random, reference
from tests.support.models import text_model

SHAPES = [
    ((3, 4), (4, 5), (3, 5)),
    ((6, 2), (2, 7), (1, 7)),
    ((1, 9), (9, 2), (4, 1)),
    ((8, 3), (3, 6), (8, 6)),
]
INVALID = [((3, 4), (5, 2), (3, 2)), ((3, 4), (4, 5), (2, 5))]


@pytest.mark.parametrize("backend", BACKENDS)
def test_open_shapes_are_right_or_refused(backend):
    with Session(DYNAMIC, backend) as session:
        for shapes in SHAPES:
            feeds = affine_inputs(*shapes)
            assert_affine(session.run(feeds)["Y"], feeds)
        for shapes in INVALID:
            with pytest.raises(RunError):
                session.run(affine_inputs(*shapes))


class Counting(Tvm):
    def compile(self, path):
        with open(self.log, "a") as log:
            log.write(".")
        return super().compile(path)


@pytest.mark.toolchain
def test_one_build_serves_many_shapes_and_the_others_are_kept(tmp_path):
    backend = Counting()
    backend.log = tmp_path / "compiles"
    with Session(DYNAMIC, backend) as session:
        for n in range(1, 7):
            feeds = affine_inputs((n, n + 1), (n + 1, 2 * n), (n, 2 * n))
            assert_affine(session.run(feeds)["Y"], feeds)
        assert backend.log.read_text() == ".."  # The first shapes, then all others.
        for _ in range(3):
            session.run(affine_inputs(*SHAPES[1]))
        assert backend.log.read_text() == "..."


def test_dimensions_are_named_by_their_true_equalities():
    _, signature = generalise(graph.load(DYNAMIC))
    (rows, inner), (same, columns) = signature["X"], signature["A"]
    assert inner == same and signature["B"] == (rows, columns) and len({rows, inner, columns}) == 3
    for shapes, wanted in ((SHAPES[0], True), (SHAPES[1], False), (((0, 4), (4, 5), (0, 5)), False)):
        assert accepts(signature, dict(zip("XAB", shapes, strict=True))) is wanted


@pytest.mark.parametrize(
    "body",
    [
        "<int64[1] a = {1}, int64[1] b = {3}> { y = Slice(x, a, b) }",
        "<int64[2] s = {-1, 8}> { y = Reshape(x, s) }",
        "{ s = Shape(x) y = Reshape(x, s) }",
    ],
)
def test_operators_that_compute_with_sizes_are_not_generalised(body):
    assert generalise(graph.from_text(f"g (float[n,4] x) => (float[?,?] y) {body}")) is None


@pytest.mark.toolchain
def test_inputs_that_decide_shapes_are_part_of_the_key_and_data_is_not():
    model = graph.from_text(
        "g (float[?] x, int64[2] s) => (float[?,?] y, int64[2] t, int64[2] s)"
        "{ r = Reshape(x, s) t = Shape(r) y = Expand(r, t) }"
    )
    assert setting_inputs(model) == ("s",)
    feeds = {"x": random(6), "s": np.array([2, 3])}
    assert variant_key(feeds, ["s"]) == variant_key(feeds | {"x": random(6) + 1}, ["s"])
    assert variant_key(feeds, ["s"]) != variant_key(feeds | {"s": np.array([3, 2])}, ["s"])
    with Session(model, "tvm") as session:
        for shape in ([2, 3], [3, 2]):
            outputs = session.run(feeds | {"s": np.array(shape)})
            np.testing.assert_array_equal(outputs["y"], feeds["x"].reshape(shape))
            assert outputs["t"].tolist() == outputs["s"].tolist() == shape


@pytest.mark.toolchain
def test_a_mask_that_selects_nothing_is_no_obstacle():
    text = "g (float[4] x, int64[n,1] i, float[n] u) => (float[4] y) { v = Neg(u) y = ScatterND(x, i, v) }"
    with Session(text_model(text), "tvm") as session:
        for count, expected in ((0, [1, 1, 1, 1]), (2, [-1, -1, 1, 1])):
            feeds = {"x": np.ones(4, "f"), "i": np.arange(count)[:, None], "u": np.ones(count, "f")}
            assert session.run(feeds)["y"].tolist() == expected


def test_a_shape_that_depends_on_the_data_is_never_built_in():
    text = "g (float[?] x) => (int64[2] y) { n = NonZero(x) s = Shape(n) y = Add(s, s) }"
    fixed = specialise(graph.load(text_model(text)), {"x": np.float32([1, 0, 1])})
    assert reference(fixed, {"x": np.float32([1, 1, 1])})["y"].tolist() == [2, 6]


def test_values_that_bodies_capture_survive_folding():
    text = """g (float[?] x, bool c) => (int64[1] y) { s = Shape(x) d = Add(s, s)
        y = If(c) <then_branch = a () => (int64[1] p) { p = Neg(d) },
                   else_branch = b () => (int64[1] q) { q = Abs(s) }> }"""
    feeds = {"x": random(3), "c": np.array(True)}
    fixed = specialise(graph.load(text_model(text)), feeds)
    assert bringup.run(fixed, inputs=feeds).outputs["y"].tolist() == [-6]
