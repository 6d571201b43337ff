"""Functions in a user's own Python file: `FILE.py:FUNCTION`, as a model or as a backend."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bringup.errors import BackendError
from bringup.text import quote


def import_file(file: str) -> Any:
    import importlib.util
    import os
    import sys

    name = f"user_{os.path.basename(file).removesuffix('.py')}"
    if getattr(sys.modules.get(name), "__file__", None) != file:
        sys.path.insert(0, os.path.dirname(file))
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return sys.modules[name]


def find_function(file: Path, name: str, error_type: type[Exception] = BackendError) -> Callable[..., Any]:
    """Run a user's Python file, and return the function of that name in it."""
    try:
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
    return function  # type: ignore[no-any-return]
