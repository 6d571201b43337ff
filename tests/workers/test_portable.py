"""Workers as macOS and Windows have them. `BRINGUP_START_METHOD=spawn` runs any other test that way."""

import os
import subprocess
import time

import numpy as np
import onnx
import psutil
import pytest

import bringup as library
from tests.support import planted
from tests.support.command import BRINGUP, bringup
from tests.support.models import chain, saved

MODEL = chain("Neg", "Tanh")


@pytest.fixture
def spawned(monkeypatch):
    monkeypatch.setenv("BRINGUP_START_METHOD", "spawn")


def test_a_crash_is_found_with_spawned_workers_and_no_posix_modules(spawned, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, subprocess, psutil\n"
        "sys.modules.update(resource=None, fcntl=None)\ndel os.fork, os.waitid\n"
    )
    backend, env = planted.backend("segfaults_on_tanh"), {"PYTHONPATH": str(tmp_path)}
    done = bringup(
        "diagnose", saved(MODEL, tmp_path), "-b", backend, "-o", tmp_path / "out", "--json", env=env
    )
    assert [(fault["kind"], fault["nodes"]) for fault in done.json["faults"]] == [("crash", ["tanh1"])]


def test_spawned_workers_end_with_a_killed_job(spawned, tmp_path):
    command = [BRINGUP, "check", saved(MODEL, tmp_path), "-b", planted.backend("hangs_on_tanh")]
    job, family = subprocess.Popen(command), []
    while not any("sleep" in " ".join(child.cmdline()) for child in family):
        assert job.poll() is None
        time.sleep(0.1)
        family = psutil.Process(job.pid).children(recursive=True)
    job.kill()
    job.wait()
    assert [one for one in psutil.wait_procs(family, 10)[1] if one.status() != psutil.STATUS_ZOMBIE] == []


def test_an_unknown_start_method_is_refused(monkeypatch):
    monkeypatch.setenv("BRINGUP_START_METHOD", "thread")
    with pytest.raises(library.UsageError, match="Set it to spawn"):
        library.check(MODEL)


def test_a_backend_may_yield_or_await_its_outputs():
    def lazy(path, feeds):
        yield np.tanh(-feeds["v0"])

    async def later(path, feeds):
        return [np.tanh(-feeds["v0"])]

    assert [library.check(MODEL, backend).verdict for backend in (lazy, later)] == ["pass", "pass"]


def test_a_backend_may_edit_and_remove_its_file(tmp_path):
    def in_place(path, feeds):
        onnx.save(onnx.load(path), path)
        try:
            return planted.wrong_tanh(path, feeds)
        finally:
            os.unlink(path)

    (fault,) = library.diagnose(MODEL, in_place, tmp_path).faults
    assert fault.nodes == ("tanh1",) and (fault.reproducer / "model.onnx").exists()
