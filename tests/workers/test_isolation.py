"""A backend may die, hang or eat memory, and the user may give up. Nothing is left behind."""

import json
import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.support import planted
from tests.support.command import BRINGUP, bringup
from tests.support.models import chain, saved

pytestmark = pytest.mark.slow


@pytest.fixture
def scratch(tmp_path):
    """A temporary folder for the command, which must be empty and have no users afterwards."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    yield folder
    wait_for(lambda: not users_of(folder) and not list(folder.iterdir()))


def users_of(folder):
    processes = psutil.process_iter(["environ", "cmdline"])
    return [p for p in processes if (p.info["environ"] or {}).get("TMPDIR", "").startswith(str(folder))]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("segfaults_on_tanh", "crash", []),
        ("aborts_on_tanh", "crash", []),
        ("exits_on_tanh", "crash", []),
        ("eats_memory_on_tanh", "crash", ["--memory-limit", 2]),
        ("hangs_on_tanh", "hang", ["--timeout", 2]),
    ],
)
def test_a_dead_worker_is_a_finding(tmp_path, scratch, name, kind, options):
    model = saved(chain("Neg", "Sin", "Tanh", "Abs"), tmp_path)
    arguments = [model, "-b", planted.backend(name), "-o", tmp_path / "out", "--json", *options]
    done = bringup("diagnose", *arguments, env={"TMPDIR": str(scratch)})
    assert done.status == 1
    assert [(fault["kind"], fault["nodes"]) for fault in done.json["faults"]] == [(kind, ["tanh2"])]


def start_hanging(tmp_path, scratch):
    model = saved(chain("Neg", "Tanh"), tmp_path)
    command = [BRINGUP, "diagnose", model, "-b", planted.backend("hangs_on_tanh"), "-o", tmp_path / "out"]
    process = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, start_new_session=True)
    wait_for(lambda: any("sleep(600)" in " ".join(p.info["cmdline"] or ()) for p in users_of(scratch)))
    return process


def test_ctrl_c_leaves_an_unfinished_report(tmp_path, scratch):
    process = start_hanging(tmp_path, scratch)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 130
    assert not users_of(scratch)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (report["verdict"], report["finished"]) == ("undecided", False)


def test_workers_clean_up_when_the_command_is_killed(tmp_path, scratch):
    process = start_hanging(tmp_path, scratch)
    process.kill()
    assert process.wait() == -signal.SIGKILL


def test_the_budget_leaves_the_best_result_so_far(tmp_path, scratch):
    # The backend takes a second a probe, and this needs over thirty of them.
    model = saved(chain(*["Tanh", "Asinh"] * 30), tmp_path)
    arguments = [model, "-b", planted.backend("slow_wrong_tanh"), "-o", tmp_path / "out", "--json"]
    result = bringup("diagnose", *arguments, "--budget", 14, env={"TMPDIR": str(scratch)}).json
    assert not result["finished"]
    assert result["faults"] or os.path.isfile(f"{result['unfinished']['reproducer']}/repro.py")
    assert result == json.loads((tmp_path / "out/report.json").read_text())
