"""Bisecting releases through pip, from a folder of tiny wheels that pretend to be ONNX Runtime."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import bringup
from tests.support.command import bringup as command

pytestmark = pytest.mark.network

RUNTIME = """
import glob, os, types

assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
HAS_NEW_NUMPY = bool(glob.glob(os.path.join(os.path.dirname(__file__), "numpy-2*")))
GraphOptimizationLevel, SessionOptions = types.SimpleNamespace(ORT_ENABLE_ALL=0), types.SimpleNamespace

class InferenceSession:
    def __init__(self, path, *_, **__):
        self.names = "ab" if b"Add" in open(path, "rb").read() else "x"
    def get_inputs(self):
        return [types.SimpleNamespace(name=name, type="float") for name in self.names]
    get_outputs = get_inputs
    def get_providers(self):
        return ["CPUExecutionProvider"]
    def run(self, _, feeds):
        y = feeds["a"] + feeds["b"] if "a" in feeds else (VERSION >= "1.3") - feeds["x"]
        return [y * 0 + y.flat[0] if VERSION == "1.0" and HAS_NEW_NUMPY else y]
"""


def write_wheel(folder, name, version, files, needs=""):
    info = f"{name}-{version}.dist-info"
    files |= {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """1.0 is silently wrong with numpy 2, 1.1 cannot be installed, and 1.3 brings the fault."""
    (folder := tmp_path / "wheels").mkdir()
    (only_numpy := tmp_path / "only-numpy").mkdir()
    (only_numpy / "numpy").symlink_to(Path(np.__file__).parent)
    for version in ("1.26", "2.0"):
        write_wheel(folder, "numpy", version, {"numpy.pth": str(only_numpy)})
    for version in ("1.0", "1.1", "1.2", "1.3"):
        needs = "Requires-Dist: lost\n" if version == "1.1" else ""
        source = f"VERSION = {version!r}{RUNTIME}"
        write_wheel(folder, "onnxruntime", version, {"onnxruntime.py": source}, needs)
    for name in [name for name in os.environ if name.startswith("PIP_")] + ["ORT_DISABLE_TELEMETRY"]:
        monkeypatch.delenv(name)
    for name, value in {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": str(folder)}.items():
        monkeypatch.setenv(f"PIP_{name}", value)


def test_the_first_bad_release_is_found(model, wheels, tmp_path):
    done = command("bisect", model, "-b", "ort", "--good", "1.0.0", "--bad", "1.3", "--json")
    assert (done.status, done.json["before"], done.json["first"]) == (0, "1.2", "1.3"), done
    trials = done.json["trials"]
    assert [trial["status"] for trial in trials] == ["good", "skipped", "good", "bad"]
    assert [trial["versions"].get("numpy") for trial in trials] == ["1.26", None, "2.0", "2.0"]
    assert "lost" in trials[1]["message"]

    kept = sorted((tmp_path / "cache/bringup/environments").iterdir())
    assert [folder.name.split("-")[1] for folder in kept] == ["1.0", "1.2", "1.3"]
    assert bringup.bisect(model, builds=kept[1:]).first == str(kept[2])
