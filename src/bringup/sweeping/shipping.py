"""Packing a task for a machine that has none of its files."""

import os
import re
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bringup.backends.registry import is_command, resolve
from bringup.formats.sources import format_of
from bringup.frame.frame import Frame
from bringup.frame.options import Settings
from bringup.graph.save import save
from bringup.sweeping.plan import PYTHON_FILE
from bringup.sweeping.task import SHIPPED, Task, variable_digest
from bringup.targets.registry import builtin_targets
from bringup.user_code.files import files_behind
from bringup.values.function import file_and_function
from bringup.values.given import input_data, listed_inputs
from bringup.values.input_list import is_input_list, with_its_files

# The files that a simulator and the parts of a split name. The second group of each is the path.
_TARGET_FILE = re.compile(r"(sim:(?:\w+=\w+,\s*)*target=)([^,\]]+?)(?=(?::level=\d+)?(?:[,\]]|$))")
_PYTHON_PART = re.compile(r"(=\[?)([^=,\[\]]+\.py)(?=:\w+)", re.IGNORECASE)
_VARIABLE = re.compile(r"""(?:["'$]|\$\{)([A-Za-z_]\w*)""")
_COMPILER_VARIABLE = re.compile(r"(ORT|TVM|IREE|OV|QNN|XNNPACK|TORCHINDUCTOR|ONEDNN|DNNL)_")
# These differ between any two machines, or are set by bringup itself.
_OF_A_MACHINE = re.compile(r"HOME|USER|PWD|TMPDIR|HOSTNAME|_|\w*(PATH|_DIR|_HOME|TELEMETRY)")
_MOST_SCRIPT_BYTES = 1 << 17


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
        settings = Settings(params=options.pop("params", None))
        with Frame(settings) as frame, tempfile.TemporaryDirectory(prefix="bringup-") as folder:
            opened = frame.open_model(model)
            save(opened.model, Path(folder, "model.onnx"))
            files |= {f"model/{file.name}": file.read_bytes() for file in Path(folder).iterdir()}
        model = f"{SHIPPED}/model/model.onnx"
    if inputs := options.get("inputs"):
        options["inputs"] = list(map(ship_inputs, listed_inputs(inputs)))
    options |= {name: ship_code(options[name]) for name in ("reference", "metric") if name in options}
    backend = ship_code(task.backend)
    found = ship(task.found_inputs)
    task = replace(task, files=files, origins={place: folder for folder, place in origins.items()})
    task = replace(task, environment=_environment(task))
    return replace(task, model=model, backend=backend, options=options, found_inputs=found)


def _with_its_imports(file: Path) -> list[Path]:
    if file.suffix.lower() != ".py":
        return [file]
    return [one for one in files_behind(file) if one.is_relative_to(file.parent)]


def _environment(task: Task) -> dict[str, str]:
    """Return the digests of the variables that steer a compiler, or that the user's code or command names."""
    texts = [
        data.decode(errors="replace") for name, data in task.files.items() if name.lower().endswith(".py")
    ]
    specs = [one for one in (task.backend, task.options.get("reference")) if isinstance(one, str)]
    for spec in filter(is_command, specs):
        tools = (path for path in resolve(spec).sources() if path.stat().st_size < _MOST_SCRIPT_BYTES)
        texts += [spec, *(path.read_text(errors="replace") for path in tools)]
    named = {word for text in texts for word in _VARIABLE.findall(text)}
    steering = (name for name in os.environ if name in named or _COMPILER_VARIABLE.match(name))
    return {name: variable_digest(name) for name in steering if not _OF_A_MACHINE.fullmatch(name)}
