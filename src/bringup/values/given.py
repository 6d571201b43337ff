"""Turning what a caller gives as inputs, be it files, dicts or a list of those, into sets for a model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import onnx_ir as ir

from bringup.errors import InputError
from bringup.graph.walk import name_of, real_inputs
from bringup.values.fit import InputSet, fit
from bringup.values.read import RawInputs, read_samples

OneInput: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
Inputs: TypeAlias = OneInput | Sequence[OneInput]


def input_files(inputs: Inputs | None) -> list[Path]:
    return [Path(item) for item in listed_inputs(inputs) if isinstance(item, str | os.PathLike)]


def open_inputs(inputs: Inputs | None, model: ir.Model) -> list[InputSet]:
    raw: list[RawInputs] = []
    for item in listed_inputs(inputs):
        if isinstance(item, str | os.PathLike):
            raw += read_samples(Path(item))
        elif isinstance(item, Mapping):
            raw.append(RawInputs(f"sample {len(raw) + 1}", dict(item)))
        else:
            raise InputError("Give inputs as a dict of arrays by name, a path, or a list of those.")
    return [fit(sample, model.graph) for sample in _name_single_arrays(raw, input_files(inputs), model)]


def listed_inputs(inputs: Inputs | None) -> list[object]:
    if inputs is None:
        return []
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def _name_single_arrays(raw: list[RawInputs], files: list[Path], model: ir.Model) -> list[RawInputs]:
    """Join .npy files that are named after the model's several inputs into one sample."""
    names = {name_of(value) for value in real_inputs(model.graph)}
    one_each = 1 < len(names) == len(raw) == len(files) and all(list(s.values) == [0] for s in raw)
    if not one_each or {file.stem for file in files} != names:
        return raw
    values = {file.stem: sample.values[0] for file, sample in zip(files, raw, strict=True)}
    return [RawInputs(", ".join(sample.label for sample in raw), values)]
