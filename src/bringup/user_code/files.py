"""The files on which a user's Python file depends, found without running it."""

import ast
import os
from collections.abc import Iterator
from importlib.machinery import all_suffixes
from pathlib import Path

_IMPORTERS = ("import_module", "__import__")


def is_python(file: str | os.PathLike[str]) -> bool:
    return os.fspath(file).lower().endswith(".py")


def files_behind(file: Path) -> list[Path]:
    """Return a file and, if it is Python, the modules and whole packages beside it that it may import.

    Data that the code reads, and modules in a folder that it adds to `sys.path`, cannot be known.
    """
    files = [file]
    asked: set[str] = set()
    for importer in files:  # The list grows on the way.
        names = _imported_names(importer, file.parent) if is_python(importer) else set()
        for name in sorted(names - asked):
            files += [found for found in _code_named(name, file.parent) if found not in files]
        asked |= names
    return files


def _imported_names(file: Path, folder: Path) -> set[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Whoever imports the file says what is wrong with it.
        return set()
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
        elif isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith(_IMPORTERS):
            names += _names_meant_by(node.args[0], folder)
    return {top for name in names if (top := name.partition(".")[0]).isidentifier()}


def _names_meant_by(argument: ast.expr, folder: Path) -> list[str]:
    """A name that is computed may be that of any module, unless its start shows the package."""
    if isinstance(argument, ast.Constant):
        return [str(argument.value)]
    start = argument.values[0] if isinstance(argument, ast.JoinedStr) and argument.values else None
    if isinstance(start, ast.Constant) and "." in str(start.value):
        return [str(start.value)]
    return [path.name for path in folder.iterdir() if is_python(path) or (path / "__init__.py").is_file()]


def _code_named(name: str, folder: Path) -> Iterator[Path]:
    suffixes = tuple(all_suffixes())
    yield from (module for suffix in suffixes if os.path.isfile(module := folder / f"{name}{suffix}"))
    # A folder needs no __init__.py to be a package.
    for parent, folders, files in os.walk(folder / name):
        folders[:] = sorted(inner for inner in folders if _may_be_package(Path(parent, inner)))
        yield from (Path(parent, file) for file in sorted(files) if file.endswith(suffixes))


def _may_be_package(folder: Path) -> bool:
    """A job's results hold scripts too, and change with every run."""
    is_result = os.path.isfile(folder / "report.json")
    return folder.name.isidentifier() and folder.name != "__pycache__" and not is_result
