"""Virtual environments in the user's cache. Each is there whole or not at all."""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bringup.bisecting.installer import Installer
from bringup.errors import SetupError, UsageError
from bringup.installing import InstallError
from bringup.output import draft_folder, over_limit, user_cache, write_text
from bringup.output_folder import OutputFolder

_MARK = "bringup-size"  # It holds the size in bytes, and its time is that of the last use.
_LEAST_FREE_BYTES = 64 << 20


class Environments:
    def __init__(self, folder: Path, installer: Installer, max_bytes: int) -> None:
        self._folder = folder
        self._installer = installer
        self._max_bytes = max_bytes

    def holds(self, requirements: Sequence[str]) -> bool:
        return (self._place(requirements) / _MARK).exists()

    def get(self, requirements: Sequence[str]) -> Path:
        """Return an environment with these packages. Raises InstallError if there can be none."""
        place = self._place(requirements)
        if not self.holds(requirements):
            with draft_folder(place, replace=True) as draft:
                try:
                    self._installer.create(draft, requirements)
                except InstallError:
                    _require_room(draft)
                    raise
                write_text(draft / _MARK, str(_size(draft)))
        os.utime(place / _MARK, ns=(time.time_ns(),) * 2)  # The file system's own clock is coarse.
        self.prune(keep=place)
        return place

    def discard(self, requirements: Sequence[str]) -> None:
        _remove(self._place(requirements))

    def prune(self, keep: Path | None = None) -> None:
        """Remove the environments that were used longest ago, down to the limit."""
        found = []
        for mark in self._folder.glob(f"*/{_MARK}"):
            with suppress(OSError, ValueError):
                found.append((mark.stat().st_mtime_ns, int(mark.read_bytes()), mark.parent))
        for place in over_limit(found, self._max_bytes):
            if place != keep:
                _remove(place)

    def _place(self, requirements: Sequence[str]) -> Path:
        key = hashlib.sha256(repr((self._installer.identity, *requirements)).encode()).hexdigest()[:12]
        return self._folder / "-".join([*re.findall(r"[\w.]+", requirements[0]), key])


@contextmanager
def open_environments(installer: Installer, max_bytes: int) -> Iterator[Environments]:
    """One job has the cache at a time: another could remove an environment from under a trial."""
    folder = user_cache() / "environments"
    with ExitStack() as stack:
        try:
            stack.enter_context(OutputFolder(folder).held())
        except UsageError:
            raise SetupError(
                f"{folder} is in use by another bisection, or cannot be written. "
                "Wait, or set XDG_CACHE_HOME to another folder."
            ) from None
        for place in folder.iterdir():  # What a killed job was making or removing.
            is_half_removed = re.search(r"-[0-9a-f]{12}$", place.name) and not (place / _MARK).exists()
            if place.name.startswith(".bringup-") or is_half_removed:
                _remove(place)
        environments = Environments(folder, installer, max_bytes)
        stack.callback(environments.prune)
        yield environments


def _require_room(folder: Path) -> None:
    """On a full disk every release fails to install, which says nothing of the release."""
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise UsageError(f"The disk of {folder.parent} is full. Free some space, or set XDG_CACHE_HOME.")


def _size(folder: Path) -> int:
    return sum(os.lstat(Path(root, name)).st_size for root, _, names in os.walk(folder) for name in names)


def _remove(place: Path) -> None:
    with suppress(OSError):  # The mark goes first, so that half an environment is never taken for a whole.
        (place / _MARK).unlink()
    shutil.rmtree(place, ignore_errors=True)
