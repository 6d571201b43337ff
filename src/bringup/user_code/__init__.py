"""A user's own Python: a function in a file, `FILE.py:FUNCTION`, or another environment."""

import linecache
import os
import shutil
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bringup.errors import BackendError
from bringup.text import quote
from bringup.user_code.files import files_behind, is_python
from bringup.user_code.siblings import forget_edited, own_modules, with_own_modules

__all__ = [
    "files_behind",
    "find_function",
    "find_python",
    "import_file",
    "is_python",
    "own_modules",
    "with_own_modules",
]


def import_file(file: str) -> Any:
    """Import a file, unless it is imported already and has not been edited since. Reproducers hold a copy."""
    import os
    import sys
    import types

    name = f"user_{os.path.splitext(os.path.basename(file))[0]}"
    with open(file, "rb") as opened:
        source = opened.read()
    if getattr(sys.modules.get(name), "__source__", None) != (file, source):
        if sys.path[:1] != [os.path.dirname(file)]:
            sys.path.insert(0, os.path.dirname(file))
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(__file__=file, __source__=(file, source))
        try:  # Python's cached bytecode would miss an edit that keeps the size, within the same second.
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def find_function(file: Path, name: str, error_type: type[Exception] = BackendError) -> Callable[..., Any]:
    """Run a user's Python file, and return the function of that name in it."""
    linecache.checkcache(str(file))
    forget_edited(file)
    try:
        with own_modules(file):
            module = import_file(str(file))
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
        ]
        where = f"{file}:{lines[-1]}" if lines else file
        raise error_type(f"{where}: importing it raised {type(error).__name__}: {error}") from error
    function = getattr(module, name, None)
    if not callable(function):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise error_type(f"{file} has no function {quote(name)}. It defines: {', '.join(own) or 'nothing'}.")
    return with_own_modules(file, function)


def find_python(given: str) -> str | None:
    """Return the path of an interpreter, given as a program or as its environment's folder."""
    path = os.path.expanduser(given)
    # Links are not followed: that would lead out of a virtual environment.
    program = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    return os.path.abspath(program) if given and program else None
