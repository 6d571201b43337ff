"""Packing a task for a machine that has none of its files."""

import ast
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bringup.backends.registry import is_command
from bringup.comparison.conversion import verified
from bringup.formats.registry import open_model
from bringup.formats.sources import format_of
from bringup.graph.save import save
from bringup.sweeping.plan import PYTHON_FILE
from bringup.sweeping.task import SHIPPED, Task
from bringup.targets.registry import builtin_targets
from bringup.values.function import file_and_function
from bringup.values.given import input_data, listed_inputs
from bringup.values.input_list import is_input_list, with_its_files

# The files that a simulator and the parts of a split name. The second group of each is the path.
_TARGET_FILE = re.compile(r"(sim:(?:\w+=\w+,\s*)*target=)([^,\]]+?)(?=(?::level=\d+)?(?:[,\]]|$))")
_PYTHON_PART = re.compile(r"(=\[?)([^=,\[\]]+\.py)(?=:\w+)")


def packed(task: Task) -> Task:
    """Return the task with every file that it names inside it. Raises BringupError for a bad file."""
    files: dict[str, bytes] = {}
    origins: dict[Path, str] = {}  # Files of one folder stay together, so that they can import each other.

    def ship(path: Any) -> Any:
        if not isinstance(path, str | os.PathLike):
            return path
        source = Path(os.path.abspath(path))
        place = origins.setdefault(source.parent, f"folder-{len(origins)}")
        for file in input_data(source) if source.is_dir() else _with_its_imports(source):
            with suppress(OSError):  # The worker then says that it is missing.
                files[f"{place}/{file.relative_to(source.parent)}"] = file.read_bytes()
        return f"{SHIPPED}/{place}/{source.name}"

    def ship_named(found: re.Match[str]) -> str:
        is_file = os.path.isfile(found[2]) and found[2].lower() not in builtin_targets()
        return f"{found[1]}{ship(found[2])}" if is_file else found[0]

    def ship_code(spec: Any) -> Any:
        if not isinstance(spec, str) or is_command(spec):
            return spec
        if spec.startswith(("sim:", "split:")):
            return _TARGET_FILE.sub(ship_named, _PYTHON_PART.sub(ship_named, spec))
        found = PYTHON_FILE.fullmatch(spec)
        return f"{found[1] or ''}{ship(found[2])}{found[3]}" if found else spec

    def ship_inputs(item: Any) -> Any:
        if function := file_and_function(item):
            return f"{ship(function[0])}:{function[1]}"
        if isinstance(item, str | os.PathLike) and is_input_list(path := Path(item)):
            place = len(files)
            files.update({f"{place}/{name}": data for name, data in with_its_files(path).items()})
            return f"{SHIPPED}/{place}/{path.name}"
        return ship(item)

    options = dict(task.options)
    model = task.model
    if format_of(model) == "pytorch":
        model = ship(model) if model.endswith(".pt2") else ship_code(model)
    elif model:
        with tempfile.TemporaryDirectory(prefix="bringup-") as folder:
            opened = verified(open_model(model, options.pop("params", None)))
            save(opened.model, Path(folder, "model.onnx"))
            files |= {f"model/{file.name}": file.read_bytes() for file in Path(folder).iterdir()}
        model = f"{SHIPPED}/model/model.onnx"
    if inputs := options.get("inputs"):
        options["inputs"] = list(map(ship_inputs, listed_inputs(inputs)))
    options |= {name: ship_code(options[name]) for name in ("reference", "metric") if name in options}
    backend = ship_code(task.backend)
    found = ship(task.found_inputs)
    task = replace(task, files=files, origins={place: folder for folder, place in origins.items()})
    return replace(task, model=model, backend=backend, options=options, found_inputs=found)


def _with_its_imports(first: Path) -> list[Path]:
    """Return a file and, if it is Python, the modules and packages beside it that it needs."""
    files = [first]
    for file in files:  # The list grows on the way.
        for name in _imported_names(file) if file.suffix == ".py" else ():
            module = first.with_name(f"{name}.py")
            package = first.with_name(name)
            found = sorted(package.rglob("*.py")) if (package / "__init__.py").is_file() else [module]
            files += [path for path in found if path.is_file() and path not in files]
    return files


def _imported_names(file: Path) -> set[str]:
    names: list[str] = []
    with suppress(OSError, SyntaxError, ValueError):  # The worker says what is wrong with it.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return {name.partition(".")[0] for name in names}
