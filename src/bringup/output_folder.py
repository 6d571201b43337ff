"""The one owner of what jobs write. It replaces or deletes only what it wrote, and only if that is unedited.

It keeps the digest of each thing that it writes. A file that has no digest on record may or may not have
been edited, so it is set aside.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bringup.errors import BringupError, UsageError
from bringup.output import (
    DRAFT,
    REPRODUCER_DRAFT,
    expanded,
    file_digest,
    refuse_overwrite,
    stamps,
    user_cache,
    write_text,
)
from bringup.text import listing

DIGESTS = ".bringup.json"
SET_ASIDE = "bringup-earlier"
_FORMAT = 1
# What reading a file raises when it is someone else's, and not in the format that we expected.
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, BringupError)
_STALE_SECONDS = 24 * 3600

Recognises = Callable[[Path], bool]


@dataclass(frozen=True)
class _Earlier:
    """A file or a folder of an earlier run, which this run takes the place of."""

    stamps: object  # As it was claimed. A job may take hours, in which it can be edited.
    is_unedited: bool  # If that is not known, it is set aside.
    files: tuple[Path, ...] | None = None  # Of a reproducer, whose folder may hold others of the user's.


class OutputFolder:
    """A folder that may also hold the user's files. A job claims each name in it before doing any work."""

    def __init__(
        self, path: str | os.PathLike[str], inputs: Iterable[Path] = (), digests: Path | None = None
    ) -> None:
        self.path = expanded(Path(path)).absolute()
        self._inputs = list(inputs)
        self._digests_file = digests or self.path / DIGESTS
        self._earlier: dict[Path, _Earlier] = {}
        self._has_written = False
        self._set_aside: list[Path] = []
        self._aside = self.path / SET_ASIDE / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{os.urandom(2).hex()}"

    @classmethod
    def of_file(cls, file: Path, inputs: Iterable[Path]) -> Self:
        """Return the folder of one file that the user named. It is not ours, so its digests are elsewhere."""
        key = hashlib.sha256(os.fsencode(file.parent.resolve() / file.name)).hexdigest()[:32]
        return cls(file.parent, inputs, user_cache() / "written" / f"{key}.json")

    @contextmanager
    def held(self) -> Iterator[Self]:
        """Make the folder, and keep other jobs out of it. If it is new and stays empty, it goes again."""
        new = [folder for folder in (self.path, *self.path.parents) if not os.path.lexists(folder)]
        try:
            with self._writing():
                self.path.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.path).close()
            with _locked(self.path):
                self._remove_drafts()
                yield self
        finally:
            with suppress(OSError):
                for folder in new:
                    folder.rmdir()

    @property
    def has_earlier(self) -> bool:
        """Whether an earlier run's result is still there, with no part of it replaced."""
        return bool(self._earlier) and not self._has_written

    @property
    def notes(self) -> tuple[str, ...]:
        unknown = (path for path, earlier in self._earlier.items() if not earlier.is_unedited)
        if not (paths := dict.fromkeys([*self._set_aside, *unknown])):
            return ()
        names = listing((str(path.relative_to(self.path)) for path in paths), 4)
        return (f"The earlier {names} could not be replaced without loss, and went to {self._aside}.",)

    def claim(self, name: str, is_older: Recognises, *, has_own_digests: bool = False) -> None:
        """Raise if the name is taken by an input, by what was edited, or by what is not bringup's.

        `is_older` recognises a result of which no digest is on record. With `has_own_digests`, it does so
        only if that is unedited.
        """
        path = self.path / name
        refuse_overwrite(path, self._inputs)
        if not os.path.lexists(path):
            return
        recorded = self._digests().get(name)
        if recorded and recorded != _digest(path):
            raise UsageError(
                f"{path} was changed since bringup wrote it, and the change would be lost. "
                "Move it, or use -o."
            )
        if not recorded and not _recognises(is_older, path):
            raise UsageError(
                f"{path} would be replaced, and what is not bringup's, or was changed since, would "
                "be lost. Move it, or use -o."
            )
        is_empty = path.is_file() and not path.stat().st_size
        self._earlier[path] = _Earlier(stamps([path]), bool(recorded) or has_own_digests or is_empty)

    def is_claimed(self, path: Path) -> bool:
        return path in self._earlier

    def claim_listed(self, pattern: str, files_of: Callable[[Path], Iterable[str] | None]) -> None:
        """Claim the files that each matching folder lists as ours and unedited.

        For a folder that has no digests to tell by, `files_of` returns None.
        """
        for folder in sorted(self.path.glob(pattern)):
            try:
                names = files_of(folder)
                files = tuple(folder / name for name in set(names or ()) & set(os.listdir(folder)))
            except _UNREADABLE:
                continue
            if files or names is None:
                refuse_overwrite(folder, self._inputs)
                self._earlier[folder] = _Earlier(stamps([folder]), names is not None, files)

    @contextmanager
    def replacing(self, *names: str) -> Iterator[None]:
        """Within this block, write these claimed names, each atomically."""
        self._has_written = True
        unknown = [self.path / name for name in names if not self._is_unedited(name)]
        for path in unknown:
            self.set_aside(path)
        before = self._digests()
        others = {name: digest for name, digest in before.items() if name not in names}
        self._record(others)  # If the job is killed now, the new files must not count as edited.
        try:
            yield
        finally:
            for name in names:
                self._earlier.pop(self.path / name, None)
            written = [name for name in names if os.path.lexists(self.path / name)]
            self._record(others | {name: _digest(self.path / name) for name in written})
        for path in unknown:
            self._drop_if_made_again(path)

    def set_aside(self, path: Path) -> None:
        target = self._aside / path.relative_to(self.path)
        with self._writing():
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        self._earlier.pop(path, None)
        self._set_aside.append(path)

    def clear(self) -> None:
        """Remove what is left of the earlier run's results, so that none is taken for this run's.

        Call it only once there is a new result: a job that is refused or stopped must cost nothing.
        """
        self._remove(list(self._earlier))

    def clear_listed(self) -> None:
        """Remove only what `claim_listed` claimed."""
        self._remove([path for path, earlier in self._earlier.items() if earlier.files is not None])

    def _is_unedited(self, name: str) -> bool:
        path = self.path / name
        if not os.path.lexists(path):
            return True
        if earlier := self._earlier.get(path):
            return earlier.is_unedited and earlier.stamps == stamps([path])
        return self._digests().get(name) == _digest(path)  # This job wrote it, and now writes it again.

    def _drop_if_made_again(self, path: Path) -> None:
        copy = self._aside / path.relative_to(self.path)
        if copy.is_file() and path.is_file() and _digest(copy) == _digest(path):
            self._delete(copy)
            self._set_aside.remove(path)

    def _remove(self, paths: Iterable[Path]) -> None:
        self._has_written = True
        for path in paths:
            earlier = self._earlier.pop(path)
            if not os.path.lexists(path) or earlier.stamps != stamps([path]):
                continue
            if not earlier.is_unedited:
                self.set_aside(path)
                continue
            for file in [path] if earlier.files is None else earlier.files:
                self._delete(file)
        recorded = self._digests()
        left = {name: digest for name, digest in recorded.items() if os.path.lexists(self.path / name)}
        if left != recorded:
            self._record(left)

    def _delete(self, path: Path) -> None:
        with self._writing():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        with suppress(OSError):  # The folders round it go too, once they are empty.
            for parent in path.relative_to(self.path).parents[:-1]:
                (self.path / parent).rmdir()

    def _digests(self) -> dict[str, str]:
        with suppress(*_UNREADABLE):
            return dict(json.loads(self._digests_file.read_bytes())["sha256"])
        return {}

    def _record(self, digests: dict[str, str]) -> None:
        # With no record the files are only set aside next time, which is no reason to lose this result.
        with suppress(UsageError, OSError):
            if digests:
                write_text(self._digests_file, json.dumps({"format": _FORMAT, "sha256": digests}, indent=2))
            else:
                self._digests_file.unlink(missing_ok=True)

    def _remove_drafts(self) -> None:
        """A killed job leaves its draft. That of one file may be a running command's, which has no lock."""
        for path in (*self.path.glob(f"{DRAFT}*"), *self.path.glob(f"round-*/{DRAFT}*")):
            with suppress(OSError):
                if path.is_file() and time.time() - path.stat().st_mtime > _STALE_SECONDS:
                    path.unlink()
                elif path.is_dir() and path.name.startswith(REPRODUCER_DRAFT):
                    shutil.rmtree(path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"Cannot write to the folder {self.path}: {error.strerror}. Choose another with -o."
            ) from error


def _digest(path: Path) -> str:
    """Return that of a file, or of all the files under a folder. What cannot be read has none."""
    with suppress(OSError):
        if path.is_symlink():
            return f"link to {os.readlink(path)}"
        if path.is_file():
            return file_digest(path)
        files = [(os.path.relpath(file, path), file_digest(Path(file))) for file, *_ in stamps([path])]
        return hashlib.sha256(repr(files).encode()).hexdigest()
    return ""


def _recognises(is_ours: Recognises, path: Path) -> bool:
    with suppress(*_UNREADABLE):
        return is_ours(path)
    return False


def begins_with(mark: bytes, within: int = 0) -> Recognises:
    """Return a test of whether a file has `mark` at its start, or up to `within` bytes after it."""

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return mark in file.read(len(mark) + within)

    return is_ours


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system ends the lock with the process, so none goes stale.

    Windows, and some network disks, have none.
    """
    with ExitStack() as stack:
        try:
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"Another bringup job is writing to {folder}. Wait for it, or choose another with -o."
            ) from None
        except (ImportError, OSError):
            pass
        yield
