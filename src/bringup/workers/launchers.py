"""What the two ways to start workers share. One forks them from a server, and the other spawns them."""

import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class WorkerPlan:
    title: str  # For messages.
    backend: bytes  # Pickled, in a pair with the state of its modules.
    folder: Path
    env: Mapping[str, str]
    prepare: bool
    # Waits for a process's first message, and raises BackendError if that is a complaint, or none comes.
    wait_for_start: Callable[[Connection, Path, int | None], None]
    may_fork: bool = False  # Whether a fork server may itself be a copy of this process. See forking.py.
    libraries: Hashable = None  # Equal for backends that import the same, and so can share a fork server.

    def new_log(self) -> Path:
        return self.folder / f"{secrets.token_hex(6)}.log"


@dataclass(frozen=True)
class LaterJob:
    """What a worker must take on if its fork server was started for an earlier job."""

    backend: bytes
    folder: Path
    prepare: bool
    # Only the variables that differ, since importing the backend may have set others. None unsets one.
    env: Mapping[str, str | None]
    working_folder: str
    search_path: list[str]

    @classmethod
    def of(cls, plan: WorkerPlan, first: WorkerPlan) -> "LaterJob":
        env = {name: plan.env.get(name) for name, _ in plan.env.items() ^ first.env.items()}
        return cls(plan.backend, plan.folder, plan.prepare, env, os.getcwd(), search_path())

    def enter(self) -> None:
        for name, value in self.env.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        tempfile.tempdir = None
        os.chdir(self.working_folder)
        sys.path[:] = self.search_path


class Launcher(Protocol):
    def start(self, memory: int) -> tuple[int, Connection, Path]:
        """Return a new worker's process id, its channel and its log."""

    def has_exited(self, pid: int) -> bool: ...

    def end(self, pid: int) -> int:
        """Kill a worker and all that it started. Return its exit status, or minus its signal."""

    def stop(self) -> None:
        """Begin to end every process. It is safe to call twice."""

    def close(self) -> None:
        """Stop, and wait for the end."""


def with_temporary_folder(env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """What backends and their tools leave in the temporary folder then goes away with ours."""
    return {**env, **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder))}


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]
