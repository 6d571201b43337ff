"""A job on a server that an earlier job started sees nothing of that job."""

import os
import tempfile
from pathlib import Path

import psutil

import bringup
from bringup.workers import kept_servers
from bringup.workers.messages import Call
from bringup.workers.workspace import Workspace


def look(backend):
    return {
        "server": os.getppid(),
        "worker": os.getpid(),
        "label": backend.label,
        "variables": {name: value for name, value in os.environ.items() if name.startswith("JOB_")},
        "working folder": Path.cwd(),
        "temporary folder": Path(tempfile.gettempdir()),
    }


def seen_by_a_worker(spec):
    with kept_servers.keeping_servers(), Workspace() as workspace:
        (seen,) = workspace.start(bringup.open_backend(spec)).call(Call(look, ())).results
        assert seen.pop("temporary folder") == workspace.folder
    assert not psutil.pid_exists(seen.pop("worker"))
    return seen


def test_a_later_job_has_its_own_options_variables_and_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_FIRST", "1")
    server = seen_by_a_worker("ort")["server"]
    monkeypatch.delenv("JOB_FIRST")
    monkeypatch.setenv("JOB_SECOND", "2")
    monkeypatch.chdir(tmp_path)
    assert seen_by_a_worker("ort:level=basic") == {
        "server": server,
        "label": "ort:level=basic",
        "variables": {"JOB_SECOND": "2"},
        "working folder": tmp_path,
    }


def test_a_server_that_died_is_replaced():
    server = seen_by_a_worker("ort")["server"]
    psutil.Process(server).kill()
    os.waitid(os.P_PID, server, os.WEXITED | os.WNOWAIT)
    assert seen_by_a_worker("ort")["server"] != server


def test_the_oldest_server_ends_unless_it_is_in_use(monkeypatch):
    monkeypatch.setattr(kept_servers, "_MOST_KEPT", 1)
    with Workspace() as workspace:
        pool = workspace.start(bringup.open_backend("ort"))
        other = seen_by_a_worker("reference")["server"]
        assert pool.call(Call(look, ())).failure is None
    seen_by_a_worker("ort")
    assert not psutil.pid_exists(other)
