"""Stored reproducers of both earlier releases, through `bringup upgrade`."""

import ast
import base64
import pickle
import pickletools
import re
import shutil
import subprocess
import sys

import pytest

import bringup
from bringup.diagnosis.manifest import unedited_files
from tests.support import planted
from tests.support.command import ROOT
from tests.support.command import bringup as command

SAMPLES = ROOT / "tests/compatibility"
NAMES = ["format-1/split/by-name", "format-1/split/pickled", "d66a7f5/split/by-name", "d66a7f5/split/pickled"]


def copied(name, folder):
    shutil.copytree(SAMPLES / name, folder / "kept")
    (script,) = folder.rglob("repro.py")
    return script


def run(script, *flags):
    return subprocess.run([sys.executable, *flags, script], capture_output=True, text=True)


def private_names(script):
    """Return what a script imports or unpickles of bringup's, beyond its documented modules."""
    tree = ast.parse(script.read_text())
    names = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    for text in re.findall(r"b64decode\('(.*?)'\)", script.read_text()):
        names += [one for _, one, _ in pickletools.genops(base64.b64decode(text)) if isinstance(one, str)]
    return [
        name for name in names if name.startswith("bringup.") and not re.match(r"bringup.backends(:|$)", name)
    ]


def with_pickle(script, data):
    text = base64.b64encode(data).decode()
    script.write_text(re.sub(r"b64decode\('.*?'\)", f"b64decode('{text}')", script.read_text()))


@pytest.mark.parametrize("name", [*NAMES, "d66a7f5/subclass"])
def test_an_upgraded_reproducer_reproduces_and_its_old_script_is_kept(name, tmp_path):
    script = copied(name, tmp_path)
    old = script.read_bytes()
    was_unedited = bool(unedited_files(script.parent))
    assert bringup.upgrade(tmp_path)
    done = run(script)
    assert (done.returncode, "values differ" in done.stdout) == (1, True), done.stderr
    assert script.with_name("repro.before-upgrade.py").read_bytes() == old
    assert private_names(script) == []
    assert bool(unedited_files(script.parent)) == was_unedited
    assert bringup.upgrade(tmp_path).scripts == ()


def test_a_script_that_needs_no_bringup_is_left_alone(tmp_path):
    copied("d66a7f5/diagnosis", tmp_path)
    result = bringup.upgrade(tmp_path)
    assert (result.reproducers, result.scripts) == (1, ())


def test_each_kind_of_part_that_a_reproducer_pickled_is_rebuilt(tmp_path):
    script = copied("format-1/split/pickled", tmp_path)
    with_pickle(script, (SAMPLES / "format-1/split/parts.pickle").read_bytes())
    assert bringup.upgrade(tmp_path)
    opened = re.findall(r"open_backend\((?:\w+, )?'(.*?)'\)", script.read_text())
    assert opened == ["ort", "tvm", "qemu:aarch64", "sim:target=coreml", "openvino", "iree:opset=17"]


def test_a_backend_that_cannot_be_rebuilt_is_named_with_b_and_none_of_its_code_runs(tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    script = copied("format-1/split/pickled", tmp_path)
    with_pickle(script, pickle.dumps(["bringup.runtime.split", Writes()]))
    script.write_text(script.read_text() + "# My notes\n")
    refused = command("upgrade", tmp_path)
    assert (refused.status, "Name it with -b" in refused.out) == (2, True)
    assert command("upgrade", tmp_path, "-b", "ort").status == 0
    assert run(script).returncode == 1 and script.read_text().endswith("# My notes\n")
    assert not (tmp_path / "ran").exists()


class Holding(bringup.Backend):
    name = "holding"

    def __init__(self):
        super().__init__()
        self.inner = bringup.open_backend("ort")

    def compile(self, path):
        return self.inner.compile(path)


def split_of(host):
    return bringup.split_backend(
        bringup.open_backend(host), nodes={"flip": bringup.open_backend("reference")}
    )


@pytest.mark.parametrize(
    "backend",
    [
        Holding,
        lambda: split_of(planted.backend("wrong_tanh")),
        lambda: split_of(planted.wrong_together(["flip"])),
        lambda: split_of(f"cmd:{sys.executable} {planted.__file__} healthy {{model}} {{inputs}} {{outputs}}"),
    ],
)
def test_a_new_script_holds_only_documented_names_and_opens_its_backend(backend, tmp_path):
    made = backend()
    (script := tmp_path / "script.py").write_text(made.script())
    assert private_names(script) == []
    exec(script.read_text().replace("backend.prepare()", "return backend"), names := {})
    assert names["load"](None).label == made.label


def test_a_script_that_cannot_run_exits_with_2(tmp_path):
    script = copied("d66a7f5/split/by-name", tmp_path)
    bringup.upgrade(tmp_path)
    script.write_text(script.read_text().replace("host=ort", "host=gone"))
    done = run(script)
    assert (done.returncode, "There is no backend 'gone'" in done.stderr) == (2, True)
