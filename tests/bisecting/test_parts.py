"""The search, the older headers and the size limit, each by itself."""

import itertools
from pathlib import Path

import pytest

from bringup import graph
from bringup.bisecting.environments import open_environments
from bringup.bisecting.models import forms_of, header_of
from bringup.bisecting.search import Boundary
from bringup.errors import SetupError


def test_the_range_is_the_narrowest_that_the_skips_allow():
    for first, skips in itertools.product(range(1, 8), itertools.product([False, True], repeat=6)):
        line = [False, *(None if skip else at >= first for at, skip in enumerate(skips, 1)), True]
        boundary, asked = Boundary(len(line)), []
        boundary.narrow(lambda at, line=line, asked=asked: asked.append(at) or line[at])
        assert boundary.low == max(at for at, changed in enumerate(line) if changed is False)
        assert boundary.high == line.index(True)
        assert len(asked) == len(set(asked)) <= 3 + sum(skips)


@pytest.mark.parametrize(
    ("opset", "node", "headers"),
    [
        (18, "Neg(x)", [(10, 18), (8, 18), (7, 13)]),
        (18, "ReduceMax<keepdims = 0>(x)", [(10, 18), (8, 18)]),  # Its axes became an input at 18.
        (21, "Relu(x)", [(10, 21), (7, 14)]),
        (11, "Softmax(x)", [(10, 11), (6, 11)]),
    ],
)
def test_a_header_is_lowered_only_as_far_as_the_operators_stay_the_same(tmp_path, opset, node, headers):
    text = f'<ir_version: 10, opset_import: ["" : {opset}]> g (float[3] x) => (y) {{ y = {node} }}'
    (path := tmp_path / "model.onnxtxt").write_text(text.replace("(y)", "(float[] y)"))
    assert list(map(header_of, forms_of(graph.load(path)))) == headers


class HundredBytes:
    identity = "python"

    def create(self, folder, requirements):
        Path(folder, "file").write_bytes(bytes(100))


def test_the_cache_keeps_what_was_used_last_and_is_held_by_one_job(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (draft := tmp_path / "bringup/environments/.bringup-killed").mkdir(parents=True)
    with open_environments(HundredBytes(), 250) as environments:
        for name in "abac":
            environments.get([name])
        assert [environments.holds([name]) for name in "abc"] == [True, False, True]
        assert not draft.exists()
        with pytest.raises(SetupError, match="another bisection"), open_environments(HundredBytes(), 0):
            pass
    with open_environments(HundredBytes(), 0) as environments:
        assert (place := environments.get(["d"])).exists()
    assert not place.exists()
