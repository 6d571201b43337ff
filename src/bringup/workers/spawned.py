"""A worker that was started as a process of its own, where there is no fork server."""

import os
import pickle
import shutil
import sys
import threading
from multiprocessing.connection import Client, Connection
from pathlib import Path

from bringup.workers.spawner import kill_tree
from bringup.workers.worker import work


def main() -> None:
    address, key, sys.path[:], pickled, folder, memory, prepare = pickle.load(sys.stdin.buffer)
    # A backend's tools must not inherit the pipe that tells whether the main process lives.
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with_parent, args=(pipe, folder), daemon=True).start()
    if isinstance(address, int):
        os.set_inheritable(address, False)
    with Connection(address) if isinstance(address, int) else Client(address, authkey=key) as channel:
        channel.send(None)
        backend, sent = pickle.loads(pickled)
        if backend:
            backend.preload()
        work(backend, sent, channel, folder, memory, prepare)  # type: ignore[arg-type, unused-ignore]


def _end_with_parent(pipe: int, folder: Path) -> None:
    """The main process kills a worker before it closes the pipe, unless it is killed itself."""
    os.read(pipe, 1)
    shutil.rmtree(folder, ignore_errors=True)
    kill_tree(os.getpid())


if __name__ == "__main__":
    main()
    os._exit(0)  # Tearing the libraries down takes longer than a small job does.
