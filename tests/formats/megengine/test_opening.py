"""Jobs on a .mge file. MegEngine's Python is a stand-in that answers with a stored dump."""

import importlib.util
import shlex

import numpy as np
import pytest

import bringup
from bringup.errors import ModelError, UndecidedError, UsageError
from bringup.formats.megengine.environment import VARIABLE
from tests.formats.megengine.stored import DUMPS, edited


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "net.mge").write_bytes(b"\x08\0\0\0\0\0\0\0mgv2")
    return path


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    def make(dump=None, code=""):
        (python := tmp_path / "env/bin/python").parent.mkdir(parents=True)
        copy = f'cp {shlex.quote(str(dump))} "$3"' if dump else ""
        python.write_text(f"#!/bin/sh\n{copy}{code}\n")
        python.chmod(0o755)
        monkeypatch.setenv(VARIABLE, str(tmp_path / "env"))

    return make


@pytest.fixture
def misread(tmp_path, stand_in):
    def edit(graph, _):
        graph["operators"][0]["parameters"]["mode"] = "SUB"

    stand_in(edited("arithmetic", tmp_path / "wrong.npz", edit))


def test_run_gives_the_values_of_the_formula(model, stand_in):
    stand_in(DUMPS / "arithmetic.npz")
    a, c = np.arange(12, dtype="float32").reshape(2, 2, 3)
    np.testing.assert_array_equal(bringup.run(model, inputs={"a": a, "c": c}).outputs["y"], (a + a) * c + a)


@pytest.mark.parametrize("head", [b"\x08\0\0\0\0\0\0\0mgv2", b"MGBC\0\0\0\0"])
def test_a_file_is_known_under_any_suffix(tmp_path, stand_in, head):
    stand_in(DUMPS / "arithmetic.npz")
    (path := tmp_path / "net.mdl").write_bytes(head)
    assert bringup.check(path).verdict == "pass"
    with pytest.raises(ModelError, match="MegEngine graph"):
        bringup.graph.load(head)


def test_check_generates_the_samples_that_are_asked_for(model, stand_in):
    stand_in(DUMPS / "arithmetic.npz")
    result = bringup.check(model, samples=2, seed=5)
    assert (result.verdict, [sample.label for sample in result.samples]) == ("pass", ["seed 5", "seed 6"])


@pytest.mark.parametrize("job", ["run", "check", "convert"])
def test_a_wrong_conversion_is_not_handed_out(model, misread, tmp_path, job):
    output = tmp_path / {"run": "out.npz"}.get(job, "out.onnx")
    with pytest.raises(UndecidedError, match=r"does not match its original.*first differ at Sub"):
        getattr(bringup, job)(model, **({} if job == "check" else {"output": output}))
    assert not output.exists()


def test_a_conversion_written_without_the_check_says_so(model, misread, tmp_path):
    assert "not checked" in bringup.convert(model, tmp_path / "out.onnx", verify=False).notes[0]


def test_nan_in_megengines_outputs_gets_a_note(model, stand_in, tmp_path):
    def edit(graph, arrays):
        arrays[str(graph["outputs"][0])][0, 0] = np.nan

    stand_in(edited("arithmetic", tmp_path / "nan.npz", edit))
    assert "NaN or infinity in 'y'" in bringup.inspect(model).notes[0]


@pytest.mark.parametrize(
    ("stage", "error", "words"),
    [
        ("import", UsageError, r"cannot import MegEngine \(no\\x1b good\).*pip install"),
        ("load", ModelError, "net.mge: MegEngine cannot load it"),
        ("run", ModelError, "net.mge: MegEngine itself cannot run it"),
    ],
)
def test_megengines_failure_is_one_message(model, stand_in, tmp_path, stage, error, words):
    def edit(graph, _):
        graph["problem"] = [stage, "no\x1b\ngood"]

    stand_in(edited("arithmetic", tmp_path / "failed.npz", edit))
    with pytest.raises(error, match=words):
        bringup.inspect(model)


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("kill -KILL $$", ModelError, "crashed on it, with signal 9"),
        ("echo No module named numpy >&2; exit 1", UsageError, "No module named numpy"),
        ("exit 0", UsageError, "gave no answer"),
    ],
)
def test_a_python_that_gives_no_dump_is_one_message(model, stand_in, code, error, words):
    stand_in(code=code)
    with pytest.raises(error, match=words):
        bringup.inspect(model)


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"", "is empty"), (b"\xff\0\0\0\0\0\0\0mgv2", "cut short"), (b"\x80\x04\x95", "pickle")],
)
def test_a_damaged_file_is_told_without_megengine(model, data, words):
    model.write_bytes(data)
    with pytest.raises(ModelError, match=f"net.mge: .*{words}"):
        bringup.inspect(model)


@pytest.mark.skipif(importlib.util.find_spec("megengine") is not None, reason="MegEngine is installed")
@pytest.mark.parametrize("given", ["", "no/such/folder"])
def test_without_an_environment_the_message_says_how_to_make_one(model, monkeypatch, given):
    monkeypatch.setenv(VARIABLE, given)
    with pytest.raises(UsageError, match=f"{given}.*pip install megengine==.*{VARIABLE}="):
        bringup.inspect(model)


def test_the_running_python_is_used_if_it_has_megengine(model, monkeypatch, tmp_path):
    (tmp_path / "megengine.py").write_text("raise ImportError('this very one')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv(VARIABLE, raising=False)
    with pytest.raises(UsageError, match="this very one"):
        bringup.inspect(model)
