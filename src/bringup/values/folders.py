"""Telling how a folder holds its samples: in a file each, in a folder each, or in a folder for each input."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bringup.errors import InputError
from bringup.text import listing, quote
from bringup.values.fit import plain_name
from bringup.values.read import (
    CONVERT,
    RAW_SUFFIXES,
    SAMPLE_SUFFIXES,
    RawInputs,
    explained,
    foreign_kind,
    read_file,
    read_protos,
    read_tensor,
)

_NOT_DATA = re.compile(
    r"\..*|__macosx|__pycache__|thumbs\.db|desktop\.ini|icon\r|"
    r"(readme|licen[cs]e|notice)(\..*)?|.*\.(md|rst|py|onnx)",
    re.IGNORECASE,
)
_TENSOR_SUFFIXES = (".npy", *RAW_SUFFIXES)


@dataclass(frozen=True)
class _Contents:
    """What lies directly in a folder, in natural order."""

    files: list[Path]  # Those that can be read as samples or tensors.
    folders: list[Path]
    others: list[Path]

    @property
    def protos(self) -> list[Path]:
        return [file for file in self.files if re.fullmatch(r"input_\d+\.pb", file.name.lower())]

    @property
    def test_sets(self) -> list[Path]:
        return [folder for folder in self.folders if folder.name.startswith("test_data_set_")]


def read_folder(path: Path, names: list[str]) -> Iterator[RawInputs]:
    """Yield a folder's samples for a model that has inputs of these names."""
    found = _contents(path)
    if found.protos and _are_one_sample(found, names):
        yield _one_sample(path, names)
        return
    if found.test_sets:  # The rest is the model's own folder, and may hold anything.
        yield from (_one_sample(folder, names) for folder in found.test_sets)
        return
    folders = {folder: None for folder in found.folders if _contents(folder).files}
    if folders and found.files:
        raise InputError(
            f"{path}: it mixes files, such as {quote(found.files[0].name)}, with folders of data, such as "
            f"{quote(next(iter(folders)).name)}. Keep the samples in a folder of their own."
        )
    if not folders and not found.files:
        raise InputError(f"{path}: {_why_no_samples(found)}")
    if found.files:
        samples = _from_files(path, found.files, names)
    elif by_input := _named_after(folders, names):
        _refuse_ambiguous(path, by_input, len(folders), names)
        samples = _from_input_folders(path, by_input)
        folders = dict.fromkeys(by_input)
    else:
        samples = (_one_sample(folder, names) for folder in folders)
    notes = _skipped([*found.others, *(folder for folder in found.folders if folder not in folders)])
    yield from (replace(sample, notes=(*notes, *sample.notes)) for sample in samples)


def data_in(path: Path) -> list[Path]:
    """Return the files that `read_folder` may read, whatever the model."""
    found = _contents(path)
    if found.protos:
        return [file for file in found.files if file.suffix.lower() == ".pb"]
    inner = [file for folder in found.test_sets or found.folders for file in _contents(folder).files]
    return inner if found.test_sets else [*found.files, *inner]


def _contents(folder: Path) -> _Contents:
    found = _Contents([], [], [])
    with explained(folder):
        for path in sorted(folder.iterdir(), key=_natural_order):
            # A job may have written its results beside the samples, and they must not become one.
            if not _NOT_DATA.fullmatch(path.name) and not os.path.isfile(path / "report.json"):
                is_data = path.suffix.lower() in (*SAMPLE_SUFFIXES, *RAW_SUFFIXES)
                (found.folders if path.is_dir() else found.files if is_data else found.others).append(path)
    return found


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", path.stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def _named_after(paths: Iterable[Path], names: list[str], *, stem: bool = False) -> list[Path]:
    plain = set(map(plain_name, names))
    return [path for path in paths if plain_name(path.stem if stem else path.name) in plain]


def _are_one_sample(found: _Contents, names: list[str]) -> bool:
    """For a model with one input, several input_N.pb are samples, unless outputs show them to be a test."""
    return len(names) != 1 or len(found.protos) == 1 or any(f.stem == "output_0" for f in found.files)


def _from_files(folder: Path, files: list[Path], names: list[str]) -> Iterator[RawInputs]:
    named = _named_after((f for f in files if f.suffix.lower() in _TENSOR_SUFFIXES), names, stem=True)
    if named and len(names) > 1:
        yield _joined(folder, files, names)
        return
    if named and (other := next((file for file in files if file not in named), None)):
        raise InputError(
            f"{folder}: {quote(named[0].name)} is named after the model's input, so {quote(other.name)} may "
            "be another sample or something else. Give that one file, or rename it."
        )
    kinds = {file.suffix.lower() in RAW_SUFFIXES: file for file in reversed(files)}
    if len(kinds) > 1:
        raise InputError(
            f"{folder}: it mixes raw files, such as {quote(kinds[True].name)}, with others, such as "
            f"{quote(kinds[False].name)}. Keep the samples in a folder of their own, or give a list of them."
        )
    for file in files:
        yield from read_file(file)


def _one_sample(folder: Path, names: list[str]) -> RawInputs:
    found = _contents(folder)
    if found.protos:
        with explained(folder):
            return RawInputs(folder.resolve().name, read_protos(found.protos))
    if len(found.files) == 1 and found.files[0].suffix.lower() not in _TENSOR_SUFFIXES:
        first, *more = read_file(found.files[0])
        if not more:
            return RawInputs(folder.name, first.values, _skipped(found.others))
    sample = _joined(folder, found.files, names)
    return replace(sample, notes=(*sample.notes, *_skipped(found.others)))


def _joined(folder: Path, files: list[Path], names: list[str]) -> RawInputs:
    """Return one sample, of a file for each input."""
    tensors = [file for file in files if file.suffix.lower() in (*_TENSOR_SUFFIXES, ".pb")]
    if not _named_after(tensors, names, stem=True) and not len(tensors) == len(names) == 1:
        raise InputError(
            f"{folder}: as one sample, it needs input_N.pb files, or an .npy or raw file named after each of "
            f"{listing(map(quote, names))}. If its files are samples, give this folder itself."
        )
    values = {stem: read_tensor(file) for stem, file in _by_stem(tensors).items()}
    return RawInputs(folder.resolve().name, values, _skipped([f for f in files if f not in tensors]))


def _refuse_ambiguous(path: Path, by_input: list[Path], folders: int, names: list[str]) -> None:
    """Older exporters name inputs 0, 1 and so on, as people name samples."""
    files = _contents(by_input[0]).files
    if folders > 1 and len(_named_after(files, names, stem=True)) == len(files) == len(names):
        raise InputError(
            f"{path}: {quote(by_input[0].name)} and the files in it are all named after inputs, so it may "
            "hold one sample or one input. Rename whichever stands for samples."
        )


def _from_input_folders(path: Path, folders: list[Path]) -> Iterator[RawInputs]:
    contents = {folder.name: _contents(folder) for folder in folders}
    columns = {name: _by_stem(found.files) for name, found in contents.items()}
    files = {stem: file for column in columns.values() for stem, file in column.items()}
    for name, column in columns.items():
        if lone := next((file for stem, file in files.items() if stem not in column), None):
            raise InputError(
                f"{path}: {quote(name)} has no file to go with {lone.relative_to(path)}. Give a sample's "
                "files the same name in each input's folder, or name them in an input_list.txt."
            )
    notes = _skipped([other for found in contents.values() for other in found.others])
    for stem in files:
        yield RawInputs(stem, {name: read_tensor(column[stem]) for name, column in columns.items()}, notes)


def _by_stem(files: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in files:
        if (first := found.setdefault(file.stem, file)) != file:
            raise InputError(f"{first} and {quote(file.name)} stand for the same tensor. Remove one.")
    return found


def _skipped(paths: list[Path]) -> tuple[str, ...]:
    shown = listing((quote(path.name) for path in paths), 3)
    return (f"Skipped {shown} in the folder of inputs.",) if paths else ()


def _why_no_samples(found: _Contents) -> str:
    others = [*found.others, *(file for folder in found.folders[:10] for file in _contents(folder).others)]
    for file in others:
        if kind := foreign_kind(file):
            return f"it holds no tensors, and {quote(file.name)} is {kind}. To use such files, {CONVERT}"
    return (
        f"neither it nor the folders directly in it hold {', '.join((*SAMPLE_SUFFIXES, *RAW_SUFFIXES))} "
        f"files. Give the folder that does, or a list of files. For other data, {CONVERT}"
    )
