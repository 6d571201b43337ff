"""Bisecting a list of builds, and what a reproducer's folder gets from it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import bringup
from bringup.diagnosis.manifest import unedited_files
from tests.bisecting.conftest import NEG
from tests.support.command import bringup as command

FILE = Path(__file__).with_name("builds.py")


def builds(names):
    return [f"{FILE}:{name}" for name in names.split()]


def by_name(result):
    return {trial.build.rpartition(":")[2]: trial for trial in result.trials}


def test_builds_that_fail_otherwise_or_only_sometimes_leave_a_range(model):
    done = command("bisect", model, *(line := builds("right_and_old wrong_otherwise flaky wrong")), "--json")
    assert (done.status, done.json["verdict"], done.json["first"]) == (3, "undecided", None)
    assert (done.json["before"], done.json["candidates"]) == (line[0], line[1:])
    old, other, flaky, _ = done.json["trials"]
    assert (old["status"], old["ran_as"]) == ("good", "IR version 7 with opset 13")
    assert "another way" in other["message"] and "only some runs" in flaky["message"]


def test_the_fix_of_an_error_is_found_past_builds_that_raise_for_other_reasons(model):
    line = builds("raises ancient raises_otherwise raises_too right right_too")
    result = bringup.bisect(model, builds=line, bad=line[0])
    assert (result.verdict, result.looked_for, result.kind) == ("found", "fix", "runtime-error")
    assert (result.before, result.first) == (line[3], line[4])
    assert by_name(result)["raises_otherwise"].status == "skipped"


@pytest.mark.parametrize(
    ("names", "error", "words"),
    [
        ("right right_too", bringup.UsageError, "bad end.*agrees with the reference"),
        ("wrong wrong_too", bringup.UsageError, "good end.*has the fault too"),
        ("ancient raises", bringup.UsageError, "good end.*cannot run a trivial model"),
        # The old build passes only under a header with which the bad one passes too.
        ("right_and_old wrong_in_new_headers", bringup.UsageError, "good end.*cannot load IR version 8"),
        ("right flaky", bringup.UndecidedError, "same way in every run"),
    ],
)
def test_both_ends_are_checked(model, names, error, words):
    with pytest.raises(error, match=words):
        bringup.bisect(model, builds=builds(names))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"good": "1.0"}, "--good 1.20.0 --bad"),
        ({"good": "yesterday", "bad": "1.0"}, "not a version"),
        ({"good": "1", "bad": "2", "backend": "inductor"}, "not for 'inductor'"),
        ({"good": "1", "bad": "2", "backend": "ort:level=most"}, "level must be"),
        ({"good": "1", "bad": "2", "requirements": ["--index-url=x"]}, "not a requirement"),
        ({"builds": ["ort"]}, "at least two"),
        ({"builds": ["ort", "no/such/folder"]}, "does not exist"),
        ({"builds": ["ort", "reference"], "good": "tvm"}, "does not name one"),
        ({"builds": ["ort", "reference"], "good": "ort", "bad": "ort"}, "are both ort"),
    ],
)
def test_bad_usage_is_refused(model, options, words):
    with pytest.raises(bringup.BringupError, match=words):
        bringup.bisect(model, **options)


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diagnosed")
    (folder / "neg.onnxtxt").write_text(NEG)
    (folder / "flawed.py").write_text(
        "import onnx.reference\n"
        "def run(path, feeds):\n"
        "    model = onnx.load(path)\n"
        "    extra = any(node.op_type == 'Neg' for node in model.graph.node)\n"
        "    outputs = onnx.reference.ReferenceEvaluator(model).run(None, feeds)\n"
        "    return [y + 1 for y in outputs] if extra else outputs\n"
    )
    (fault,) = bringup.diagnose(folder / "neg.onnxtxt", f"{folder}/flawed.py:run", folder, cache=False).faults
    return fault.reproducer


@pytest.fixture
def reproducer(diagnosed, tmp_path):
    return shutil.copytree(diagnosed, tmp_path / diagnosed.name)


def test_the_answer_goes_into_the_issue_once_and_edits_stay(reproducer):
    issue, heading = reproducer / "issue.md", "## Where the fault came in"

    assert unedited_files(reproducer)
    assert bringup.bisect(reproducer, builds=builds("right wrong")).issue == issue
    assert "first in `builds.py:wrong`" in issue.read_text()
    assert unedited_files(reproducer) == []  # So no later diagnosis removes the answer.
    assert str(FILE.parent) not in issue.read_text()

    issue.write_bytes(issue.read_bytes() + b"My \xe9dit.\r\n")
    bringup.bisect(reproducer, builds=builds("right wrong_too"))
    text = issue.read_bytes().decode("latin-1")
    assert text.count(heading) == 1 and "wrong_too" in text and text.endswith("My \xe9dit.\r\n")

    issue.write_bytes(edited := issue.read_bytes().replace(b"does not have it", b"is fine"))
    bringup.bisect(reproducer, builds=builds("right wrong"))
    assert issue.read_bytes().startswith(edited) and issue.read_bytes().count(heading.encode()) == 2


def test_a_reproducer_says_what_is_expected_and_which_fault_is_meant(reproducer):
    with pytest.raises(bringup.UsageError, match="does not fail as the reproducer says"):
        bringup.bisect(reproducer, builds=builds("right raises"))
    with np.load(reproducer / "expected.npz") as saved:
        raised = {name: array + 1 for name, array in saved.items()}
    np.savez(reproducer / "expected.npz", **raised)
    assert bringup.bisect(reproducer, builds=builds("wrong right")).first == builds("right")[0]
    with pytest.raises(bringup.UsageError, match=f"such as .*{reproducer.name}"):
        bringup.bisect(reproducer.parent, good="1", bad="2")
