import csv
import json
import socket
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

import bringup
from tests.support import planted
from tests.support.command import BRINGUP
from tests.support.command import bringup as command
from tests.support.models import chain, saved

WRONG = planted.backend("wrong_tanh")


@pytest.fixture
def zoo(tmp_path):
    folder = tmp_path / "zoo"
    folder.mkdir()
    saved(chain("Neg", "Tanh"), folder, "=a<&.onnx")
    saved(chain("Tanh", "Abs", "Sin"), folder, "b.onnx")
    saved(chain("Sin"), folder, "c.onnx")
    (folder / "broken.onnx").write_bytes(b"")
    return folder


def outline(result):
    return [(cell.model, cell.verdict, cell.faults) for cell in result.results]


@pytest.mark.slow
def test_the_matrix_merges_faults_and_a_baseline_excuses_them(zoo, tmp_path):
    names = ["=a<&.onnx", "b.onnx", "broken.onnx", "c.onnx"]
    done = command(
        "sweep", *names, "-b", WRONG, "-b", "ort", "-o", "../first", "--jobs", 2, "--json", cwd=zoo
    )
    verdicts = [cell["verdict"] for cell in done.json["results"]]
    assert (done.status, verdicts) == (
        1,
        ["fault", "pass", "fault", "pass", "error", "error", "pass", "pass"],
    )
    ((fault,), out) = done.json["faults"], tmp_path / "first"
    assert (fault["ops"], fault["models"]) == (["Tanh"], names[:2])
    assert (out / fault["reproducer"] / "repro.py").is_file()
    with (out / "report.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert ([row["verdict"] for row in rows], rows[0]["model"]) == (verdicts, "'=a<&.onnx")
    suite = ElementTree.parse(out / "junit.xml").getroot()[0]
    assert (suite.get("tests"), suite.get("failures"), suite[0].get("name")) == ("4", "2", names[0])

    again = ["-b", WRONG, "-o", "../second", "--baseline", out / "report.json"]
    assert command("sweep", "b.onnx", *again, cwd=zoo).status == 0
    assert command("sweep", "b.onnx", "broken.onnx", *again, cwd=zoo).status == 2  # It never ran.
    saved(chain("Tanh"), zoo, "c.onnx")
    done = command("sweep", "c.onnx", *again, cwd=zoo)
    assert (done.status, "fault (new)" in done.out) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "reused", "verdict"), [("ort", 2, "pass"), (WRONG, 0, "fault")])
def test_a_stopped_sweep_reuses_only_what_is_known_to_be_unchanged(backend, reused, verdict, zoo, tmp_path):
    def stop_after_two(cell, done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bringup.sweep([zoo], [backend], tmp_path / "out", on_cell=stop_after_two, jobs=1)
    assert not json.loads((tmp_path / "out/report.json").read_text())["finished"]
    result = bringup.sweep([zoo], [backend], tmp_path / "out")
    assert (result.resumed, result.finished) == (reused, True)
    assert [cell.verdict for cell in result.results] == [verdict, verdict, "error", "pass"]


@pytest.mark.slow
def test_the_operator_suite_is_judged_by_its_stored_outputs(tmp_path):
    result = bringup.sweep((), [WRONG], tmp_path, suite="onnx", only=["Tanh", "Abs"])
    assert [(row.operator, row.passed, row.tests) for row in result.support] == [
        ("Abs", 1, 1),
        ("Tanh", 0, 2),
    ]
    assert "Tanh" in (tmp_path / "support.csv").read_text()


def test_a_baseline_that_is_no_report_is_refused(zoo, tmp_path):
    with pytest.raises(bringup.UsageError, match="of a sweep"):
        bringup.sweep([zoo], ["ort"], tmp_path, baseline=zoo / "b.onnx")


@pytest.fixture
def cluster(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    address, elsewhere = f"tcp://127.0.0.1:{port}", tmp_path / "elsewhere"
    elsewhere.mkdir()
    dask = [sys.executable, "-m", "dask"]
    quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [*dask, "worker", address, *quiet, "--nthreads", "1", "--no-nanny", "--local-directory", "."]
    commands = [[*dask, "scheduler", "--port", str(port), *quiet], worker, worker]
    processes = [subprocess.Popen(line, cwd=elsewhere, stderr=subprocess.DEVNULL) for line in commands]
    import distributed

    try:
        with distributed.Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield address, *processes[:2]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.toolchain
def test_dask_gives_the_local_results_with_a_worker_killed(zoo, tmp_path, cluster, monkeypatch):
    address, _, victim = cluster
    saved(chain("Abs", "Tanh"), zoo, "d.onnx")
    monkeypatch.chdir(tmp_path)  # The workers are in another folder, where these paths mean nothing.

    def kill_a_worker(cell, done, total):
        if cell.verdict != "error" and victim.poll() is None:
            time.sleep(0.3)
            victim.kill()

    remote = bringup.sweep(["zoo"], [WRONG], "remote", scheduler=address, on_cell=kill_a_worker)
    assert victim.wait(5) == -9
    assert outline(remote) == outline(bringup.sweep(["zoo"], [WRONG], "local", jobs=2))
    assert (tmp_path / "remote" / remote.faults[0].reproducer / "model.onnx").is_file()


@pytest.mark.toolchain
def test_a_lost_scheduler_is_one_message(zoo, tmp_path, cluster):
    address, scheduler, _ = cluster
    command = [BRINGUP, "sweep", zoo, "-o", tmp_path / "out", "--scheduler", address]
    (tmp_path / "stalls.py").write_text(
        f"import os, time\ndef run(path, feeds):\n    os.kill({scheduler.pid}, 9)\n    time.sleep(5)\n"
    )
    done = subprocess.run([*command, "-b", f"{tmp_path}/stalls.py:run"], capture_output=True, text=True)
    assert (done.returncode, "is gone" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
