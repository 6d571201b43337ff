"""Letting each of a user's files see the modules beside it, though Python has one table of them by name.

The first module to take a name keeps it in `sys.modules`, so that pickles and the caller's own imports go on
working. While the code of another folder runs, that folder's modules stand in its place.
"""

import functools
import importlib
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Modules = dict[str, ModuleType]


@dataclass
class _Folder:
    """What the files of one folder have done to the import system."""

    paths: list[str]  # The folder, and what its code added to `sys.path`.
    modules: Modules = field(default_factory=dict)  # Those that were found on these paths.
    stamps: dict[str, tuple[int, int] | None] = field(default_factory=dict)  # Of their files, when imported.
    left_on_path: set[str] = field(default_factory=set)  # Those of the paths that the caller did not have.
    is_running: bool = False


_FOLDERS: dict[str, _Folder] = {}


@contextmanager
def own_modules(file: str | os.PathLike[str] | None) -> Iterator[None]:
    """Run code from a user's file in this. With no file, it does nothing."""
    if file is None or (folder := _folder_of(file)).is_running:
        yield
        return
    outer_path = list(sys.path)
    aside = _take_out(_in_the_way_of(folder))
    finder: Any = _SharedModules(aside)
    sys.meta_path.insert(0, finder)
    sys.path[:] = inner_path = _path_for(folder)
    sys.modules.update({name: one for name, one in folder.modules.items() if name not in sys.modules})
    known = set(sys.modules)
    folder.is_running = True
    try:
        yield
    finally:
        folder.is_running = False
        sys.meta_path.remove(finder)
        folder.paths[:0] = [path for path in sys.path if isinstance(path, str) and path not in inner_path]
        _adopt(folder, sys.modules.keys() - known)
        rivals = {name for name in aside if name in sys.modules and sys.modules[name] is not aside[name]}
        folder.modules |= _take_out(set(map(_top, rivals)))
        sys.modules.update(aside)
        # Workers import by this path, and must find the module that has kept the name.
        added = [path for path in folder.paths if path not in outer_path]
        folder.left_on_path.update(added)
        hides = any(_has_module(folder, name) for name in aside if "." not in name)
        sys.path[:] = [*outer_path, *added] if hides else [*added, *outer_path]


def with_own_modules(
    file: str | os.PathLike[str] | None, function: Callable[Parameters, Result]
) -> Callable[Parameters, Result]:
    """A function may import when it is called, long after another file was loaded."""

    @functools.wraps(function, updated=())
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with own_modules(file):
            return function(*args, **kwargs)

    return call


def forget_edited(file: Path) -> None:
    """If a module beside a file was edited since it was imported, have all of that folder imported again."""
    folder = _folder_of(file)
    edited = [folder.modules[name] for name, stamp in folder.stamps.items() if stamp != _stamp(folder, name)]
    if not edited or folder.is_running:
        return
    for module in edited:  # Python's cached bytecode would miss an edit that keeps the size, within a second.
        with suppress(OSError):
            os.unlink(vars(module).get("__cached__") or "")
    for name, module in list(sys.modules.items()):
        is_users_file = name.startswith("user_") and _home_of(module) == os.path.dirname(file)
        if is_users_file or folder.modules.get(name) is module:
            del sys.modules[name]
    folder.modules.clear()
    folder.stamps.clear()
    importlib.invalidate_caches()


def is_installed(path: str) -> bool:
    """Say whether a file or a folder is part of Python or of a package that was installed into it."""
    return os.path.join(path, "").startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)


def home_of(name: str) -> str | None:
    """Return the entry of `sys.path` in which a loaded module, or its outermost package, was found."""
    return _home_of(sys.modules.get(_top(name)))


def _home_of(module: object) -> str | None:
    names = getattr(module, "__dict__", {})  # A lazy module would import something for `getattr`.
    place = next(iter(names.get("__path__") or ()), None) or names.get("__file__")
    return os.path.dirname(os.path.abspath(place)) if isinstance(place, str) else None


def _folder_of(file: str | os.PathLike[str]) -> _Folder:
    path = os.path.dirname(os.path.abspath(file))
    return _FOLDERS.setdefault(path, _Folder([path]))


def _path_for(folder: _Folder) -> list[str]:
    rest = [path for path in sys.path if path not in folder.paths]
    for path in {path for other in _FOLDERS.values() for path in other.left_on_path}.intersection(rest):
        rest.remove(path)
    return [*folder.paths, *rest]


def _top(name: str) -> str:
    return name.partition(".")[0]


def _in_the_way_of(folder: _Folder) -> set[str]:
    """Return the names under which other folders' modules are loaded, or the caller's hide this folder's."""
    claims = {name: other for other in _FOLDERS.values() for name in other.modules if _is_loaded(other, name)}
    names = {_top(name) for name, other in claims.items() if other is not folder}
    for name in [name for name in list(sys.modules) if "." not in name and name not in claims]:
        if name in sys.stdlib_module_names or name in ("__main__", _top(__name__)):
            continue
        home = home_of(name)
        if home and home not in folder.paths and not is_installed(home) and _has_module(folder, name):
            names.add(name)
    return names


def _is_loaded(folder: _Folder, name: str) -> bool:
    return sys.modules.get(name) is folder.modules[name]


def _has_module(folder: _Folder, name: str) -> bool:
    return PathFinder.find_spec(name, folder.paths) is not None


def _take_out(tops: Collection[str]) -> Modules:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _top(name) in tops} if tops else {}


def _adopt(folder: _Folder, names: Collection[str]) -> None:
    homes = set(map(os.path.abspath, folder.paths))
    for name in names:
        own = getattr(sys.modules[name], "__dict__", {})
        if "__source__" not in own and (home := home_of(name)) in homes and not is_installed(home):
            folder.modules[name] = sys.modules[name]
            folder.stamps[name] = _stamp(folder, name)
            if "__path__" in own:  # That of a namespace package would follow `sys.path` to another folder.
                own["__path__"] = list(own["__path__"])


def _stamp(folder: _Folder, name: str) -> tuple[int, int] | None:
    try:
        status = os.stat(getattr(folder.modules[name], "__dict__", {}).get("__file__") or "")
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class _SharedModules:
    """Hands back a module that was set aside, if this folder's import leads to the very same file.

    Running it a second time would split its state, and a native library may refuse to load twice.
    """

    def __init__(self, aside: Mapping[str, ModuleType]) -> None:
        self._aside = aside
        self._homes = {name: _home_of(module) for name, module in aside.items() if "." not in name}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self._homes:
            return None
        found = PathFinder.find_spec(name)
        place = found and (next(iter(found.submodule_search_locations or ()), None) or found.origin)
        is_same = not place or os.path.dirname(os.path.abspath(place)) == self._homes[name]
        return ModuleSpec(name, self) if is_same else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever `sys.modules` holds after this."""
        sys.modules.update({name: one for name, one in self._aside.items() if _top(name) == module.__name__})
