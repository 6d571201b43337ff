"""The one owner of output: all is written atomically, and replaces only what bringup wrote."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bringup.errors import SetupError, UsageError

# What reading a file raises when it is someone else's, and not in the format that we expected.
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only if the block succeeds."""
    draft = path.parent / f".bringup-{secrets.token_hex(6)}"
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"Cannot write {path}: it is not a plain file. Choose another place.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            yield file
        os.replace(draft, path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def refuse_overwrite(target: Path, inputs: Iterable[Path]) -> None:
    """Raise if replacing the file or folder `target` would destroy one of `inputs`."""
    real = target.resolve()
    for source in inputs:
        if source.resolve().is_relative_to(real) or source.absolute().is_relative_to(target.absolute()):
            raise UsageError(f"Writing {target} would overwrite the input {source}. Choose another place.")


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bringup").absolute()


@contextmanager
def draft_folder(path: Path, *, replace: bool) -> Iterator[Path]:
    """Yield a folder that becomes `path` if the block succeeds. Without `replace`, the first writer wins."""
    draft, old = (path.parent / f".bringup-{secrets.token_hex(6)}" for _ in range(2))
    try:
        draft.mkdir(parents=True)
        yield draft
        if replace and path.exists():
            path.rename(old)
        try:
            draft.rename(path)
        except OSError:
            if replace or not path.is_dir():
                raise
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        for folder in (draft, old):
            shutil.rmtree(folder, ignore_errors=True)


def output_file(output: str | os.PathLike[str], inputs: Iterable[Path]) -> Path:
    """Check, before any work is done, that the file which the user named can be written."""
    path = Path(output)
    if os.path.isdir(path) or os.fspath(output).endswith(os.sep) or not path.name:
        raise UsageError(f"{path} is a folder. Name the file to write.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a plain file, and would be replaced. Name a file to write.")
    refuse_overwrite(path, inputs)
    return path


class OutputFolder:
    """A folder that may also hold the user's files. A job claims each name in it before doing any work."""

    def __init__(self, path: str | os.PathLike[str], inputs: Iterable[Path] = ()) -> None:
        self.path = Path(path).absolute()
        self._inputs = list(inputs)
        self._earlier: list[Path] = []  # What an earlier run wrote, and this one replaces.

    def claim(self, name: str, is_ours: Callable[[Path], bool]) -> None:
        """Raise if the name is taken by an input, or by something that `is_ours` does not recognise."""
        path = self.path / name
        refuse_overwrite(path, self._inputs)
        if not os.path.lexists(path):
            return
        if not _recognises(is_ours, path):
            raise UsageError(
                f"{path} would be replaced, and what is not bringup's would be lost. Move it, or use -o."
            )
        self._earlier.append(path)

    def claim_listed(self, pattern: str, files_of: Callable[[Path], Iterable[str]]) -> None:
        """Claim the files that each matching folder lists as ours. The user's own files in it will stay."""
        for folder in sorted(self.path.glob(pattern)):
            with suppress(*_UNREADABLE):
                if names := set(files_of(folder)):
                    refuse_overwrite(folder, self._inputs)
                self._earlier += [path for path in folder.iterdir() if path.name in names]

    def clear(self) -> None:
        """Make the folder, and remove the earlier run's results, so that none is taken for this run's."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            while self._earlier:
                path = self._earlier.pop()
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
                with suppress(OSError):  # The folders round it go too, once they are empty.
                    for parent in path.relative_to(self.path).parents[:-1]:
                        (self.path / parent).rmdir()
        except OSError as error:
            raise UsageError(
                f"Cannot write to the folder {self.path}: {error.strerror}. Choose another with -o."
            ) from error


def _recognises(is_ours: Callable[[Path], bool], path: Path) -> bool:
    with suppress(*_UNREADABLE):
        return is_ours(path)
    return False


def begins_with(mark: bytes, within: int = 0) -> Callable[[Path], bool]:
    """Return a test of whether a file has `mark` at its start, or up to `within` bytes after it."""

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return mark in file.read(len(mark) + within)

    return is_ours


def stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Return what changes when one of these files does, or any file under one of these folders."""
    files: list[str] = []
    for path in paths:
        files.append(str(path))
        for folder, inner, names in os.walk(path):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            files += [os.path.join(folder, name) for name in sorted(names)]
    found = ((file, os.stat(file)) for file in files if os.path.isfile(file))
    return [(file, status.st_size, status.st_mtime_ns) for file, status in found]
