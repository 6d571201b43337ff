"""`BACKEND:python=PATH`, on a virtual environment that has the backends and numpy but not bringup."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import bringup as library
from bringup.backends.registry import resolve
from tests.deployment.common import FIXED
from tests.deployment.test_qemu import every_type
from tests.support.command import ROOT


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    home = tmp_path_factory.mktemp("other") / "old"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.startswith(("numpy", "openvino")) or entry.name == "onnxruntime":
            (packages / entry.name).symlink_to(entry)
    (packages / "onnxruntime-1.2.3.dist-info").mkdir()
    (packages / "onnxruntime-1.2.3.dist-info/METADATA").write_text("Name: onnxruntime\nVersion: 1.2.3\n")
    assert subprocess.run([home / "bin/python", "-c", "import bringup"], capture_output=True).returncode
    return home / "bin/python"


@pytest.mark.parametrize("backend", ["ort", "openvino"])
def test_a_backend_runs_in_the_other_environment(backend, python):
    model, feeds = every_type() if backend == "ort" else (FIXED, None)
    result = library.check(model, f"{backend}:python={python}", inputs=feeds)
    assert [one.kind for one in result.samples] == [None]
    empty = [one.output for one in result.samples[0].outputs if not one.size]
    assert (result.verdict, [one.output for one in result.not_compared]) == (
        "undecided" if empty else "pass",
        empty,
    )


def test_a_report_has_both_environments_versions(python, tmp_path):
    model = ROOT / "tests/support/faults/ort_relu_clip_float64.onnxtxt"
    (fault,) = library.diagnose(model, f"ort:python={python}", tmp_path).faults
    issue = (fault.reproducer / "issue.md").read_text()
    assert "onnxruntime (in old) 1.2.3" in issue
    assert f"onnxruntime {resolve('ort').versions()['onnxruntime']}" in issue
    assert fault.passes == ("FuseReluClip",)
    assert subprocess.run([sys.executable, fault.reproducer / "repro.py"], capture_output=True).returncode


def test_the_other_environment_can_be_the_reference(python):
    assert library.check(FIXED, "ort", reference=f"reference:python={python.parent.parent}").verdict == "pass"


def test_an_environment_without_the_backend_is_refused(python):
    with pytest.raises(library.BackendError, match="has no apache-tvm"):
        resolve(f"tvm:python={python}")
    with pytest.raises(library.BackendError, match="not a program"):
        resolve("ort:python=/nowhere/python")
