"""From an old script to a new one. Only its `load` changes, so whatever a user did to the rest stays.

Up to commit d66a7f5, `load` opened its backend by a private name, or unpickled one of our own objects. The
pickle is read here with stand-ins for those classes, so none of its code runs.
"""

import ast
import base64
import importlib.util
import io
import pathlib
import pickle
import pickletools
import shlex
from typing import Any

from bringup.backends.registry import BUILT_IN
from bringup.backends.reopening import (
    load_function,
    moved_to_device,
    opening_by_pickle,
    opening_by_spec,
    opening_in_folder,
    opening_of_split,
)

_BY_CLASS = {entry.place.partition(":")[2]: name for name, entry in BUILT_IN.items()}
_VARIABLE = "backend"
_OLD_BASE = "bringup.backends.base"
_NEW_BASE = b"bringup.backends"


class CannotRebuildError(Exception):
    """The message says why, and what to do."""


def upgraded(script: bytes, stand_in: list[str] | None) -> str | None:
    """Return the new script, or None if it needs none. `stand_in` opens a backend that cannot be rebuilt."""
    try:
        text = importlib.util.decode_source(script)
        tree = ast.parse(text)
    except (SyntaxError, ValueError) as error:
        raise CannotRebuildError(f"it is not valid Python ({error}). Undo the edit to it.") from None
    load = next((one for one in tree.body if isinstance(one, ast.FunctionDef) and one.name == "load"), None)
    # Today's `load` opens its backend inside a `with`, and a stand-alone one has no such variable.
    opening = next((one.value for one in load.body if _is_opening(one)), None) if load else None  # type: ignore[attr-defined]
    if load is None or opening is None:
        return None
    try:
        lines = _lines_for(opening)
    except CannotRebuildError:
        if stand_in is None:
            raise
        lines = stand_in
    if lines is None:
        return None
    old = text.split("\n")
    return "\n".join([*old[: load.lineno - 1], load_function(lines), *old[load.end_lineno :]])


def _is_opening(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == _VARIABLE


def _lines_for(opening: ast.expr) -> list[str] | None:
    texts = [
        one.value for one in ast.walk(opening) if isinstance(one, ast.Constant) and isinstance(one.value, str)
    ]
    called = ast.unparse(opening.func) if isinstance(opening, ast.Call) else ""
    if called.endswith("open_backend") and texts:
        return [
            *opening_by_spec(_VARIABLE, texts[0]),
            *(moved_to_device(_VARIABLE, one) for one in texts[1:]),
        ]
    if called != "pickle.loads":
        return None
    try:
        return _lines_for_pickle(base64.b64decode(texts[0]))
    except (pickle.UnpicklingError, ValueError, LookupError, TypeError, AttributeError, EOFError) as error:
        raise CannotRebuildError(f"its backend cannot be rebuilt ({error}). Name it with -b.") from None


def _lines_for_pickle(data: bytes) -> list[str] | None:
    names = {
        one for _, one, _ in pickletools.genops(data) if isinstance(one, str) and one.startswith("bringup.")
    }
    if not names:  # The user's own class, by its name.
        return None
    if names == {_OLD_BASE}:  # The user's own class, with its code.
        return opening_by_pickle(_VARIABLE, _with_public_base(data))
    return _opening(_Unpickler(io.BytesIO(data)).load(), _VARIABLE)


def _with_public_base(data: bytes) -> bytes:
    """Frames state their lengths and are optional, so they are left out."""
    operations = list(pickletools.genops(data))
    ends = [*(start for _, _, start in operations[1:]), len(data)]
    parts = []
    for (operation, argument, start), end in zip(operations, ends, strict=True):
        if argument == _OLD_BASE:
            parts.append(pickle.SHORT_BINUNICODE + bytes([len(_NEW_BASE)]) + _NEW_BASE)
        elif operation.name != "FRAME":
            parts.append(data[start:end])
    return b"".join(parts)


class _Old:
    """Stands in for an object of an earlier release, and holds its attributes."""

    def __init__(self, *_: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("bringup."):
            return type(name, (_Old,), {})
        if module.startswith("pathlib"):
            return pathlib.PurePath
        raise pickle.UnpicklingError(f"it holds {module}.{name}, which is not bringup's")


def _opening(old: _Old, variable: str) -> list[str]:
    state = vars(old)
    match type(old).__name__:
        case "Split":
            return opening_of_split(variable, state["host"], state["nodes"], state["regions"], _opening)
        case "OnDevice":
            return [*_opening(state["backend"], variable), moved_to_device(variable, state["device"].label)]
        case "LiveFunction" if not state["_home"]:
            return opening_by_pickle(variable, state["_pickled"])
        case "Command":
            return opening_in_folder(variable, _command_spec(state), state["_folder"])
    return opening_by_spec(variable, _spec(old))


def _spec(old: _Old) -> str:
    state = vars(old)
    match type(old).__name__:
        case "FileFunction":
            return f"{state['file']}:{state['_function']}"
        case "LiveFunction":
            return ":".join(state["_home"])
        case "Simulator":
            return _with_options(
                "sim", state["options"] | ({"target": state["_target"]} if state["_target"] else {})
            )
        case "Foreign":
            inner = state.get("backend") or state["_backend"]
            return _with_options(
                _BY_CLASS[type(inner).__name__], inner.options | {"python": state["_python"]}
            )
    return _with_options(_BY_CLASS[type(old).__name__], state["options"])


def _with_options(name: str, options: dict[str, str]) -> str:
    settings = ",".join(f"{key}={value}" for key, value in options.items())
    return f"{name}:{settings}" if settings else name


def _command_spec(state: dict[str, Any]) -> str:
    if not state.get("_has_keys"):
        return f"cmd:{shlex.join(state['_words'])}"
    compiling = [f"compile={shlex.join(words)}" for words in state["_compilers"]]
    return "cmd:" + ",".join([*compiling, f"run={shlex.join(state['_words'])}"])
