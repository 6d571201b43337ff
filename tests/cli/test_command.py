"""The command's contract: exit statuses, output, and a light start."""

import subprocess
import sys

import pytest

from tests.support import planted
from tests.support.command import ROOT, bringup
from tests.support.models import chain, saved


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bringup", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "diagnose" in done.stdout and "click" in imported
    assert not imported & {"numpy", "onnx", "onnx_ir", "onnxruntime", "rich", "torch"}


def test_the_example_shows_a_real_fault_on_one_screen(tmp_path):
    done = bringup("diagnose", ROOT / "examples/scorer.onnxtxt", "-b", "ort", "-o", "out", cwd=tmp_path)
    assert done.status == 1
    assert "Transpose + MatMul: wrong-value" in done.out
    assert len(done.out.splitlines()) <= 24


def test_check_shows_the_worst_element_and_the_times(tmp_path):
    model = saved(chain("Tanh"), tmp_path)
    done = bringup("check", model, "-b", planted.backend("wrong_tanh"))
    assert done.status == 1
    assert "worst at" in done.out and "Compile" in done.out
    done = bringup("check", model, "-b", planted.backend("wrong_tanh"), "--atol", 2, "--json")
    assert (done.status, done.json["schema"], done.json["verdict"]) == (0, 1, "pass")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dim", "batch=2"], "no named dimension 'batch'"),
        (["--shape", "v0=9,9"], "takes [4,8]"),
        (["--dim", "batch"], "NAME=N"),
        (["--rtol", "nan"], "finite"),
        (["--timeout", "0"], "above zero"),
        (["--inputs", "absent.npz"], "absent.npz"),
        (["-o", "model.onnx"], "model.onnx"),
    ],
)
def test_bad_usage_exits_2_with_its_cause(tmp_path, arguments, message):
    done = bringup("diagnose", saved(chain("Tanh"), tmp_path), *arguments, "--json", cwd=tmp_path)
    assert done.status == 2
    assert message in done.err and message in done.json["error"]


def test_sympy_is_imported_only_when_onnx_ir_needs_it():
    code = (
        "import sys; from bringup.frame.startup import import_onnx_ir; import_onnx_ir(); import onnx_ir;"
        "print('sympy' in sys.modules, onnx_ir.SymbolicDim('max(n, 3)').evaluate({'n': 5}))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False 5\n"


def test_output_is_clean_at_80_columns(tmp_path):
    model = chain("Neg", "Tanh")
    model.graph.node[1].name = "/layer" * 40
    arguments = [saved(model, tmp_path).name, "-b", planted.backend("wrong_tanh")]
    for words in (["backends"], ["inspect", "model.onnx"], ["check", *arguments], ["diagnose", *arguments]):
        lines = bringup(*words, cwd=tmp_path, env={"COLUMNS": "80", "NO_COLOR": "1"}).out.splitlines()
        assert lines
        assert [line for line in lines if len(line) > 80 or "\x1b" in line or line != line.rstrip()] == []
