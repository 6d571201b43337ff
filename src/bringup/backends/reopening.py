"""A reproducer's `load` for a backend that has no stand-alone script, and so is opened by bringup.

The script outlives this release. So it uses only documented names, and holds no pickle of our own objects.
"""

import base64
import io
import pkgutil
import textwrap
from string import Template
from typing import Any, Protocol, runtime_checkable

import cloudpickle

from bringup.backends.base import Backend
from bringup.backends.registry import is_built_in

# Status 1 says that the fault is still there, so whatever keeps the script from running ends it with 2.
_LOAD = Template("""\
def load(path):
    import contextlib
    import sys

    @contextlib.contextmanager
    def ending_on(errors):
        try:
            yield
        except errors as error:
            print(f"This script cannot run: {type(error).__name__}: {error}", file=sys.stderr)
            raise SystemExit(2) from error

    with ending_on(Exception):
        import bringup

$opening
        backend.prepare()
    with ending_on(bringup.BringupError):
        return ending_on(bringup.BringupError)(backend.compile(path))""")


@runtime_checkable
class Reopens(Protocol):
    def opening(self, variable: str) -> list[str]:
        """Return lines of Python that put this backend in a variable, in any working folder."""


def script_with_bringup(backend: Backend) -> str:
    return load_function(opening_of(backend, "backend"))


def load_function(opening: list[str]) -> str:
    return _LOAD.substitute(opening=textwrap.indent("\n".join(opening), " " * 8))


def opening_of(backend: Backend, variable: str) -> list[str]:
    if isinstance(backend, Reopens):
        return backend.opening(variable)
    if is_built_in(backend):
        return opening_by_spec(variable, backend.label)
    return opening_by_pickle(variable, _pickled(backend))


def opening_by_spec(variable: str, spec: str) -> list[str]:
    return [f"{variable} = bringup.open_backend({spec!r})"]


def opening_by_pickle(variable: str, pickled: bytes) -> list[str]:
    """`pickled` is a function or a backend of the user's own."""
    text = base64.b64encode(pickled).decode()
    return [
        "import base64, pickle",
        f"{variable} = bringup.open_backend(pickle.loads(base64.b64decode({text!r})))",
    ]


class _ByPublicName:
    """Is unpickled as a documented name of bringup's."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self) -> None:
        """Pickle wants what it is told to call to be callable."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"bringup:{self._name}",)


class PublicPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A user's backend derives from one class of ours, and may hold others of our backends."""

    def reducer_override(self, value: Any) -> Any:
        if value is Backend:
            return _ByPublicName("Backend").__reduce__()
        if isinstance(value, Backend) and is_built_in(value):
            return _ByPublicName("open_backend"), (value.label,)
        return super().reducer_override(value)


def _pickled(backend: Backend) -> bytes:
    PublicPickler(file := io.BytesIO()).dump(backend)
    return file.getvalue()
