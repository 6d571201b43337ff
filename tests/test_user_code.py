"""A user's Python files: what they depend on, and which modules each of them sees."""

import bringup
from bringup.backends.base import fingerprint
from bringup.user_code import files_behind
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
