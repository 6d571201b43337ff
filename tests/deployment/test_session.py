import os

import numpy as np
import pytest

from bringup import InputError, Session, UsageError, graph
from bringup.errors import RunError
from tests.graph.common import CHAIN, floats

X, BIAS = floats([0.1, 0.2, 0.3, 0.4]), floats(1, 2, 3, 4)
Y = np.tanh(X * BIAS) + BIAS


@pytest.fixture(scope="module")
def session():
    with Session(graph.from_text(CHAIN), "ort") as opened:
        yield opened


def test_inputs_by_place_by_name_or_both(session):
    for outputs in (
        session.run(X, BIAS),
        session.run(X, bias=BIAS),
        session(bias=BIAS, x=X),
        session.run({"x": X, "bias": BIAS}),
        session.run(X[0].tolist(), BIAS),
    ):
        assert list(outputs) == ["y"]
        np.testing.assert_allclose(outputs["y"], Y, rtol=1e-6)
    assert any("batch axis" in note for note in session.notes)


@pytest.mark.parametrize(
    ("positional", "named", "words"),
    [
        ([X], {}, "no value for the input 'bias'"),
        ([X, BIAS, X], {}, "Too many"),
        ([X, BIAS], {"x": X}, "given twice"),
        ([X], {"bais": BIAS}, "Did you mean 'bias'"),
    ],
)
def test_bad_inputs_are_refused(session, positional, named, words):
    with pytest.raises(InputError, match=words):
        session.submit(*positional, **named)


def test_futures_keep_their_own_inputs(session):
    bias, futures = BIAS.copy(), []
    for _ in range(5):
        futures.append(session.submit(X, bias))
        bias += 1
    for step, future in enumerate(futures):
        np.testing.assert_allclose(future.result()["y"], Y + step, rtol=1e-6)


def test_only_what_the_outputs_need_is_computed():
    model = graph.from_text(
        '<ir_version: 8, opset_import: ["" : 17, "mine" : 1]> g (float b, float a) => (float y) '
        "{ n = Neg(a)  y = mine.Missing(n, b) }"
    )
    with Session(model, "ort", outputs=[graph.find_value(model, "n"), "a"]) as session:
        assert session.run(a=2) == session.run(7, 2) == {"n": -2, "a": 2}
    with pytest.raises(UsageError, match="closed"):
        session.run(a=2)


def test_it_compiles_once_elsewhere_and_survives_a_crash():
    from bringup.backends.base import Backend

    class Counting(Backend):
        name, compiles = "counting", 0

        def compile(self, path):
            self.compiles += 1
            return lambda feeds: [np.array([self.compiles, os.getpid()]) if feeds["x"] else os.abort()]

        def script(self):
            return ""

    with Session(graph.from_text("g (float x) => (float y) { y = Neg(x) }"), Counting()) as session:
        results = [session.run(1), session.submit(1).result(), session.run(1)]
        assert {tuple(result["y"]) for result in results} == {(1, results[0]["y"][1])}
        assert results[0]["y"][1] != os.getpid()
        with pytest.raises(RunError, match="SIGABRT") as caught:
            session.submit(0).result()
        assert caught.value.kind == "crash"
        assert session.run(1)["y"][0] == 1
