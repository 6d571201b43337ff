"""Released names keep working, and released files keep opening. Add to these samples; never change one."""

import ast
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bringup
from bringup.deployment.manifest import read_manifest
from bringup.sweeping.baseline import read_cells
from tests.compatibility.surface import surface
from tests.support.command import ROOT

HERE = Path(__file__).parent
STORED = HERE / "format-1"


def test_the_public_surface_is_the_pinned_one():
    """A line may change only by gaining an optional argument, a flag or a field."""
    assert surface() == (HERE / "surface.txt").read_text().splitlines()


def test_type_checkers_see_every_public_name():
    stub = ast.parse(Path(bringup.__file__).with_suffix(".pyi").read_text())
    assert sorted(alias.asname for line in stub.body for alias in line.names) == bringup.__all__


def test_a_reproducer_still_reproduces():
    folder = STORED / "diagnosis/fault-1-Transpose-MatMul"
    assert bringup.check(folder / "model.onnx", "ort", inputs=folder / "inputs.npz").verdict == "fail"
    expected = np.load(folder / "expected.npz")["scores"]
    with bringup.Session(folder / "model.onnx", "reference") as session:
        assert np.array_equal(session.run(dict(np.load(folder / "inputs.npz")))["scores"], expected)
    assert subprocess.run([sys.executable, folder / "repro.py"], capture_output=True).returncode == 1


@pytest.mark.parametrize("name", ["by-name", "pickled"])
def test_a_reproducer_of_a_split_backend_still_reproduces(name):
    done = subprocess.run(
        [sys.executable, STORED / "split" / name / "repro.py"], capture_output=True, text=True
    )
    assert (done.returncode, "values differ" in done.stdout) == (1, True), done.stderr


def test_each_kind_of_part_that_a_reproducer_pickled_still_opens():
    split = pickle.loads((STORED / "split/parts.pickle").read_bytes())
    labels = ["ort", "tvm@qemu:aarch64", "sim:target=coreml", "openvino", "iree:opset=17"]
    assert [part.label for part in split.parts] == labels
    assert split.parts[1].without(["FuseOps"]).label == "tvm:disable=FuseOps@qemu:aarch64"


def test_a_rerun_replaces_what_the_first_release_wrote(tmp_path):
    shutil.copytree(STORED / "diagnosis", tmp_path, dirs_exist_ok=True)
    bringup.diagnose(ROOT / "examples/scorer.onnxtxt", "reference", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "report.json"]


def test_a_report_has_lost_no_key(tmp_path):
    bringup.diagnose(ROOT / "examples/scorer.onnxtxt", "ort", tmp_path)
    old, new = (
        json.loads((folder / "report.json").read_text()) for folder in (STORED / "diagnosis", tmp_path)
    )
    assert old.keys() <= new.keys() and old["faults"][0].keys() <= new["faults"][0].keys()


def test_a_sweeps_report_is_still_a_baseline(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert read_cells(STORED / "sweep.json")[0].faults[0].ops == ("Transpose", "MatMul")
    result = bringup.sweep(["examples/scorer.onnxtxt"], ["ort"], tmp_path, baseline=STORED / "sweep.json")
    assert (result.verdict, result.results[0].verdict) == ("pass", "fault")


def test_an_artifact_opens(tmp_path):
    assert [port.name for port in read_manifest(STORED / "artifact").outputs] == ["pooled"]
    assert bringup.check(ROOT / "examples/scorer.onnxtxt", artifact=STORED / "artifact").verdict == "pass"


def test_a_repaired_folder_opens():
    assert bringup.check(STORED / "repaired").verdict == "pass"
    assert bringup.check(STORED / "repaired/model.onnx", "ort").verdict == "fail"


def test_a_target_file_opens():
    (result,) = bringup.offload(ROOT / "examples/scorer.onnxtxt", STORED / "target.toml").results
    assert result.by_pattern["linear"] == 2
