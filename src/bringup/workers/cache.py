"""Replies of earlier probes, by content. Each is one file, written atomically, so runs can share them.

The nth time that a run makes a request, it gets the nth reply. So a repeated run replays the first,
and a retry within one run is always a real one.
"""

import hashlib
import io
import os
import pickle
import threading
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bringup.errors import UsageError
from bringup.output import atomic_write, over_limit, user_cache
from bringup.values.arrays import flatten, size_in_bytes
from bringup.workers.messages import Reply

MAX_BYTES = 1 << 30
_MAX_ENTRY_BYTES = 1 << 26
_BLOCK = 1 << 15  # What an entry counts as at least, which bounds their number too.
_ALLOWED = {"Reply", "RunFailure", "dtype", "ndarray", "_reconstruct", "_frombuffer", "scalar"}


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "ml_dtypes" or (name in _ALLOWED and module.startswith(("numpy", "bringup.workers."))):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(name)


def probe_folder() -> Path:
    return Path(os.environ.get("BRINGUP_PROBE_CACHE") or user_cache() / "probes")


def digest_of(tensor: Any) -> bytes:
    """Hash an onnx-ir tensor. One in external data is streamed, so that it takes no memory."""
    if not hasattr(tensor, "location"):
        return hashlib.sha256(tensor.tobytes()).digest()
    digest = hashlib.sha256()
    left = tensor.nbytes
    with open(tensor.path, "rb") as file:
        file.seek(tensor.offset or 0)
        while chunk := file.read(min(left, 1 << 22)):
            digest.update(chunk)
            left -= len(chunk)
    return digest.digest()


def digest_of_parts(*parts: Any) -> bytes:
    """Hash bytes, values by name, and whatever has a `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, dict):
            for name, array in flatten(part).items():
                digest.update(repr((name, array.dtype.name, array.shape)).encode())
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            part = len(part)
        data = part if isinstance(part, bytes) else repr(part).encode()
        digest.update(b"%d:%b" % (len(data), data))
    return digest.digest()


class Cache:
    def __init__(self, folder: Path, identity: bytes, max_bytes: int = MAX_BYTES) -> None:
        """`identity` is a digest of all that a reply depends on, besides the request."""
        self.hits = 0
        self._folder = folder
        self._identity = identity
        self._max_bytes = max_bytes
        self._asked: Counter[bytes] = Counter()
        self._used: list[Path] = []
        self._written = 0
        self._lock = threading.Lock()

    def place(self, request: bytes) -> Path:
        """Return the file for the next request with this digest."""
        with self._lock:
            self._asked[request] += 1
            self._used.append(self._file(request, self._asked[request]))
            return self._used[-1]

    def holds(self, request: bytes) -> bool:
        return self._file(request, self._asked[request] + 1).exists()

    def _file(self, request: bytes, number: int) -> Path:
        return self._folder / f"{digest_of_parts(self._identity, request).hex()[:40]}-{number}.probe"

    def read(self, place: Path, limit: float) -> Reply | None:
        """Return the stored reply, unless the request would have ended otherwise under this time limit."""
        try:
            data = place.read_bytes()
            if zlib.crc32(memoryview(data)[4:]).to_bytes(4) != data[:4]:
                return None
            reply: Reply = _Reader(io.BytesIO(data[4:])).load()
            hung = reply.failure is not None and reply.failure.kind == "hang"
            os.utime(place)
        except Exception:  # Missing, damaged, or from another release: all are just a miss.
            return None
        # Default limits vary a little from run to run, so a hang under nearly this one still counts.
        still_holds = limit <= 1.25 * reply.seconds if hung else reply.seconds <= limit
        if not still_holds:
            return None
        self.hits += 1
        return reply

    def write(self, place: Path, reply: Reply) -> None:
        arrays = [result for result in reply.results if isinstance(result, list)]
        if size_in_bytes({"": arrays}) > _MAX_ENTRY_BYTES:
            return
        data = pickle.dumps(reply, protocol=5)
        with suppress(UsageError), atomic_write(place) as file:  # A full or read-only cache stops nothing.
            file.write(zlib.crc32(data).to_bytes(4) + data)
        self._written += max(len(data), _BLOCK)
        if self._written > self._max_bytes // 4:
            self.prune()

    def forget(self) -> None:
        """Remove all that this run read or wrote."""
        for place in self._used:
            with suppress(OSError):
                place.unlink()

    def prune(self) -> None:
        """Remove the entries that were used longest ago, and drafts of killed runs, down to the limit."""
        if not self._written:
            return
        self._written = 0
        found = []
        with suppress(OSError):
            for file in os.scandir(self._folder):
                with suppress(OSError):
                    if file.name.endswith(".probe") or file.name.startswith(".bringup-"):
                        found.append((file.stat().st_mtime, max(file.stat().st_size, _BLOCK), Path(file)))
        for path in over_limit(found, self._max_bytes):
            with suppress(OSError):
                path.unlink()
