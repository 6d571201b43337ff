"""Finding the state that a function reads from its modules. A pickle holds only the function's name."""

import dis
import hashlib
import importlib.util
import inspect
import io
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from bringup.backends.reopening import PublicPickler
from bringup.user_code.siblings import home_of, is_installed

# The way from a module to a value: a string is an attribute, and a list of one holds a key or an index.
Steps = tuple[str | list[Any], ...]

# Their Python state mirrors that of native code, so a copy of it would only put the two at odds.
_RUNTIMES = frozenset(
    "bringup numpy ml_dtypes onnx onnx_ir onnxruntime torch tvm tvm_ffi iree openvino".split()
)
_CALLED_FROM_OUTSIDE = ("forward", "preload", "prepare", "compile")  # By PyTorch, and by a worker.
_SCALARS = (bool, int, float, str, type(None))
_DEEPEST = 8  # Steps into a value that cannot be pickled whole.
_ANY_ITEM = "[]"  # Among the names that code assigns to, this stands for the items of any container.


@dataclass(frozen=True)
class Setting:
    module: str
    steps: Steps
    pickled: bytes | None  # None for what cannot be pickled, such as a lock or a device's handle.
    digest: str
    is_assigned: bool = False  # The function's code sets it too, so it may be no more than a cache.

    def is_within(self, other: "Setting") -> bool:
        return (self.module, self.steps[: len(other.steps)]) == (other.module, other.steps)

    @property
    def name(self) -> str:
        return self.module + "".join(f".{s}" if isinstance(s, str) else repr(s) for s in self.steps)


class _ContentPickler(PublicPickler):
    def persistent_id(self, value: Any) -> str | None:
        """The order of a set differs from process to process."""
        return " ".join(sorted(map(digest_of, value))) if type(value) in (set, frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):  # Its own pickle has its address in it.
            data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return tuple, ((str(value.dtype), tuple(value.shape), data),)
        return super().reducer_override(value)


def digest_of(value: Any) -> str:
    """Return what is equal in two processes if the value is. If it cannot be pickled, that is its type."""
    try:
        _ContentPickler(file := io.BytesIO()).dump(value)
    except Exception:
        return type_of(value)
    return hashlib.sha256(file.getbuffer()).hexdigest()


def type_of(value: Any) -> str:
    return type(value).__qualname__


class ModuleState:
    """A function's pickle, and the values of modules and classes that its code names, however deep.

    Only what some code names is taken, since a module may also hold a whole data set.
    """

    def __init__(self, function: Any) -> None:
        home = getattr(function, "__module__", None) or ""
        self._package = home.partition(".")[0]
        self._names = set(_CALLED_FROM_OUTSIDE)  # And all that the code mentions.
        self._assigned: set[str] = set()  # Those of them that it sets itself.
        self._seen: dict[int, Any] = {}
        self._holders: dict[tuple[str, ...], Any] = {}  # Modules and classes, by the way to them.
        self._found: dict[tuple[str, ...], list[Setting]] = {}
        self.pickled = self._dump(function)
        while pending := list(self._pending()):
            for (module, *steps), value in pending:
                self._found[module, *steps] = list(self._settings(module, tuple(steps), value))

    @property
    def settings(self) -> list[Setting]:
        found = (setting for _, some in sorted(self._found.items()) for setting in some)
        return [replace(setting, is_assigned=self._is_assigned(setting)) for setting in found]

    @property
    def modules(self) -> list[str]:
        """The user's own modules that the function needs."""
        return sorted({module for module, *_ in self._holders if self._is_users(module)})

    def _is_assigned(self, setting: Setting) -> bool:
        if isinstance(last := setting.steps[-1], str):
            return last in self._assigned
        return setting.pickled is None and _ANY_ITEM in self._assigned

    def _is_users(self, module: str) -> bool:
        top = module.partition(".")[0]
        home = home_of(module)
        return not _is_runtime(module) and (top == self._package or bool(home and not is_installed(home)))

    def _pending(self) -> Iterator[tuple[tuple[str, ...], Any]]:
        for place, holder in list(self._holders.items()):
            is_users = self._is_users(place[0])
            for name, value in list(vars(holder).items()):
                if (*place, name) not in self._found and self._is_read(name, value, is_users):
                    yield (*place, name), value

    def _is_read(self, name: str, value: Any, is_users: bool) -> bool:
        is_option = type(value) in _SCALARS and not name.startswith("_")
        if not is_users:  # Of a library, only what is plainly there to be set.
            is_named = name in self._names
            return (is_option and (is_named or name.isupper())) or (is_named and inspect.ismodule(value))
        if name.startswith("__") and name.endswith("__"):
            return isinstance(value, FunctionType)  # Python calls such methods without naming them.
        return name in self._names or (
            is_option and not self._names.isdisjoint(("getattr", "vars", "globals"))
        )

    def _settings(self, module: str, steps: Steps, value: Any) -> Iterator[Setting]:
        if isinstance(value, ModuleType) and not self._is_users(value.__name__):
            self._note(value, is_by_name=True)
        elif _is_defined_at(module, steps, value):
            self._note(value, is_by_name=True)
            yield from self._parts(module, steps, value)
        elif not inspect.isdatadescriptor(value):
            try:
                yield Setting(module, steps, self._dump(value), digest_of(value))
            except Exception:
                yield Setting(module, steps, None, type_of(value))
                yield from self._parts(module, steps, value)

    def _parts(self, module: str, steps: Steps, value: Any) -> Iterator[Setting]:
        parts: Iterable[tuple[Steps, Any]] = ()
        if isinstance(value, FunctionType):
            parts = _held_by(value)
        elif isinstance(value, dict):
            parts = [(([key],), item) for key, item in value.items() if type(key) in _SCALARS]
        elif isinstance(value, list):
            parts = [(([index],), item) for index, item in enumerate(value)]
        elif isinstance(value, SimpleNamespace) or self._is_users(type(value).__module__):
            self._dump(type(value))
            own = {} if isinstance(value, type) else getattr(value, "__dict__", {})
            parts = [((name,), item) for name, item in own.items()]
        if len(steps) < _DEEPEST:
            for more, part in parts:
                yield from self._settings(module, (*steps, *more), part)

    def _dump(self, root: Any) -> bytes:
        """Pickle a value, and take note of each function, class and module in it."""
        note = self._note

        class Noting(PublicPickler):
            def reducer_override(self, value: Any) -> Any:
                reduced = super().reducer_override(value)
                note(value, is_by_name=reduced is NotImplemented)
                return reduced

        Noting(file := io.BytesIO()).dump(root)
        return file.getvalue()

    def _note(self, value: Any, *, is_by_name: bool) -> None:
        """What is not pickled by its name takes its globals along, so only its code is of interest."""
        is_code = callable(value) or isinstance(value, ModuleType | property | cached_property | classmethod)
        if not is_code or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, cached_property):
            self._assigned.add(value.func.__name__)
        for inner in _wrapped_by(value):
            self._note(inner, is_by_name=is_by_name)
        if isinstance(value, ModuleType):
            self._hold(value.__name__, "", value)
        elif isinstance(value, FunctionType):
            module = value.__globals__.get("__name__", "")
            if is_by_name:
                self._names.add(value.__name__)
                self._hold(module, "", sys.modules.get(module))
            if self._is_users(module) or not (is_by_name or _is_runtime(module)):
                self._read(value.__code__, value.__globals__.get("__package__"))
        elif isinstance(value, type) and is_by_name:
            self._hold(value.__module__, "", sys.modules.get(value.__module__))
            for base in value.__mro__:
                if self._is_users(base.__module__):
                    self._hold(base.__module__, base.__qualname__, base)

    def _hold(self, module: str, qualified_name: str, holder: Any) -> None:
        can_import = getattr(sys.modules.get(module), "__spec__", None) and module != "__main__"
        if can_import and not _is_runtime(module) and "<" not in qualified_name:
            self._holders[module, *filter(None, qualified_name.split("."))] = holder

    def _read(self, code: CodeType, package: str | None) -> None:
        self._names.update(code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._read(constant, package)
            elif isinstance(constant, str):
                self._names.add(constant)
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname in ("STORE_GLOBAL", "STORE_ATTR") and code.co_name != "__init__":
                self._assigned.add(name)
            elif instruction.opname == "STORE_SUBSCR" or name in ("setdefault", "append"):
                self._assigned.add(_ANY_ITEM)
            elif instruction.opname == "IMPORT_NAME":
                for module in _modules_meant_by(name, package):
                    self._note(module, is_by_name=True)


def _is_runtime(module: str) -> bool:
    top = module.partition(".")[0]
    return top in _RUNTIMES or top in sys.stdlib_module_names


def _wrapped_by(value: Any) -> list[Any]:
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    own: Mapping[str, Any] = getattr(value, "__dict__", {})
    return [own["__wrapped__"]] if "__wrapped__" in own else []


def _is_defined_at(module: str, steps: Steps, value: Any) -> bool:
    """Say whether this is a function or a class where its source put it, and so is there after any import."""
    if isinstance(value, property | cached_property):
        return True
    name = getattr(value, "__qualname__", None) if callable(value) or isinstance(value, classmethod) else None
    return name == ".".join(map(str, steps)) and getattr(value, "__module__", None) == module


def _held_by(function: FunctionType) -> Iterator[tuple[Steps, Any]]:
    yield from ((("__defaults__", [at]), value) for at, value in enumerate(function.__defaults__ or ()))
    yield from ((("__kwdefaults__", [key]), value) for key, value in (function.__kwdefaults__ or {}).items())
    yield from (((name,), value) for name, value in vars(function).items() if not name.startswith("__"))
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # It is empty.
            if not callable(cell.cell_contents):
                yield ("__closure__", [index], "cell_contents"), cell.cell_contents


def _modules_meant_by(name: str, package: str | None) -> Iterator[ModuleType]:
    """Yield the loaded modules that an import inside a function may be of."""
    names = [name, name.partition(".")[0]]
    for dots in (".", ".."):
        with suppress(ImportError):
            names.append(importlib.util.resolve_name(dots + name, package))
    return (sys.modules[one] for one in names if one in sys.modules)
