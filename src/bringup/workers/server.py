"""The fork server: a process that has imported a backend, and forks its workers.

The server never compiles or runs anything, since several backends hang when forked after that.
It also cleans up if the main process is killed.
"""

import functools
import gc
import os
import shutil
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

from bringup.workers import posix
from bringup.workers.launchers import LaterJob
from bringup.workers.worker import work


def main(control: Connection, folder: Path) -> None:
    workers: set[int] = set()
    abandoned = True
    posix.adopt_orphans()
    gc.disable()  # Imports make many objects, and little garbage.
    try:
        sys.path[:], pickled, prepare = control.recv()
        backend, sent = cloudpickle.loads(pickled)
        if backend:
            backend.preload()
        gc.freeze()  # Or a worker's first collection would touch, and so copy, every page of these libraries.
        gc.enable()
        control.send(None)
        while True:
            verb, argument = control.recv()
            if verb == "fork":
                with posix.accept_channel(control) as channel:
                    log, memory, job = argument
                    start = (
                        functools.partial(_work_for, job, channel, memory)
                        if job
                        else functools.partial(work, backend, sent, channel, folder, memory, prepare)
                    )
                    workers.add(pid := posix.fork_group(start, log, control))
                control.send(pid)
            elif verb == "stop":
                abandoned = False
                break
            elif verb == "exited":
                control.send(posix.has_exited(argument))
            else:
                workers.remove(argument)
                control.send(posix.end_group(argument))
    except (EOFError, ConnectionError):
        pass
    except Exception:
        abandoned = False  # The main process is there, and will read the log.
        raise
    finally:
        for pid in workers:
            posix.end_group(pid)
        posix.end_orphans()
        if abandoned:
            shutil.rmtree(folder, ignore_errors=True)


def _work_for(job: LaterJob, channel: Connection, memory: int) -> None:
    job.enter()
    backend, sent = cloudpickle.loads(job.backend)
    work(backend, sent, channel, job.folder, memory, job.prepare)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), Path(sys.argv[2]))
    os._exit(0)  # Tearing the libraries down takes longer than a small job does.
