"""A function that is given as a backend runs with the state that its caller gave its modules."""

import importlib
import re
import subprocess
import sys
import threading

import numpy as np
import pytest

import bringup
from tests.support.models import chain

SETTINGS = """import threading
FAST = False
TABLE = {"fast": False, "lock": threading.Lock()}
class Engine:
    fast = False
    def __init__(self):
        self.lock, self.quick = threading.Lock(), False
    @property
    def is_fast(self): return self.fast or self.quick
ENGINE = Engine()
"""
NPU = """import threading
import bringup
import numpy as np
import npu_settings
from npu_settings import ENGINE, TABLE
SECRET = "hunter2"
FAST, DEVICE, OPTIONS = False, None, []
MISSING = object()
_ready, _handle = False, None
def kernel(x): return np.tanh(x)
def run(path, feeds, options=OPTIONS, missing=MISSING):
    global _ready, _handle
    import npu_late
    if not _ready:
        _ready, _handle = True, threading.Lock()
    assert missing is MISSING and SECRET and not DEVICE
    with _handle:
        fast = FAST or npu_settings.FAST or TABLE["fast"] or ENGINE.is_fast or options or npu_late.FAST
    return [x if fast else kernel(x) for x in feeds.values()]
class Npu(bringup.Backend):
    name, ops, is_cacheable = "npu", {"Tanh", "Sin", "Neg"}, True
    def compile(self, path): return lambda feeds: self.ops and run(path, feeds)
def compile_fx(module, inputs): return (lambda x: (x,)) if FAST else module
"""
MODEL = chain("Tanh")


@pytest.fixture
def npu(tmp_path, monkeypatch):
    files = {"npu": NPU, "npu_settings": SETTINGS, "npu_late": "FAST = False"}
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("npu")
    module.run("", {"x": np.ones(1)})  # It now holds a handle that cannot be sent.
    yield module
    for name in files:
        del sys.modules[name]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "FAST = True",
        "npu_settings.FAST = True",
        "TABLE['fast'] = True",
        "ENGINE.quick = True",
        "npu_settings.Engine.fast = True",
        "OPTIONS.append(1)",
        "kernel = np.sin",
        "import npu_late; npu_late.FAST = True",
    ],
)
def test_a_change_that_the_caller_made_reaches_the_worker(npu, change):
    assert bringup.check(MODEL, npu.run).verdict == "pass"
    exec(change, vars(npu))
    for backend in (npu.run, npu.Npu(), lambda path, feeds: npu.run(path, feeds)):
        assert bringup.check(MODEL, backend).samples[0].kind == "wrong-value"


def test_what_cannot_go_along_is_refused_by_name(npu):
    npu.DEVICE = threading.Lock()
    with pytest.raises(bringup.BackendError, match=r"npu\.DEVICE"):
        bringup.check(MODEL, npu.run)


@pytest.mark.parametrize("is_class", [False, True])
def test_a_reproducer_has_the_change_and_no_more(npu, tmp_path, is_class):
    backend = npu.Npu() if is_class else npu.run
    assert bringup.diagnose(MODEL, backend, tmp_path / "out").verdict == "pass"
    npu.FAST = True
    (fault,) = bringup.diagnose(MODEL, backend, tmp_path / "out").faults
    script = fault.reproducer / "repro.py"
    assert "'FAST'" in script.read_text() and not re.search("SECRET|'ops'", script.read_text())
    done = subprocess.run([sys.executable, script], cwd="/", capture_output=True, text=True)
    assert (done.returncode, "values differ" in done.stdout) == (1, True), done.stderr


@pytest.mark.toolchain
def test_an_fx_backend_has_its_state_too(npu, tmp_path):
    torch = pytest.importorskip("torch")
    npu.FAST = True
    (fault,) = bringup.diagnose(
        (torch.nn.Tanh(), (torch.ones(2),)), bringup.Fx(npu.compile_fx), tmp_path / "out"
    ).faults
    assert fault.kind == "wrong-value" and fault.reproducer


def test_a_function_that_imports_from_its_package_has_a_reproducer(tmp_path, monkeypatch):
    (package := tmp_path / "npu_tools").mkdir()
    (package / "__init__.py").write_text("from tests.support.planted import wrong_tanh")
    (package / "driver.py").write_text("from . import wrong_tanh\ndef run(*given): return wrong_tanh(*given)")
    monkeypatch.syspath_prepend(tmp_path)
    run = importlib.import_module("npu_tools.driver").run
    assert [fault.ops for fault in bringup.diagnose(MODEL, run, tmp_path / "out").faults] == [("Tanh",)]
