"""Samples from a user's function, which may load and preprocess any data."""

import inspect
import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from bringup.errors import InputError
from bringup.text import count, listing, printable, quote, shorten
from bringup.user_code import find_function, own_modules, siblings
from bringup.values.read import RawInputs

MAX_SAMPLES = 1_000_000
_END = object()


def file_and_function(item: object) -> tuple[Path, str] | None:
    """Split `FILE.py:FUNCTION`. Return None for anything else."""
    text = os.fspath(item) if isinstance(item, str | os.PathLike) else ""
    found = re.fullmatch(r"(.+\.py):(\w+)", text, re.IGNORECASE)
    return (Path(found[1]), found[2]) if found else None


def load_function(file: Path, name: str) -> Callable[..., Any]:
    if not os.path.isfile(file):
        raise InputError(f"There is no file {file}. Check the path.")
    with redirect_stdout(sys.stderr):
        return find_function(file.absolute(), name, InputError)


def call_for_samples(
    function: Callable[..., Any], names: list[str], file: Path | None = None
) -> Iterator[RawInputs]:
    """Yield what the function does. Each sample may share its memory with the next.

    `file` is the user's file that it came from, if it was given so.
    """
    label = getattr(function, "__name__", "function")
    with own_modules(file), _running(function, label):
        result = function()
        if isinstance(result, Mapping):
            result = [result]
        is_data = isinstance(result, Iterable) or hasattr(result, "__getitem__")
        items = iter(result) if is_data and not isinstance(result, str | bytes) else None
    if items is None:
        raise InputError(f"{label} returned {type(result).__name__}. Make it yield a dict for each sample.")
    for index in itertools.count():
        with own_modules(file), _running(function, label):
            item = next(items, _END)
        if item is _END:
            break
        if index == MAX_SAMPLES:
            raise InputError(
                f"{label} yields over {MAX_SAMPLES:,} samples, which is the limit. Make it stop sooner."
            )
        yield RawInputs(f"{label}[{index}]", _values(item, names, f"{label}[{index}]"))
    if not index:
        raise InputError(f"{label} yielded no samples. Make it yield them all each time that it is called.")


def _values(item: object, names: list[str], label: str) -> dict[Any, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    # For the only input, a list of plain numbers or rows is the tensor itself.
    if not isinstance(item, list | tuple) or (
        len(names) == 1 and isinstance(item, list) and not any(getattr(part, "ndim", 0) for part in item)
    ):
        item = [item]
    if len(item) != len(names):
        raise InputError(
            f"{label}: it has {count(len(item), 'value')}, and the model takes "
            f"{listing(map(quote, names)) or 'no input'}. Yield just those, in order or in a dict by name."
        )
    return dict(zip(names, item, strict=True))


@contextmanager
def _running(function: Callable[..., Any], label: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # Standard output may be the JSON report.
            yield
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename not in (__file__, inspect.getfile(contextmanager), siblings.__file__)
        ]
        code = getattr(inspect.unwrap(function), "__code__", None)
        own = [frame for frame in frames if code and frame.filename == code.co_filename] or frames
        where = f"{own[-1].filename}:{own[-1].lineno}: " if own else ""
        advice = "Correct it there." if own else "Give a function that takes no arguments."
        detail = shorten(printable(str(error)), 300).rstrip(".")
        raise InputError(f"{where}{label} raised {type(error).__name__}: {detail}. {advice}") from error
