"""A user's Python files: what they depend on, and which modules each of them sees."""

import importlib
import sys
from importlib.machinery import PathFinder

import onnx_ir as ir
import pytest

import bringup
from bringup.backends.base import fingerprint
from bringup.user_code import files_behind, find_function, siblings
from bringup.values.given import open_inputs
from tests.support.models import chain


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def behind(file):
    return {path.relative_to(file.parent).as_posix() for path in files_behind(file)}


def test_the_files_behind_a_file_are_those_that_it_may_import(tmp_path):
    needed = {
        "npu.PY": "import numpy, first\ndef run():\n    from space.inner import deep",
        "first.py": "import importlib, package.a\nimportlib.import_module('named')",
        "named.py": "import first\nnot python",
        "package/__init__.py": "",
        "package/a.py": "from . import b\nimport last",
        "package/b.py": "",
        "space/inner/deep.py": "",
        "last.py": "",
    }
    others = ["unused.py", "space/out/report.json", "space/out/repro.py", "package/__pycache__/a.pyc"]
    write(tmp_path, needed | dict.fromkeys(others, ""))
    assert behind(tmp_path / "npu.PY") == needed.keys()


def test_a_computed_import_may_be_of_any_module(tmp_path):
    write(tmp_path, {"npu.py": "__import__(name)", "a.py": "", "data/b.py": ""})
    assert behind(tmp_path / "npu.py") == {"npu.py", "a.py"}


def test_an_edit_to_a_helper_makes_another_backend(tmp_path):
    write(tmp_path, {"npu.py": "from kernels import run", "kernels.py": ""})
    before = fingerprint(bringup.open_backend(f"{tmp_path}/npu.py:run"))
    write(tmp_path, {"kernels.py": "run = print"})
    assert fingerprint(bringup.open_backend(f"{tmp_path}/npu.py:run")) != before


def test_a_files_suffix_may_be_in_capitals(tmp_path):
    code = "def run(path, feeds): return [-x for x in feeds.values()]\ndef score(*given): return 1.0"
    file = write(tmp_path, {"NPU.PY": code}) / "NPU.PY"
    assert bringup.check(chain("Neg"), f"{file}:run", metric=f"{file}:score", at_least=1).verdict == "pass"


@pytest.fixture(autouse=True)
def imports_undone(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if str(tmp_path) in (siblings.home_of(name) or "")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("module", "code"),
    [
        ("own.py", "import own\ndef samples(): yield own.X"),
        ("own.py", "def samples():\n    for _ in 'a':\n        import own\n        yield own.X"),
        ("own/__init__.py", "import importlib\ndef samples(): yield importlib.import_module('own').X"),
        ("space/own.py", "def samples():\n    from space.own import X\n    yield X"),
        (
            "src/own.py",
            "import sys\nsys.path.insert(0, __file__[:-7] + 'src')\nimport own\nsamples = lambda: [own.X]",
        ),
    ],
)
def test_each_file_sees_the_modules_beside_it(tmp_path, module, code):
    for number in (1, 2):
        write(tmp_path / str(number), {module: f"X = [{number}.0]", "data.py": code})
    inputs = [f"{tmp_path}/{number}/data.py:samples" for number in (1, 2, 1, 2)]
    samples = open_inputs(inputs, ir.from_proto(chain("Neg", shape=(1,))))
    assert [sample.feeds["v0"].item() for sample in samples] == [1, 2, 1, 2]


def test_the_callers_module_of_that_name_is_neither_seen_nor_lost(tmp_path):
    write(tmp_path, {"a/own.py": "X = 1", "b/own.py": "X = 2", "b/f.py": "import own\nf = lambda: own.X"})
    sys.path.insert(0, str(tmp_path / "a"))
    mine = importlib.import_module("own")
    assert find_function(tmp_path / "b/f.py", "f")() == 2
    assert sys.modules["own"] is mine
    assert PathFinder.find_spec("own").origin == mine.__file__  # As a worker would find it.


def test_a_module_that_two_files_both_mean_is_run_once(tmp_path):
    code = f"import sys\nsys.path.append({str(tmp_path)!r})\nimport sdk.core\nf = lambda: sdk.core"
    write(tmp_path, {"sdk/__init__.py": "", "sdk/core.py": "", "a/f.py": code, "b/g.py": code})
    assert find_function(tmp_path / "a/f.py", "f")() is find_function(tmp_path / "b/g.py", "f")()


def test_an_edit_to_a_sibling_is_seen_in_the_same_process(tmp_path):
    write(tmp_path, {"own.py": "X = 1", "f.py": "from own import X\nf = lambda: X"})
    assert find_function(tmp_path / "f.py", "f")() == 1
    write(tmp_path, {"own.py": "X = 22"})
    assert find_function(tmp_path / "f.py", "f")() == 22


@pytest.mark.toolchain
def test_two_models_with_a_layers_file_each_are_told_apart(tmp_path):
    pytest.importorskip("torch")
    layers = "import torch\nclass Block(torch.nn.Module):\n    def forward(self, x): return torch.{}(x)"
    build = "import torch, layers\ndef build(): return layers.Block(), (torch.ones(2),)"
    for op in ("sin", "exp"):
        write(tmp_path / op, {"layers.py": layers.format(op), "model.py": build})
    # Each check holds the program, as a worker unpickles it, against what it gave here.
    for op in ("sin", "exp", "sin"):
        assert bringup.check(f"{tmp_path}/{op}/model.py:build", "eager").verdict == "pass"
    assert bringup.compare(*(f"{tmp_path}/{op}/model.py:build" for op in ("sin", "exp"))).verdict == "fail"
