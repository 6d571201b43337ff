"""Starting each worker as a new interpreter, which works on every system."""

import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Listener, Pipe
from pathlib import Path

import psutil

from bringup.errors import BackendError
from bringup.workers.launchers import WorkerPlan, search_path

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class _Spawned:
    process: subprocess.Popen[bytes]
    channel: Future[Connection]
    log: Path
    memory: int


class Spawner:
    def __init__(self, plan: WorkerPlan, memory: int) -> None:
        self._plan = plan
        self._lock = threading.Lock()
        self._is_closed = False
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._first = [self._spawn(memory)]  # It imports the backend while the caller goes on.

    def start(self, memory: int) -> tuple[int, Connection, Path]:
        with self._lock:
            if self._is_closed:
                raise BackendError(f"{self._plan.title} is closed.")
            worker = (
                self._first.pop() if self._first and self._first[0].memory == memory else self._spawn(memory)
            )
        while worker.process.poll() is None or worker.channel.done():
            with suppress(TimeoutError):
                return worker.process.pid, worker.channel.result(_POLL_SECONDS), worker.log
        last = worker.log.read_text(errors="replace").strip().splitlines()[-1:] or ["its process died"]
        raise BackendError(f"{self._plan.title} does not start: {last[0]}")

    def has_exited(self, pid: int) -> bool:
        return pid not in self._processes or self._processes[pid].poll() is not None

    def end(self, pid: int) -> int:
        if (process := self._processes.pop(pid, None)) is None:
            raise BackendError(f"{self._plan.title} is closed.")
        kill_tree(pid)
        status = process.wait()
        assert process.stdin is not None
        with suppress(OSError):
            process.stdin.close()
        return status

    def close(self) -> None:
        self.stop()

    def stop(self) -> None:
        with self._lock:
            self._is_closed = True
            for pid in list(self._processes):
                with suppress(BackendError):
                    self.end(pid)

    def _spawn(self, memory: int) -> _Spawned:
        plan = self._plan
        log = self._plan.new_log()
        key = secrets.token_bytes(32)
        channel = Future[Connection]()
        (ours, theirs) = Pipe()
        # Windows passes no descriptors on, so there the worker connects to a named pipe. Elsewhere that would
        # be a socket's file, which has a short limit on its path and stays if this process is killed.
        listener = Listener(authkey=key) if os.name == "nt" else None
        address = listener.address if listener else theirs.fileno()
        with log.open("ab") as output, theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bringup.workers.spawned"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=plan.env,
                pass_fds=() if listener else (theirs.fileno(),),
                # Out of reach of the terminal's Ctrl-C. Each of the two is for one kind of system.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self._processes[process.pid] = process
        settings = address, key, search_path(), plan.backend, plan.folder, memory, plan.prepare

        def connect() -> None:
            assert process.stdin is not None
            # If the process dies, `start` says why.
            with suppress(OSError, EOFError, ValueError), listener or nullcontext():
                pickle.dump(settings, process.stdin)
                process.stdin.flush()
                connection = listener.accept() if listener else ours
                connection.recv()  # The worker's greeting.
                channel.set_result(connection)

        threading.Thread(target=connect, daemon=True).start()
        return _Spawned(process, channel, log, memory)


def kill_tree(pid: int) -> None:
    """The process may be this one, so it goes last."""
    children = []
    with suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    # What a worker started before it died has no parent any more, and is known only by its group.
    with suppress(AttributeError, OSError):
        os.killpg(pid, signal.SIGKILL)
    with suppress(psutil.Error):
        psutil.Process(pid).kill()
