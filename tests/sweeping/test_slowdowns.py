import json
import os
import time

import pytest

import bringup
from bringup.results.timing import Timing
from bringup.sweeping.result import Cell
from bringup.sweeping.slowdowns import with_slowdown
from tests.support import planted
from tests.support.command import bringup as command
from tests.support.models import chain, saved


def cell(seconds, spread=0.0):
    return Cell("m", "b", "pass", timing=Timing(seconds, seconds - spread, seconds + spread, 9))


@pytest.mark.parametrize(
    ("now", "before", "again", "verdict"),
    [
        (cell(3), cell(1), [3, 3], "slow"),
        (cell(3), cell(1), [3, 1.1], "pass"),  # The machine was busy.
        (cell(3), cell(1, 0.6), [], "pass"),  # So it was for the baseline.
        (cell(9e-6), cell(1e-6), [], "pass"),  # Too short to tell.
        (cell(3), Cell("m", "b", "fault"), [], "undecided"),
        (cell(3), cell(1), [None], "undecided"),
    ],
)
def test_a_model_is_slow_only_beyond_noise(now, before, again, verdict):
    times = [seconds and cell(seconds).timing for seconds in again]
    assert with_slowdown(now, before, 2, lambda: times.pop(0)).verdict == verdict
    assert times == []


@pytest.mark.slow
def test_only_the_model_that_became_slow_fails_the_gate(tmp_path):
    models = [saved(chain(op), tmp_path, f"{op}.onnx") for op in ("Tanh", "Neg")]

    def run(path, feeds):
        time.sleep(0.4 if (tmp_path / "slow").exists() and planted._has(path, "Tanh") else 0.02)
        return planted.healthy(path, feeds)

    bringup.sweep(models, [run], tmp_path / "old")
    (tmp_path / "slow").touch()
    result = bringup.sweep(
        models, [run], tmp_path / "new", baseline=tmp_path / "old/report.json", max_slowdown=5
    )
    assert (result.verdict, [one.verdict for one in result.results]) == ("fail", ["slow", "pass"])
    assert 'type="slow"' in (tmp_path / "new/junit.xml").read_text()


def test_a_gate_that_could_compare_nothing_is_refused(tmp_path):
    model = saved(chain("Neg"), tmp_path)
    (tmp_path / "old.json").write_text(json.dumps({"schema": 1, "results": []}))
    for words, cause in [
        (["50%"], "needs a --baseline"),
        (["2x", "--baseline", "old.json"], "has no times"),
        (["0.1", "--baseline", "old.json"], "above 1"),
    ]:
        done = command("sweep", model, "--max-slowdown", *words, cwd=tmp_path)
        assert (done.status, cause in done.err) == (2, True)


def test_models_share_a_server_and_never_a_worker(tmp_path):
    models = [saved(chain(op), tmp_path, f"{op}.onnx") for op in ("Tanh", "Neg", "Abs")]

    def run(path, feeds):
        (tmp_path / f"{os.getpid()}.pid").write_text(str(os.getppid()))
        return planted.healthy(path, feeds)

    assert bringup.sweep(models, [run], tmp_path / "out").verdict == "pass"
    parents = [file.read_text() for file in tmp_path.glob("*.pid")]
    assert (len(parents), len(set(parents))) == (3, 1)
