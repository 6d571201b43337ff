"""`fuzz`: generate small models until the budget is spent, and diagnose each new failure."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from bringup.backends.base import Backend, fingerprint
from bringup.backends.registry import BackendSpec, split_name
from bringup.backends.versions import installed_version
from bringup.diagnosis.reproducer import claim_reproducers
from bringup.errors import BackendError, UsageError
from bringup.formats.registry import open_model
from bringup.formats.sources import ModelSource
from bringup.frame.options import Settings, listed
from bringup.frame.wiring import open_backend, reference_of, require_dialect
from bringup.fuzzing.cases import Generator
from bringup.fuzzing.loop import FuzzTask
from bringup.fuzzing.onnx_cases import OnnxGenerator
from bringup.fuzzing.result import Fuzzing
from bringup.fuzzing.state import STATE_FILE, FuzzState, SubjectStats
from bringup.fuzzing.summary import fuzzing_of
from bringup.fuzzing.task import take_turn
from bringup.output import OutputFolder, atomic_write, expanded
from bringup.sweeping import executors
from bringup.sweeping.report import claim_matrix, read_baseline, write_matrix
from bringup.sweeping.task import Task, TaskResult
from bringup.text import count
from bringup.workers.cache import digest_of_parts
from bringup.workers.system import room_for_jobs

_CASES = "cases"
# After each round the processes learn of each other's findings, and the state is saved.
_FIRST_ROUND_SECONDS, _ROUND_SECONDS = 20.0, 90.0
_LEAST_SECONDS = 2.0  # A shorter round would only start its workers.
_GRACE_SECONDS = 20.0  # Past the budget, for the processes to hand in what they have.
_PACKS = {"onnx": 24, "fx": 8}


def fuzz(
    backend: BackendSpec = "ort",
    output: str | os.PathLike[str] = "bringup-out",
    *,
    budget: float = 60,
    ops: str | Sequence[str] = (),
    like: ModelSource | None = None,
    seed: int = 0,
    baseline: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
    jobs: int | None = None,
    reference: BackendSpec = "reference",
    device: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float | None = None,
    memory_limit: float | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Fuzzing:
    """Look for a backend's faults for `budget` seconds, and write a reproducer for each under `output`.

    Another run with the same `output`, backend and seed goes on from there. After each round,
    `on_progress` gets how many cases have been tried and how many faults found.
    """
    started = time.monotonic()
    each: dict[str, Any] = {
        "reference": reference,
        "device": device,
        "rtol": rtol,
        "atol": atol,
        "timeout": timeout,
        "memory_limit": memory_limit,
    }
    Settings(budget=budget, seed=seed, jobs=jobs, **each)
    baseline = expanded(baseline)
    deadline = started + budget
    before = None if baseline is None else read_baseline(Path(baseline))
    tested = open_backend(backend, device)
    generator, files = _generator(tested, seed, listed(ops), like)
    trusted = reference_of(tested, reference)
    version = installed_version("bringup")
    key = digest_of_parts(
        fingerprint(tested), fingerprint(trusted), repr(generator), version, rtol, atol
    ).hex()
    folder = OutputFolder(output, [*files, *([] if baseline is None else [Path(baseline)])])
    with folder.held():
        claim_matrix(folder)
        folder.claim(STATE_FILE, lambda path: bool(FuzzState.read(path).key))
        earlier = (
            FuzzState.read(folder.path / STATE_FILE)
            if (folder.path / STATE_FILE).exists()
            else FuzzState(key)
        )
        state = earlier if earlier.key == key else FuzzState(key)
        state.subjects = {name: state.subjects.get(name, SubjectStats()) for name in generator.subjects}
        resumed = state.cases
        case_folders = _case_folders(earlier)
        finished = False
        notes = [f"It went on from {count(resumed, 'case')} of earlier runs."] if resumed else []
        task = Task(
            "", "fuzz", tested.given_name or tested.label, "", split_name(backend)[1], each, take_turn
        )
        try:
            for number in itertools.count():
                if (left := deadline - time.monotonic()) < _LEAST_SECONDS and number:
                    break
                longest = _ROUND_SECONDS if number else _FIRST_ROUND_SECONDS
                seconds = left if left < 1.3 * longest else longest
                turns = _turns(generator, state, jobs or room_for_jobs(), seconds, _PACKS[tested.takes])
                tasks = [
                    replace(task, options=each | {"turn": turn, "budget": max(left, 0.1)}) for turn in turns
                ]
                if scheduler:
                    results = executors.run_on_dask(tasks, scheduler, deadline + _GRACE_SECONDS)
                else:
                    results = executors.run_locally(tasks, len(tasks), deadline + _GRACE_SECONDS)
                with closing(results):
                    for done, result in results:
                        notes += _take_in(state, done.options["turn"], result, folder.path)
                        case_folders |= _case_folders(state)
                        state.save(folder.path)
                if on_progress:
                    on_progress(state.cases, len(state.best()))
            finished = True
        finally:
            facts = {
                "finished": finished,
                "resumed": resumed,
                "seconds": time.monotonic() - started,
                "seed": seed,
            }
            found = fuzzing_of(
                state, task.backend_label, generator.operators, before, list(dict.fromkeys(notes)), **facts
            )
            if finished or state.cases > resumed:
                for home in case_folders - _case_folders(state):
                    claim_reproducers(folder, home)
                state.save(folder.path)
                write_matrix(folder.path, found)
                folder.clear()
    return found


def _generator(
    backend: Backend, seed: int, globs: Sequence[str], like: ModelSource | None
) -> tuple[Generator, Iterable[Path]]:
    if not backend.takes_parts:
        raise UsageError(f"{backend.name} runs only one model. Give a backend that compiles any.")
    if like is not None:
        require_dialect(backend, like)
    opened = None if like is None else open_model(like, dialect=backend.takes)
    model, files = (opened.model, opened.files) if opened else (None, ())
    if backend.takes == "onnx":
        return OnnxGenerator.of(seed, globs, model), files
    from bringup.fuzzing.torch_cases import TorchGenerator

    return TorchGenerator.of(seed, globs, model), files


def _turns(generator: Generator, state: FuzzState, jobs: int, seconds: float, pack: int) -> list[FuzzTask]:
    """Each process gets subjects of its own, so that none draws another's cases."""
    known = {cause: one.confidence for cause, one in state.best().items()}
    refused = state.refused()
    parts: list[dict[str, SubjectStats]] = [{} for _ in range(min(jobs, len(state.subjects)))]
    shares = generator.subjects
    loads = [0.0] * len(parts)
    for name in sorted(shares, key=lambda name: -shares[name]):
        parts[at := loads.index(min(loads))][name] = state.subjects[name]
        loads[at] += shares[name]
    return [FuzzTask(generator, FuzzState(state.key, part), known, refused, seconds, pack) for part in parts]


def _take_in(state: FuzzState, turn: FuzzTask, result: TaskResult, folder: Path) -> list[str]:
    """Merge a turn's state, write its new reproducers, and return any notes on it."""
    if result.ledger is None:
        message = result.cells[0].message
        if not state.cases:
            raise BackendError(message)
        for subject in turn.state.subjects.values():  # The same cases would end the same way.
            subject.drawn += 1000
            subject.pending.clear()
        return [f"A round was lost. {message}"]
    for name, subject in result.ledger.subjects.items():
        for at in range(len(state.subjects[name].findings), len(subject.findings)):
            finding = subject.findings[at]
            sent = Path(finding.fault.reproducer)
            case_folders = (
                Path(_CASES, sent.parent.name + f"-{copy}" * (copy > 1)) for copy in itertools.count(1)
            )
            place = next(
                home / sent.name for home in case_folders if not os.path.lexists(folder / home / sent.name)
            )
            for file, data in result.files.items():
                if Path(file).parent == sent:
                    with atomic_write(folder / place / Path(file).name) as target:
                        target.write(data)
            subject.findings[at] = replace(finding, fault=replace(finding.fault, reproducer=place.as_posix()))
        state.subjects[name] = subject
    return []


def _case_folders(state: FuzzState) -> set[str]:
    """Return the folders of the cases whose reproducers a report of this state names."""
    return {f"{_CASES}/{Path(str(one.fault.reproducer)).parent.name}" for one in state.best().values()}
