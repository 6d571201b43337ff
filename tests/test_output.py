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
from tests.support.models import chain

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
    assert {path.name for path in tmp_path.iterdir()} == {first.reproducer.name, "report.json", "report.html"}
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
