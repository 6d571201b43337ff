"""The commands on real .mge files, with MegEngine itself. scripts/test-megengine runs these."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.command import bringup

NETWORKS = Path(os.environ.get("BRINGUP_MGE_NETWORKS", ""))
NAMES = [path.stem for path in sorted(NETWORKS.glob("*.mge")) if not path.stem.startswith("refused")]
pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif("BRINGUP_MGE_NETWORKS" not in os.environ, reason="run scripts/test-megengine"),
]

WRONG_POOLING = """
import onnx, onnxruntime

def run(path, feeds):
    model = onnx.load(path)
    for node in model.graph.node:
        if node.op_type == "GlobalAveragePool":
            node.op_type = "GlobalMaxPool"
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
"""


def assert_gives_megengines_values(model, name, folder):
    done = bringup("run", model, "--inputs", NETWORKS / f"{name}.npz", "-o", folder / "out.npz")
    assert done.status == 0, done
    actual, expected = np.load(folder / "out.npz"), np.load(NETWORKS / f"{name}.expected.npz")
    assert list(actual) == list(expected)
    for key, wanted in expected.items():
        most = (3e-3 if name == "float16" else 1e-5) * np.abs(wanted).max()
        np.testing.assert_allclose(actual[key], wanted, 0, most, False, key, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_run_gives_megengines_values(name, tmp_path):
    assert_gives_megengines_values(NETWORKS / f"{name}.mge", name, tmp_path)


def test_convert_writes_a_model_that_gives_them_too(tmp_path):
    assert bringup("convert", NETWORKS / "mobilenet-fused.mge", "-o", tmp_path / "net.onnx").status == 0
    assert_gives_megengines_values(tmp_path / "net.onnx", "mobilenet-fused", tmp_path)


def test_inspect_and_check():
    assert "BatchNormalization" in bringup("inspect", NETWORKS / "resnet18-plain.mge").out
    assert bringup("check", NETWORKS / "resnet18-plain.mge", "-b", "ort", "--json").json["verdict"] == "pass"


def test_diagnose_names_megengines_module(tmp_path):
    (tmp_path / "wrong.py").write_text(WRONG_POOLING)
    model = NETWORKS / "cnn-optimised.mge"
    done = bringup("diagnose", model, "-b", "wrong.py:run", "-o", "out", "--json", cwd=tmp_path)
    assert [fault["nodes"] for fault in done.json["faults"]] == [["7.AdaptivePooling"]]


def test_a_sweep_finds_the_files_of_a_folder(tmp_path):
    (folder := tmp_path / "models").mkdir()
    for name in ("arithmetic", "cnn-fused", "refused-operators"):
        shutil.copy(NETWORKS / f"{name}.mge", folder)
    results = bringup("sweep", folder, "-b", "ort", "-o", tmp_path / "out", "--json").json["results"]
    assert [result["verdict"] for result in results] == ["pass", "pass", "error"]


@pytest.mark.parametrize("name", ["cnn-plain", "cnn-old-format"])
def test_a_damaged_file_is_one_message(name, tmp_path):
    data = (NETWORKS / f"{name}.mge").read_bytes()
    for damaged in (data[: len(data) // 2], data[:40] + bytes(len(data) - 40), b"Not a model."):
        (tmp_path / "net.mge").write_bytes(damaged)
        done = bringup("inspect", tmp_path / "net.mge")
        assert done.status == 2 and "dump it again" in done.err, done
