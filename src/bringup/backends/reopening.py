"""A reproducer's `load` for a backend that has no stand-alone script, and so is opened by bringup.

The script outlives this release. So it uses only documented names, and holds no pickle of our own objects.
"""

import base64
import pkgutil
import textwrap
from collections.abc import Callable, Mapping
from string import Template
from typing import Any, Protocol, TypeVar, runtime_checkable

import cloudpickle

from bringup.backends.base import Backend, Explanation
from bringup.backends.registry import is_built_in

Part = TypeVar("Part")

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
    from bringup.backends.sent_function import SentFunction

    return SentFunction(backend, backend.name).opening(variable)


def opening_of_split(
    variable: str,
    host: Part,
    nodes: Mapping[str, Part],
    regions: Mapping[str, Part],
    open_part: Callable[[Part, str], list[str]],
) -> list[str]:
    """A part that serves in several places is opened once, so that its neighbouring nodes stay together."""
    parts = dict.fromkeys([host, *regions.values(), *nodes.values()])
    names = {part: f"{variable}_{number}" for number, part in enumerate(parts)}

    def written(places: Mapping[str, Part]) -> str:
        return "{" + ", ".join(f"{key!r}: {names[part]}" for key, part in places.items()) + "}"

    lines = [line for part, name in names.items() for line in open_part(part, name)]
    arguments = f"{names[host]}, nodes={written(nodes)}, regions={written(regions)}"
    return [*lines, f"{variable} = bringup.split_backend({arguments})"]


def moved_to_device(variable: str, device: str) -> str:
    return f"{variable} = bringup.open_backend({variable}, {device!r})"


def opening_in_folder(variable: str, spec: str, folder: str) -> list[str]:
    return [
        f"with contextlib.chdir({folder!r}):",
        *(f"    {line}" for line in opening_by_spec(variable, spec)),
    ]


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
        module, _, name = f"bringup.{self._name}".rpartition(".")
        return pkgutil.resolve_name, (f"{module}:{name}",)


class PublicPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A user's backend derives from one class of ours, and may hold others of our backends."""

    def reducer_override(self, value: Any) -> Any:
        if value is Backend or value is Explanation:
            return _ByPublicName(f"backends.{value.__name__}").__reduce__()
        if isinstance(value, Backend) and is_built_in(value):
            return _ByPublicName("open_backend"), (value.label,)
        return super().reducer_override(value)
