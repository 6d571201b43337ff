import subprocess
import sys
from pathlib import Path

import pytest

import bringup
from bringup.sweeping import executors
from bringup.sweeping.plan import expand
from bringup.sweeping.shipping import packed
from bringup.sweeping.task import Task, run_apart
from bringup.sweeping.work import diagnose_model
from tests.support.models import chain, saved

TARGET = 'format = 1\n[[pattern]]\nop = ["Tanh"]\n[numbers]\nactivations = { kind = "float16" }\n'


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "it's \\ é").mkdir()
    monkeypatch.chdir(folder)


@pytest.mark.parametrize("output", [".", "zoo", "zoo/out"])
def test_models_are_found_wherever_the_output_goes_and_reproducers_are_not(output):
    touch("zoo/a.onnx", "zoo/in/b.ONNX", *(f"{output}/m/b/fault-1/{n}" for n in ("model.onnx", "fault.json")))
    assert expand(["zoo"], Path(output)) == ["zoo/a.onnx", "zoo/in/b.ONNX"]


def test_linked_folders_are_searched_once():
    touch("zoo/real/a.onnx", "store/b.onnx", "unasked/c.onnx")
    links = {
        "zoo/alias": "real",
        "zoo/linked": "../store",
        "zoo/up": "..",
        "store/again": ".",
        "store/zoo": "../zoo",
    }
    for link, target in links.items():
        Path(link).symlink_to(target)
    assert expand(["zoo"], Path("out")) == ["zoo/linked/b.onnx", "zoo/real/a.onnx"]


def task_for(backend, model=""):
    return Task("key", "model", "backend", str(model), backend, {"jobs": 1}, diagnose_model, "out")


@pytest.mark.parametrize(
    ("spec", "files"),
    [
        ("sim:target=npu.toml", ["npu.toml"]),
        ("sim:match=exact,target=npu.toml:level=2", ["npu.toml"]),
        ("sim:target=hlscnn", []),
        ("split:a=[sim:target=npu.toml,match=exact],host=be.py:run", ["be.py", "npu.toml"]),
    ],
)
def test_a_task_carries_the_files_that_its_backend_names(spec, files):
    touch("be.py", "hlscnn")
    Path("npu.toml").write_text(TARGET)
    task = packed(task_for(spec))
    assert sorted(Path(name).name for name in task.files) == files
    assert all(f"{{shipped}}/{name}" in task.backend for name in task.files)


def test_a_reproducer_from_a_cluster_runs_the_users_own_file():
    Path("be.py").write_text("from kernels import run\n")
    Path("kernels.py").write_text(
        "import onnxruntime\n"
        "def run(path, feeds):\n"
        "    with open(path, 'rb') as file:\n"
        "        wrong = file.read().replace(b'Tanh', b'Sinh')\n"
        "    return onnxruntime.InferenceSession(wrong).run(None, feeds)\n"
    )
    for name, data in run_apart(
        packed(task_for("be.py:run", saved(chain("Tanh"), Path.cwd())))
    ).files.items():
        touch(name)
        Path(name).write_bytes(data)
    (script,) = Path("out").glob("*/repro.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, "values differ" in done.stdout) == (1, True), done.stderr


@pytest.mark.toolchain
def test_a_cluster_with_no_workers_is_given_tasks_to_grow_for(monkeypatch):
    import distributed

    monkeypatch.setattr(executors, "_NO_WORKER_SECONDS", 0.3)
    submitted = []
    monkeypatch.setattr("bringup.sweeping.shipping.packed", lambda task: submitted.append(task) or task)
    with (
        distributed.LocalCluster(
            n_workers=0, host="127.0.0.1", protocol="tcp", dashboard_address=None
        ) as cluster,
        pytest.raises(bringup.UsageError, match="has no workers"),
    ):
        list(executors.run_on_dask([task_for("ort")] * 5, cluster.scheduler_address, None))
    assert len(submitted) == 2


def test_a_schema_of_another_type_is_shown_as_it_is_written():
    Path("report.json").write_text('{"schema": "1", "results": []}')
    with pytest.raises(bringup.UsageError, match='schema is "1", and this release reads the number 1'):
        bringup.sweep(["m.onnx"], baseline="report.json")
