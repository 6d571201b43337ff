"""A baseline excuses what it recorded, and nothing worse."""

import json
from dataclasses import replace

import numpy as np
import pytest

import bringup
from bringup.sweeping.baseline import is_new
from bringup.sweeping.result import Cell, CellFault
from tests.support import planted
from tests.support.models import chain, saved

TANH = CellFault("wrong-value", ("Tanh",), ("a",), "", places=1)
FAULT = Cell("m", "b", "fault", faults=(TANH,), error=1.0)
DRIFT = Cell("m", "b", "drift", error=0.01)
MISSED = replace(DRIFT, beyond_rounding=("metric",), metrics={"cosine": 0.9})


@pytest.mark.parametrize(
    ("before", "changes", "expected"),
    [
        (FAULT, {"error": 50.0}, False),
        (FAULT, {"faults": (replace(TANH, ops=("Sin",)),)}, True),
        (FAULT, {"faults": (replace(TANH, places=2),)}, True),
        (FAULT, {"is_complete": False}, True),
        (DRIFT, {"error": 0.015}, False),
        (DRIFT, {"error": 0.5}, True),
        (DRIFT, {"error": float("nan")}, True),
        (DRIFT, {"beyond_rounding": ("overflow",)}, True),
        (replace(DRIFT, metrics=MISSED.metrics), vars(MISSED), True),
        (MISSED, {}, False),
        (MISSED, {"metrics": {"cosine": 0.8}}, True),
        (Cell("m", "b", "undecided"), {}, True),
        (Cell("m", "b", "error"), {}, True),
    ],
)
def test_only_what_was_recorded_is_excused(before, changes, expected):
    assert is_new(replace(before, **changes), before) == expected


@pytest.fixture
def zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "zoo").mkdir()
    saved(chain("Neg"), folder, "a.onnx")
    saved(chain("Abs"), folder, "b.onnx")
    return folder


def test_a_model_that_is_gone_is_not_a_pass_and_a_part_of_the_zoo_can_be(zoo, tmp_path):
    bringup.sweep(["zoo"], output="last")
    assert bringup.sweep([zoo / "a.onnx"], baseline="last/report.json")
    (zoo / "b.onnx").unlink()
    result = bringup.sweep([zoo], baseline="last/report.json")
    assert (result.verdict, "zoo/b.onnx" in result.notes[0]) == ("undecided", True)
    assert "<error" in (tmp_path / "bringup-out/junit.xml").read_text()


def test_speed_is_compared_however_a_path_is_spelt_and_never_passed_unseen(zoo):
    bringup.sweep(["zoo/a.onnx"], output="last")
    result = bringup.sweep([zoo], baseline="last/report.json", max_slowdown=1e4)
    assert [(cell.verdict, bool(cell.slowdown)) for cell in result.results] == [
        ("pass", True),
        ("undecided", False),
    ]


def test_inputs_beside_a_model_are_never_dropped_unless_they_are_anothers(zoo):
    np.savez(zoo / "a.npz", v0=np.zeros(3, np.float32))
    np.savez(zoo / "inputs.npz", pixels=np.zeros(3, np.float32))
    assert [cell.verdict for cell in bringup.sweep([zoo]).results] == ["error", "pass"]


def test_fuzz_is_not_excused_by_another_backends_fault(tmp_path):
    wrong = planted.backend("wrong_tanh")
    first = bringup.fuzz(wrong, tmp_path / "last", ops="Tanh", cases=4, jobs=1)
    report = json.loads((tmp_path / "last/report.json").read_text())
    for cell in report["results"]:
        cell["backend"] = "another"
    (tmp_path / "other.json").write_text(json.dumps(report))
    verdicts = [
        bringup.fuzz(wrong, tmp_path / "new", ops="Tanh", cases=4, jobs=1, baseline=baseline).verdict
        for baseline in (tmp_path / "last/report.json", tmp_path / "other.json")
    ]
    assert (first.verdict, verdicts) == ("fail", ["pass", "fail"])
