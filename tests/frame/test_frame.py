"""What every job gets from the frame, through the command."""

import inspect
import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest

import bringup
from bringup.backends import registry
from bringup.bisecting.line import portable_backend
from bringup.cli.command import flags_of
from bringup.cli.commands import PLACES, job_named
from bringup.frame.declaration import Command, job, job_of
from bringup.frame.option import Range, argument, option
from bringup.workarounds.stored import is_harmless
from tests.support import planted
from tests.support.command import ROOT
from tests.support.command import bringup as command
from tests.support.models import chain, saved, text_model

LAYER = (
    """def @main(%x: Tensor[(2, 4), float32], %w: Tensor[(3, 4), float32]) { nn.dense(%x, %w, units=3) }"""
)
HUNG = """
import time, bringup
class Hung(bringup.Backend):
    name = "hung"
    def compile(self, path): ...
    def assign(self, path): time.sleep(600)
"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(chain("Neg", "Tanh"), tmp_path)


def test_profile_of_outputs_that_are_all_nan_is_undecided(tmp_path):
    saved(text_model("g (float[4] x) => (float[4] y) { a = Exp(x) b = Neg(a) y = Sqrt(b) }"), tmp_path)
    done = command("profile", "model.onnx", "--json")
    assert (done.status, done.json["verdict"]) == (3, "undecided")
    assert "Nothing could be compared" in done.json["message"]


@pytest.mark.parametrize("other", ["a.relay", "a.onnx"])
def test_params_reach_each_model_that_takes_them(other, tmp_path):
    (tmp_path / "a.relay").write_text(LAYER)
    np.savez("w.npz", w=np.arange(12, dtype=np.float32).reshape(3, 4))
    bringup.convert("a.relay", "a.onnx", params="w.npz")
    assert command("compare", other, "a.relay", "--params", "w.npz").status == 0
    goal = ["--metric", "cosine", "--at-least", 0.99]
    assert command("repair", "a.relay", "--original", other, "--params", "w.npz", *goal).status == 0


def test_compare_takes_one_backend():
    done = command("compare", "model.onnx", "model.onnx", "-b", "nosuch", "-b", "reference")
    assert (done.status, "takes one backend" in done.err) == (2, True)


@pytest.mark.parametrize(("typed", "meant"), [("dim", "dims"), ("timout", "timeout"), ("shape", "shapes")])
def test_a_mistyped_keyword_gets_the_nearest_real_one(typed, meant):
    with pytest.raises(bringup.UsageError, match=f"check.. takes no '{typed}'. Did you mean '{meant}'"):
        bringup.check("model.onnx", **{typed: 1})
    done = command("check", "model.onnx", "--timout", 1)
    assert (done.status, "--timeout" in done.err) == (2, True)


def test_offload_gives_up_on_a_toolchain_that_hangs(tmp_path):
    (tmp_path / "hung.py").write_text(HUNG)
    (info := tmp_path / "hung-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: hung\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[bringup.backends]\nhung = hung:Hung\n")
    path = os.pathsep.join([str(tmp_path), *sys.path[1:]])
    done = command("offload", "model.onnx", "-b", "hung", "--timeout", 1, "--json", env={"PYTHONPATH": path})
    assert (done.status, done.json["kind"]) == (1, "hang")


def interrupting(path, feeds):
    """Press Ctrl-C once the whole model has been run, while the job looks at its parts."""
    with open("calls", "a") as file:
        file.write(".")
    if os.path.getsize("calls") == int(os.environ["INTERRUPT_AT"]):
        process = psutil.Process()
        job = [
            one for one in process.parents() if any(word.endswith("bin/bringup") for word in one.cmdline())
        ][-1]
        job.send_signal(signal.SIGINT)
        time.sleep(60)
    return planted.wrong_tanh(path, feeds)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["diagnose", "model.onnx", "-b"],
        ["repair", "model.onnx", "-b"],
        ["profile", "model.onnx", "-b"],
        ["compare", "model.onnx", "other.onnx", "--reference"],
    ],
    ids=lambda words: words[0],
)
def test_ctrl_c_gives_what_was_found_and_keeps_an_earlier_result(words, tmp_path):
    saved(chain("Abs", "Tanh"), tmp_path, "other.onnx")
    env = {"INTERRUPT_AT": "5", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
    done = command(*words, f"{__file__}:interrupting", "-o", "new", "--json", env=env)
    assert done.status == 130 and done.json["verdict"] in ("undecided", "failed", "fail", "fault")
    assert (tmp_path / "new/report.json").exists()
    if (
        words[0] != "diagnose"
    ):  # That has a failing part to show by then, which takes the earlier one's place.
        assert command(*words, "reference", "-o", "used").status in (0, 1)
        earlier = (tmp_path / "used/report.json").read_bytes()
        (tmp_path / "calls").unlink()
        assert command(*words, f"{__file__}:interrupting", "-o", "used", env=env).status == 130
        assert (tmp_path / "used/report.json").read_bytes() == earlier


@pytest.mark.parametrize(
    ("call", "flag"),
    [
        (lambda: bringup.check("model.onnx", inputs="x.npz", samples=3), "--samples"),
        (
            lambda: bringup.repair("model.onnx", original="model.onnx", trust_reference=True),
            "--trust-reference",
        ),
        (lambda: bringup.repair("model.onnx", original="model.onnx", cache=False), "--no-cache"),
        (lambda: bringup.compare("model.onnx", "model.onnx", device="qemu:aarch64"), "--device"),
        (lambda: bringup.sweep(["model.onnx"], only=["Relu"]), "--only"),
        (lambda: bringup.sweep(suite="onnx", metric="cosine"), "--metric"),
        (lambda: bringup.offload("model.onnx", "vta", rtol=0.1), "--rtol"),
        (lambda: bringup.rewrite("model.onnx", check=False, seed=3), "--seed"),
        (lambda: bringup.inspect("model.onnx", depth=2), "--depth"),
        (lambda: bringup.bisect("model.onnx", builds=["ort", "reference"], package="x"), "--package"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(call, flag):
    with pytest.raises(bringup.UsageError, match=f"^{flag} .*Leave it out"):
        call()


@pytest.mark.parametrize("name", PLACES)
def test_flags_and_keywords_are_the_same_options(name):
    declared = job_named(name)
    keywords = inspect.signature(getattr(bringup, declared.function.__name__)).parameters.keys()
    assert keywords == declared.options.keys()
    assert keywords - flags_of(declared).keys() <= {"on_progress", "on_cell"}


def test_a_new_command_is_one_function():
    @job(("seed",), Command("Counting", "", []))
    def count_nodes(
        frame, model=argument(), *, most=option("--most", "N", "", 9, parse=int, within=Range(1, 9))
    ):
        return min(most, len(frame.open_model(model).model.graph)) + frame.settings.seed

    assert count_nodes("model.onnx", seed=10) == 12
    assert [one.flag for one in flags_of(job_of(count_nodes)).values()] == [
        "MODEL",
        "--most",
        "--seed",
        "--json",
    ]
    with pytest.raises(bringup.UsageError, match="--most must be from 1 to 9, not 0"):
        count_nodes("model.onnx", most=0)


def test_a_new_backend_is_one_line_of_the_registry(monkeypatch):
    monkeypatch.setitem(registry.BUILT_IN, "onnx.reference", registry.Entry("evaluator:OnnxEvaluator"))
    assert "onnx.reference" in [one.name for one in bringup.list_backends()]
    assert bringup.check("model.onnx", "onnx.reference")
    assert is_harmless("onnx.reference") and portable_backend("onnx.reference").name == "onnx.reference"


def test_a_result_is_true_only_if_its_command_would_exit_with_0():
    assert bringup.check("model.onnx") and bringup.inspect("model.onnx") and bringup.rewrite("model.onnx")
    assert not bringup.check("model.onnx", planted.backend("wrong_tanh"))
    assert not bringup.diagnose("model.onnx", planted.backend("wrong_tanh"))
