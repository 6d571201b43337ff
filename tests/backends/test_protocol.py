"""What someone who writes a backend must do, and what declaring a trait brings."""

import os
import shutil
import subprocess
import sys
import threading

import pytest

import bringup
from bringup.backends.abilities import Saves
from bringup.backends.base import fingerprint
from bringup.comparison import first_check
from bringup.comparison.runner import BackendRunner
from tests.support import planted
from tests.support.command import ROOT
from tests.support.models import chain


class Minimal(bringup.Backend):
    name = "minimal"

    def compile(self, path):
        return lambda feeds: planted.wrong_tanh(path, feeds)


class Declared(Minimal):
    is_calibrated = is_concurrent = is_cacheable = True


def test_a_backend_needs_only_a_name_and_compile(tmp_path):
    (fault,) = bringup.diagnose(chain("Neg", "Tanh"), Minimal(), tmp_path).faults
    assert fault.nodes == ("tanh1",) and not Minimal().can(Saves)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run(
        [sys.executable, fault.reproducer / "repro.py"], env=env, capture_output=True, text=True
    )
    assert (done.returncode, "values differ" in done.stdout) == (1, True)


@pytest.mark.slow
def test_declared_traits_bring_the_cache_and_spare_the_controls(tmp_path):
    plain, declared = (
        [bringup.diagnose(chain("Neg", "Tanh"), kind(), tmp_path) for _ in range(2)]
        for kind in (Minimal, Declared)
    )
    assert plain[1].cached_probes == 0 < declared[1].cached_probes
    assert declared[0].faults[0].probes_to_locate < plain[0].faults[0].probes_to_locate


def test_probes_made_ahead_are_used_and_change_nothing(tmp_path, monkeypatch):
    model = chain(*["Neg", "Sin"] * 20, "Tanh", *["Neg", "Sin"] * 20)
    alone = bringup.diagnose(model, Declared(), tmp_path, jobs=1, cache=False)
    prefetch, run, send = BackendRunner.prefetch, first_check.ModelCheck.run, BackendRunner._send
    ahead, screened, sent = [], threading.Event(), []

    def watched_prefetch(runner, cut, *arguments):
        ahead.append(len(cut.graph))
        wait = prefetch(runner, cut, *arguments)
        screened.set()
        return wait

    def watched_send(runner, request, *arguments, **named):
        if runner.backend.name == "minimal" and hasattr(request, "path"):
            sent.append(request.path.read_bytes())
        return send(runner, request, *arguments, **named)

    monkeypatch.setattr(BackendRunner, "prefetch", watched_prefetch)
    monkeypatch.setattr(BackendRunner, "_send", watched_send)
    monkeypatch.setattr(first_check.ModelCheck, "run", lambda check: screened.wait(60) and run(check))
    helped = bringup.diagnose(model, Declared(), tmp_path, jobs=2, cache=False)
    assert helped.faults == alone.faults
    screens = [data for data in sent if len(bringup.graph.load(data).graph) == 3]
    assert ahead[0] == 3 and len(screens) == 1


def test_backends_with_one_label_have_identities_of_their_own(tmp_path):
    for folder in ("old", "new"):
        (tmp_path / folder).mkdir()
        shutil.copy(planted.__file__, tmp_path / folder / "npu.py")
    functions = [f"{tmp_path}/{folder}/npu.py:healthy" for folder in ("old", "new")]
    commands = [f"cmd:{sys.executable} {name} {{model}} {{outputs}}" for name in ("old.py", "new.py")]
    for specs in (functions, commands, [f"split:node:a={spec}" for spec in functions]):
        first, second = map(bringup.open_backend, specs)
        assert first.label == second.label and first.identity != second.identity
        assert first.identity == bringup.open_backend(specs[0]).identity
    before = fingerprint(backend := bringup.open_backend(functions[0]))
    (tmp_path / "old/npu.py").write_text("healthy = None")
    assert fingerprint(backend) != before
