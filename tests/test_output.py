import json

import numpy as np
import onnx
import pytest

import bringup as library
from bringup import graph
from bringup.errors import OutOfTimeError
from bringup.output import REPRODUCER_DRAFT
from bringup.output_folder import OutputFolder
from tests.precision.models import with_weights
from tests.support import planted
from tests.support.models import chain, saved

MODEL = chain("Neg", "Tanh")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_reproducer_that_was_edited_stays_whole_and_an_untouched_one_goes(tmp_path):
    (first,) = library.diagnose(MODEL, planted.wrong_tanh, tmp_path).faults
    (first.reproducer / "issue.md").write_text("My notes")
    edited = contents(first.reproducer)
    (second,) = library.diagnose(MODEL, planted.wrong_tanh, tmp_path).faults
    assert second.reproducer != first.reproducer and (second.reproducer / "repro.py").exists()
    (tmp_path / f"{REPRODUCER_DRAFT}of-a-killed-run" / "draft").mkdir(parents=True)
    library.diagnose(MODEL, planted.healthy, tmp_path)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {
        first.reproducer.name,
        "report.json",
        "report.html",
    }
    assert contents(first.reproducer) == edited


def test_a_stopped_repair_keeps_the_last_good_model_and_an_edited_one_is_never_replaced(tmp_path):
    good = library.repair(MODEL, planted.healthy, tmp_path).result
    before = contents(tmp_path)

    def stop(error):
        def on_progress(_):
            raise error

        return on_progress

    with pytest.raises(KeyboardInterrupt):
        library.repair(MODEL, planted.healthy, tmp_path, on_progress=stop(KeyboardInterrupt()))
    assert contents(tmp_path) == before
    late = library.repair(MODEL, planted.healthy, tmp_path, on_progress=stop(OutOfTimeError("Spent.")))
    assert good.read_bytes() == before[good.relative_to(tmp_path)] and "earlier run" in late.notes[0]
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "failed"
    model = onnx.load(good)
    model.graph.node[0].op_type = "Abs"
    onnx.save(model, good)
    with pytest.raises(library.UsageError, match="changed since"):
        library.repair(MODEL, planted.healthy, tmp_path)


def test_two_jobs_cannot_share_a_folder_and_a_refused_one_leaves_none(tmp_path):
    with (
        OutputFolder(tmp_path / "a/b").held(),
        pytest.raises(library.UsageError, match="Another bringup job"),
    ):
        library.diagnose(MODEL, "ort", tmp_path / "a/b")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("keeps_its_name", [False, True])
def test_the_weights_of_a_renamed_or_copied_model_are_not_replaced(keeps_its_name, tmp_path):
    text, path = "g (float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", tmp_path / "m.onnx"
    old, new = (graph.load(with_weights(text, w=np.full((64, 64), value, "f"))) for value in (1, 2))
    for model in (new, old):  # A model's own data is replaced.
        graph.save(model, path, external_data=True)
    (tmp_path / "old.onnx").write_bytes(path.read_bytes())
    if not keeps_its_name:
        path.unlink()
    before = contents(tmp_path)
    with pytest.raises(library.UsageError, match=r"weights of old\.onnx"):
        graph.save(new, path, external_data=True)
    assert contents(tmp_path) == before


def edited(path):
    path.write_bytes(data := path.read_bytes() + b" ")
    return data


JOBS = {
    "diagnose": lambda model, out: library.diagnose(model, "ort", out),
    "repair": lambda model, out: library.repair(model, "ort", out),
    "sweep": lambda model, out: library.sweep([model], ["ort"], out),
    "fuzz": lambda model, out: library.fuzz("ort", out, ops="Neg", cases=2, jobs=1),
    "compile": lambda model, out: library.compile(model, "ort", out / "artifact"),
    "convert": lambda model, out: library.convert(model, out / "m.onnx"),
    "run": lambda model, out: library.run(model, "ort", out / "y.npz"),
    "offload": lambda model, out: library.offload(model, "vta", out / "m.onnx", html=out / "page.html"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_a_rerun_replaces_its_own_result_and_no_file_that_was_edited(name, tmp_path):
    model = saved(chain("Neg", "Tanh"), tmp_path)
    out = tmp_path / "out"
    JOBS[name](model, out)
    assert JOBS[name](model, out) and not (out / "bringup-earlier").exists()
    for path in [path for path in out.rglob("[!.]*") if path.is_file()]:
        before = path.read_bytes()
        mine = edited(path)
        with pytest.raises(library.UsageError, match="was changed since"):
            JOBS[name](model, out)
        assert path.read_bytes() == mine
        path.write_bytes(before)


def test_a_report_that_is_edited_while_the_job_runs_is_set_aside(tmp_path):
    model = saved(chain("Neg"), tmp_path)
    library.diagnose(model, "ort", tmp_path / "out")
    mine = []
    library.diagnose(
        model,
        "ort",
        tmp_path / "out",
        on_progress=lambda _: mine.append(edited(tmp_path / "out/report.html")),
    )
    assert [path.read_bytes() for path in tmp_path.glob("out/bringup-earlier/*/*")] == mine[-1:]


def test_a_file_of_the_users_that_is_named_as_the_output_is_set_aside(tmp_path):
    (tmp_path / "m.onnx").write_text("mine")
    result = library.convert(chain("Neg"), tmp_path / "m.onnx")
    (kept,) = tmp_path.glob("bringup-earlier/*/m.onnx")
    assert kept.read_text() == "mine" and str(kept.parent) in result.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("file", ["issue.md", "fault.json"])
def test_a_nightly_sweep_goes_on_beside_an_edited_reproducer(file, tmp_path):
    def sweep():
        model = saved(chain("Neg", "Tanh"), tmp_path)
        return library.sweep([model], [planted.backend("wrong_tanh")], tmp_path / "out").faults[0].reproducer

    path = tmp_path / "out" / sweep() / file
    path.write_text(mine := path.read_text().replace("wrong-value", "ticket 4711").replace("Tanh", "Mine"))
    new = sweep()
    assert new.endswith("_") and sweep() == new and path.read_text() == mine
