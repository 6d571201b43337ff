"""Turning a sweep's arguments into tasks."""

import hashlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle

from bringup.backends.base import Backend, fingerprint
from bringup.backends.registry import split_name
from bringup.backends.versions import installed_version
from bringup.diagnosis.manifest import MANIFEST
from bringup.errors import UsageError
from bringup.formats.sources import SUFFIXES, format_of
from bringup.graph.external import data_locations
from bringup.output import stamps
from bringup.output_folder import SET_ASIDE
from bringup.sweeping.task import Task, TaskResult
from bringup.values.function import file_and_function
from bringup.values.given import input_data, listed_inputs
from bringup.workers.cache import digest_of_parts

_CASES_PER_TASK = 100
Work = Callable[[Task, Path], TaskResult]
PYTHON_FILE = re.compile(r"(fx:)?(.+\.py)(:\w+)", re.IGNORECASE)


def expand(models: Sequence[str | os.PathLike[str]], output: Path) -> list[str]:
    """Replace each folder by the models in it, at any depth."""
    found: list[str] = []
    for model in (os.fspath(item) for item in models):
        inside = sorted(_models_in(Path(model), output.resolve())) if os.path.isdir(model) else []
        found += list(map(str, inside)) or [model]
    return list(dict.fromkeys(found))


def _models_in(top: Path, output: Path) -> Iterator[Path]:
    """Yield the models under a folder and under the folders that it links to, but none that bringup wrote."""
    real_top = top.resolve()
    seen = set[Path]()

    def is_wanted(folder: Path) -> bool:
        real = folder.resolve()
        # A link to a folder above would loop, and a folder inside is reached by its own name.
        is_repeat = folder.is_symlink() and (real_top.is_relative_to(real) or real.is_relative_to(real_top))
        if is_repeat or real in seen or folder.name == SET_ASIDE:
            return False
        seen.add(real)
        if not real.is_relative_to(output):
            return True
        # Where the models themselves are in the output folder, only the reproducers are left out.
        return real_top.is_relative_to(output) and not os.path.isfile(real / MANIFEST)

    for folder, inner, names in os.walk(top, followlinks=True):
        inner[:] = [name for name in sorted(inner) if is_wanted(Path(folder, name))]
        yield from (Path(folder, name) for name in names if Path(name).suffix.lower() in SUFFIXES)


@dataclass(frozen=True)
class Column:
    """One backend of a sweep."""

    spec: Any  # As the user gave it, but with no name.
    label: str
    fingerprint: str  # Of the backend and of the reference.
    is_cacheable: bool  # Whether the results of both depend on nothing else.


def columns_of(backends: Sequence[tuple[Any, Backend]], reference: Backend) -> list[Column]:
    """Drop repeats. Different backends with one label, such as two builds of a tool, get new labels."""
    distinct = {backend.identity: (spec, backend) for spec, backend in backends}.values()
    uses = Counter(backend.given_name or backend.label for _, backend in distinct)
    columns = []
    for number, (spec, backend) in enumerate(distinct, 1):
        own_label = spec if isinstance(spec, str) else f"{backend.label} ({number})"
        label = shown if uses[shown := backend.given_name or backend.label] == 1 else own_label
        both = fingerprint(backend) + fingerprint(reference)
        columns.append(
            Column(split_name(spec)[1], label, both, backend.is_cacheable and reference.is_cacheable)
        )
    return columns


def require_sendable(options: Mapping[str, Any]) -> None:
    for function in filter(callable, [*listed_inputs(options.get("inputs")), options.get("metric")]):
        try:
            cloudpickle.dumps(function)
        except Exception as error:  # Whatever it holds may refuse in its own way.
            raise UsageError(
                f"The function of inputs cannot be sent to the sweep's workers ({error}). "
                "Give it as FILE.py:FUNCTION."
            ) from error


def model_tasks(
    models: Sequence[str], columns: Sequence[Column], options: dict[str, Any], work: Work
) -> Iterator[Task]:
    for model in models:
        beside = None if options.get("inputs") else _inputs_beside(Path(model))
        content = model, stamps([*_files_of(model), *input_data(beside)]), _content_of(options)
        for column in columns:
            folder = f"{_slug(model)}/{_slug(column.label)}"
            task = Task(
                _key(content, column), model, column.label, model, column.spec, options, work, folder, beside
            )
            is_plain = not _runs_user_code(task)
            is_known = is_plain and column.is_cacheable and os.path.isfile(model)
            yield replace(task, shares_process=is_plain, is_reusable=is_known)


def suite_tasks(
    patterns: Sequence[str], every: int, columns: Sequence[Column], options: dict[str, Any], work: Work
) -> Iterator[Task]:
    from bringup.sweeping.suite import collect

    if not (cases := collect(patterns)[::every]):
        raise UsageError("No operator test matches --only. Give a pattern such as 'Conv*' or 'test_relu'.")
    for column, at in itertools.product(columns, range(0, len(cases), _CASES_PER_TASK)):
        some = tuple(cases[at : at + _CASES_PER_TASK])
        key = _key(([case.name for case in some], _content_of(options)), column)
        yield Task(
            key,
            some[0].name,
            column.label,
            "",
            column.spec,
            options,
            work,
            cases=some,
            shares_process=True,
            is_reusable=column.is_cacheable,
        )


def _runs_user_code(task: Task) -> bool:
    given = [*listed_inputs(task.options.get("inputs")), task.options.get("metric")]
    return format_of(task.model) == "pytorch" or any(callable(one) or file_and_function(one) for one in given)


def bytes_on_disk(model: str) -> int:
    return sum(path.stat().st_size for path in _files_of(model) if path.is_file())


def _inputs_beside(model: Path) -> str | None:
    if not os.path.isfile(model):
        return None
    for path in (model.with_suffix(".npz"), model.with_name("inputs.npz")):
        if path.is_file():
            return str(path)
    return str(model.parent) if model.with_name("test_data_set_0").is_dir() else None


def _files_of(model: str) -> list[Path]:
    """Return a model's file, with those that hold its weights."""
    path = Path(found[2] if (found := PYTHON_FILE.fullmatch(model)) else model)
    if not os.path.isfile(path):
        return []
    weights = data_locations(path) if format_of(model) == "onnx" else []
    return [path, *(path.parent / name for name in weights)]


def _content_of(options: dict[str, Any]) -> object:
    """Return all that the options stand for: files by their stamps, and arrays by their bytes."""
    given: list[Any] = [*listed_inputs(options.get("inputs")), *listed_inputs(options.get("params"))]
    arrays = [dict(item) for item in given if isinstance(item, Mapping)]
    apart = ("inputs", "params", "reference")
    plain = {name: value for name, value in options.items() if name not in apart and not callable(value)}
    return sorted(plain.items()), stamps(input_data(given)), digest_of_parts(*arrays)


def _key(content: object, column: Column) -> str:
    return digest_of_parts(content, installed_version("bringup"), column.label, column.fingerprint).hex()[:32]


def _slug(label: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9]+", "-", label).strip("-")[-48:].lstrip("-")
    return plain if plain == label else f"{plain}-{hashlib.sha256(os.fsencode(label)).hexdigest()[:6]}"
