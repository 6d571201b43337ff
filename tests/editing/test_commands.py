import json

import numpy as np
import onnx
import pytest

from bringup import graph
from bringup.cli.main import run
from tests.graph.common import CHAIN, evaluate, floats, names, proto_of, weighty
from tests.support.command import bringup


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a command in this process, in a folder that holds m.onnx."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    graph.save(graph.from_text(CHAIN), "m.onnx")

    def call(line, status=0):
        actual = run(line.split())
        out, err = capsys.readouterr()
        assert actual == status, err
        return json.loads(out) if "--json" in line else out + err

    return call


def test_inspect(command):
    facts = command("inspect m.onnx --node tanh --depth 0 --json")["models"][0]
    assert facts["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["N", 4]}
    assert (facts["parameters"], facts["operators"]) == (4, {"Add": 1, "Mul": 1, "Tanh": 1})
    assert [node["name"] for node in facts["neighbourhood"]] == ["tanh"]
    assert "float32[2,4]" in command("inspect m.onnx --dim N=2")
    assert "> Mul mul" in command("inspect m.onnx --node m*")
    assert names(graph.from_text(command("inspect m.onnx --text")).graph) == ["mul", "tanh", "add"]
    assert "Did you mean 'tanh'" in command("inspect m.onnx --node tnah", 2)


@pytest.mark.parametrize("choice", ["--to b", "--from b", "--first 2", "--after 2", "--node relu"])
def test_a_part_that_ends_at_an_unknown_rank_is_valid(command, choice):
    text = """g (float[N,1,6] x) => (float[N,6] y) <int64[2] sizes = {-1, 6}>
        { a = Squeeze(x) [relu] b = Relu(a) y = Reshape(b, sizes) }"""
    graph.save(graph.from_text(text), "squeezes.onnx")
    assert "rank of a run" in " ".join(command(f"extract squeezes.onnx {choice} -o part.onnx").split())
    onnx.checker.check_model("part.onnx", full_check=True)


def test_several_models_stand_side_by_side_within_80_columns(command):
    command("extract m.onnx --first 1 -o head.onnx")
    rows = [line.split() for line in command("inspect m.onnx head.onnx").splitlines()]
    assert ["Tanh", "1", "0"] in rows
    assert max(map(len, command("inspect" + " m.onnx" * 12).splitlines())) <= 80


def test_names_cannot_steer_the_terminal(command):
    graph.save(graph.rename(graph.load("m.onnx"), {"x": "\x1b[2J[bold]x"}), "odd.onnx")
    for options in ("", "--text", "--node mul"):
        printed = command(f"inspect odd.onnx {options}")
        assert "\x1b" not in printed
        assert "[bold]x" in printed


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ("--from a --to t", ["tanh"]),
        ("--to t", ["mul", "tanh"]),
        ("--node mul --node a*", ["mul", "add"]),
        ("--first 1", ["mul"]),
        ("--after 1", ["tanh", "add"]),
    ],
)
def test_extract(command, options, nodes):
    command(f"extract m.onnx {options} -o part.onnx")
    onnx.checker.check_model("part.onnx", full_check=True)
    assert names(graph.load("part.onnx").graph) == nodes


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("extract m.onnx -o p.onnx", "exactly one way"),
        ("extract m.onnx --first 1 -o m.onnx", "overwrite"),
        ("extract m.onnx --module fc -o p.onnx", "does not record"),
        ("convert m.onnx -o .", "folder"),
        ("convert m.onnx -o m.tflite", "Cannot write .tflite"),
        ("convert m.onnx --opset 900 -o p.onnx", "opset must be"),
        ("run m.onnx -o m.onnx", "overwrite"),
        ("run m.onnx --value nothing -o o.npz", "no value 'nothing'"),
    ],
)
def test_bad_usage_writes_nothing(command, tmp_path, line, words):
    assert words in command(line, 2)
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_convert_moves_weights_in_and_out(command, tmp_path):
    path, _ = weighty(tmp_path / "source")
    assert command(f"convert {path} --no-external-data -o a.onnx --json")["external_data"] is None
    assert command("convert a.onnx --external-data -o b.onnx --json")["external_data"] == "b.onnx.data"
    command("convert b.onnx -o c.onnxtxt")
    assert "overwrite" in command(f"convert {path} -o source/weights.bin", 2)
    x = np.ones((1, 40), np.float32)
    np.testing.assert_equal(evaluate(graph.load("c.onnxtxt"), x=x), evaluate(path, x=x))


def test_convert_verifies_a_change_of_opset(command):
    onnx.save(proto_of("g (float[N,3,4] x) => (float[N,3,4] y) { y = Softmax<axis = 1>(x) }", 11), "s.onnx")
    result = command("convert s.onnx --opset 17 --dim N=2 -o new.onnx --json")
    assert (result["verified"], result["opset"], result["outputs"][0]["shape"]) == (True, 17, [2, 3, 4])


def test_convert_refuses_a_conversion_that_changes_values(command, tmp_path, monkeypatch):
    def relabel(proto, opset):
        proto.opset_import[0].version = opset
        return proto

    monkeypatch.setattr(onnx.version_converter, "convert_version", relabel)
    onnx.save(proto_of("g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis = 1>(x) }", 11), "s.onnx")
    assert "does not keep this model's meaning" in command("convert s.onnx --opset 17 -o new.onnx", 2)
    assert not (tmp_path / "new.onnx").exists()
    assert command("convert s.onnx --opset 17 -o new.onnx --no-verify --json")["verified"] is False


def test_the_installed_command_runs_a_model(command, tmp_path):
    np.savez("in put.npz", np.ones(4), floats(0, 0, 0, 1))
    done = bringup("run", "m.onnx", "--inputs", "in put.npz", "-o", "out.npz", "--json")
    assert done.status == 0
    assert done.json["outputs"] == [{"name": "y", "dtype": "float32", "shape": [1, 4]}]
    np.testing.assert_allclose(
        np.load("out.npz")["y"], np.tanh([[1, 2, 3, 4]]) + floats(0, 0, 0, 1), rtol=1e-6
    )


def test_run_generates_inputs_and_gives_inner_values(command):
    assert "Generated inputs" in command("run m.onnx --dim N=3 --value a --value t -o out.npz")
    with np.load("out.npz") as saved:
        assert saved["a"].shape == (3, 4)
        np.testing.assert_allclose(saved["t"], np.tanh(saved["a"]), atol=1e-6)


def test_run_exits_1_when_the_backend_fails(command, tmp_path):
    (tmp_path / "bad.py").write_text("def run(path, feeds):\n    raise ValueError('no licence')\n")
    np.savez("in.npz", x=floats([1, 1, 1, 1]))
    failure = command("run m.onnx -b bad.py:run --inputs in.npz --value t -o out.npz --json", 1)
    assert "no licence" in failure["error"]
    assert not (tmp_path / "out.npz").exists()
