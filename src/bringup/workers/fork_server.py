"""Starting workers quickly, by having a server that has imported the backend fork them."""

import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bringup.errors import BackendError
from bringup.workers import posix
from bringup.workers.launchers import LaterJob, WorkerPlan, search_path


class ForkServer:
    def __init__(self, plan: WorkerPlan) -> None:
        self._plan = plan
        self._log = plan.new_log()
        self._lock = threading.Lock()
        self._is_ready = False
        self._server: posix.Process
        if plan.may_fork:
            from bringup.workers.server import main

            serve = partial(main, folder=plan.folder)
            self._server, self._control = posix.fork_server(serve, plan.env, self._log)
        else:
            self._server, self._control = posix.start_server(
                "bringup.workers.server", [str(plan.folder)], plan.env, self._log
            )
        self._control.send((search_path(), plan.backend, plan.prepare))

    @property
    def folder(self) -> Path:
        return self._plan.folder

    @property
    def has_died(self) -> bool:
        with self._lock:
            return posix.has_exited(self._server.pid)

    def start(self, memory: int, plan: WorkerPlan | None = None) -> tuple[int, Connection, Path]:
        """`plan` is that of a later pool, whose backend, folder and deadline are its own."""
        job = LaterJob.of(plan, self._plan) if plan else None
        log = (plan := plan or self._plan).new_log()
        with self._lock:
            if not self._is_ready:
                plan.wait_for_start(self._control, self._log, None)
                self._is_ready = True
            self._control.send(("fork", (log, memory, job)))
            channel = posix.offer_channel(self._control)
            return self._control.recv(), channel, log

    def has_exited(self, pid: int) -> bool:
        return bool(self._ask("exited", pid))

    def end(self, pid: int) -> int:
        return int(self._ask("end", pid))

    def stop(self) -> None:
        if self._is_ready:
            with suppress(OSError):
                self._control.send(("stop", None))

    def close(self) -> None:
        self.stop()
        with suppress(EOFError, OSError):  # Its end of the connection closes when it has ended its workers.
            while self._is_ready and self._control.poll(10):
                self._control.recv_bytes()
        self._server.kill()
        self._server.wait()
        self._control.close()

    def _ask(self, verb: str, pid: int) -> Any:
        with self._lock:
            try:
                self._control.send((verb, pid))
                return self._control.recv()
            except (EOFError, OSError) as error:
                raise BackendError(f"{self._plan.title} has lost its server process.") from error
