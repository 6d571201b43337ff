"""Fork servers that outlive a job, so that the next job need not import its backend again.

A server never runs a model, and every job's workers are new, so no job can affect another.
"""

import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from bringup.errors import BackendError
from bringup.workers.fork_server import ForkServer
from bringup.workers.launchers import WorkerPlan, with_temporary_folder

_MOST_KEPT = 10  # Each holds its libraries in memory: 0.1 GB, or 0.5 GB with PyTorch.

_is_keeping = threading.Event()
_lock = threading.RLock()
_kept: dict[Hashable, ForkServer] = {}  # By their libraries. The one that was used last is last.
_open_pools = Counter[ForkServer]()


@contextmanager
def keeping_servers() -> Iterator[None]:
    """Jobs in such blocks share their servers, which end with this process."""
    _is_keeping.set()
    try:
        yield
    finally:
        _is_keeping.clear()


def is_keeping_servers() -> bool:
    return _is_keeping.is_set()


def _borrow(plan: WorkerPlan) -> ForkServer:
    with _lock:
        server = _kept.pop(plan.libraries, None)
        if server and server.has_died:
            _discard(server)
            server = None
        if server is None:
            folder = Path(tempfile.mkdtemp(prefix="bringup-"))  # If this process ends, the server removes it.
            server = ForkServer(replace(plan, folder=folder, env=with_temporary_folder(plan.env, folder)))
        _kept[plan.libraries] = server
        _open_pools[server] += 1
        for libraries in list(_kept)[:-_MOST_KEPT]:
            if not _open_pools[_kept[libraries]]:
                _discard(_kept.pop(libraries))
        return server


def _discard(server: ForkServer) -> None:
    server.close()
    shutil.rmtree(server.folder, ignore_errors=True)


class KeptServer:
    """One pool's use of a server that stays. Closing it ends only that pool's workers."""

    def __init__(self, plan: WorkerPlan) -> None:
        self._plan = plan
        self._lock = threading.RLock()
        self._is_closed = False
        self._pids: set[int] = set()
        self._server = _borrow(plan)

    def start(self, memory: int) -> tuple[int, Connection, Path]:
        with self._lock:
            self._require_open()
            worker = self._server.start(memory, self._plan)
            self._pids.add(worker[0])
            return worker

    def has_exited(self, pid: int) -> bool:
        with self._lock:
            self._require_open()
            return self._server.has_exited(pid)

    def end(self, pid: int) -> int:
        with self._lock:
            self._require_open()
            self._pids.remove(pid)
            return self._server.end(pid)

    def stop(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            with suppress(BackendError):
                while self._pids:
                    self._server.end(self._pids.pop())
        with _lock:
            _open_pools[self._server] -= 1

    def close(self) -> None:
        self.stop()

    def _require_open(self) -> None:
        if self._is_closed:  # A thread of the job may still be at work.
            raise BackendError(f"{self._plan.title} is closed.")
