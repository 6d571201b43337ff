"""Writing files and folders atomically, and telling when they have changed."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

from bringup.errors import SetupError, UsageError

T = TypeVar("T")
DRAFT = ".bringup-"
REPRODUCER_DRAFT = f"{DRAFT}reproducer-"


def expanded(given: T) -> T:
    """Give `~` its meaning in a path, as shells do not after `=` or in quotes.

    Anything else stays as it is.
    """
    if isinstance(given, Path):
        return cast(T, Path(os.path.expanduser(given)))
    return cast(T, os.path.expanduser(given)) if isinstance(given, str) else given


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only if the block succeeds."""
    draft = path.parent / f"{DRAFT}{secrets.token_hex(6)}"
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
    draft, old = (path.parent / f"{DRAFT}{secrets.token_hex(6)}" for _ in range(2))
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
    path = expanded(Path(output))
    if os.path.isdir(path) or os.fspath(output).endswith(os.sep) or not path.name:
        raise UsageError(f"{path} is a folder. Name the file to write.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a plain file, and would be replaced. Name a file to write.")
    refuse_overwrite(path, inputs)
    return path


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


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def over_limit(entries: Iterable[tuple[float, int, Path]], limit: int) -> Iterator[Path]:
    """Yield those entries of a cache that were used longest ago, and take it past a limit.

    Each is given as the time of its last use, its size and its path.
    """
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            yield path
