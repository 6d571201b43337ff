"""Telling how a folder holds its samples: in a file each, or in a folder for each sample, input or class."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bringup.errors import InputError
from bringup.text import listing, quote
from bringup.values.fit import plain_name
from bringup.values.listing import DATA_SUFFIXES, Contents, contents, files_under
from bringup.values.raw import RAW_SUFFIXES, RawFile
from bringup.values.read import (
    CONVERT,
    JSON_SUFFIXES,
    RawInputs,
    explained,
    foreign_kind,
    read_file,
    read_protos,
    read_tensor,
)
from bringup.values.side_files import Names, side_paths, without, words_of

_TENSOR_SUFFIXES = (".npy", *RAW_SUFFIXES)


def read_folder(path: Path, names: Names) -> Iterator[RawInputs]:
    """Yield a folder's samples for a model that has inputs and outputs of these names."""
    return _read_folder(path, names, 0)


def data_in(path: Path) -> list[Path]:
    """Return the files that `read_folder` may read, whatever the model."""
    found = contents(path)
    folders = found.test_sets if found.test_sets and not found.protos else [path]
    return [file for folder in folders for file in files_under(folder)]


def _read_folder(path: Path, names: Names, depth: int) -> Iterator[RawInputs]:
    found = contents(path)
    if found.test_sets and not found.protos:  # The rest is the model's own folder, and may hold anything.
        rest = [*found.files, *(folder for folder in found.folders if folder not in found.test_sets)]
        yield from _noting(rest, (_one_sample(folder, contents(folder), names) for folder in found.test_sets))
        return
    # Beside files that are samples, a folder counts only for what lies directly in it.
    found = found.skipping([folder for folder in found.folders if not any(files_under(folder, depth + 1))])
    found = found.skipping(_side_paths(found, names))
    if found.files:
        found = found.skipping([folder for folder in found.folders if not contents(folder).files])
    if found.folders and found.files:
        raise InputError(
            f"{path}: it mixes files, such as {quote(found.files[0].name)}, with folders of data, such as "
            f"{quote(found.folders[0].name)}. Keep the samples in a folder of their own."
        )
    if found.files:
        samples = _from_files(path, found, names)
    elif not found.folders:
        raise InputError(f"{path}: {_why_no_samples(found)}")
    elif by_input := _named_after(found.folders, names):
        _refuse_ambiguous(path, by_input, found.folders, names)
        samples = _from_input_folders(path, by_input)
        found = found.skipping([folder for folder in found.folders if folder not in by_input])
    else:
        _refuse_unnamed_parts(path, found.folders, names)
        samples = (sample for folder in found.folders for sample in _from_inner(folder, names, depth + 1))
    yield from _noting(found.others, samples)


def _side_paths(found: Contents, names: Names) -> list[Path]:
    inputs = {*_named_after(found.files, names, stem=True), *_named_after(found.folders, names)}
    side = side_paths([*found.files, *found.folders], names, partial(_are_alike, names=names))
    side = [path for path in side if path not in inputs]
    rest = found.skipping(side)
    # JSON beside tensors is as often a description of them, under any name.
    tensors = [*(file for file in rest.files if file.suffix.lower() not in JSON_SUFFIXES), *rest.folders]
    texts = [file for file in rest.files if file.suffix.lower() in JSON_SUFFIXES and file not in inputs]
    return [*side, *(file for file in texts if tensors and not _are_alike(file, tensors[0], names))]


def _are_alike(path: Path, sample: Path, names: Names) -> bool:
    """Say whether a file or a folder holds what could be another such sample."""
    first, known = (next(files_under(one)) if one.is_dir() else one for one in (path, sample))
    try:
        values = next(read_file(first)).values
    except InputError:
        if first.suffix.lower() in JSON_SUFFIXES and re.search(r"\d", first.stem):
            raise  # It may be a sample that was cut short.
        return False
    if any(plain_name(str(key)) in map(plain_name, names.inputs) for key in values if isinstance(key, str)):
        return True
    is_text = first.suffix.lower() in JSON_SUFFIXES  # Its numbers have no type.
    kinds = [_kind_of(value, is_text) for value in next(read_file(known)).values.values()]
    return len(values) == 1 and _kind_of(next(iter(values.values())), is_text) in kinds


def _kind_of(value: object, is_text: bool) -> object:
    if isinstance(value, RawFile):
        return value.path.stat().st_size
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return None
    return value.size if is_text else (value.dtype, value.ndim)


def _named_after(paths: Iterable[Path], names: Names, *, stem: bool = False) -> list[Path]:
    plain = set(map(plain_name, names.inputs))
    return [path for path in paths if plain_name(path.stem if stem else path.name) in plain]


def _tensors_named_after(files: Iterable[Path], names: Names) -> list[Path]:
    return _named_after((file for file in files if file.suffix.lower() in _TENSOR_SUFFIXES), names, stem=True)


def _are_one_sample(found: Contents, names: Names) -> bool:
    """For a model with one input, several input_N.pb are samples, unless outputs show them to be a test."""
    outputs = Contents([*found.files, *found.others], [], []).numbered("output")
    is_test = len(outputs) == (len(names.outputs) or 1)
    return bool(found.protos) and (len(names.inputs) != 1 or len(found.protos) == 1 or is_test)


def _from_files(folder: Path, found: Contents, names: Names) -> Iterator[RawInputs]:
    files = found.files
    if _are_one_sample(found, names):
        yield _from_protos(folder, found.protos)
        files = found.skipping([*found.protos, *found.numbered("output")]).files
    named = _tensors_named_after(files, names)
    if len(names.inputs) > 1:
        if groups := _by_sample(files, names):
            yield from _from_columns(folder, groups)
            return
        if named:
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


def _by_sample(files: list[Path], names: Names) -> dict[str, dict[str, Path]] | None:
    """Sort files such as `ids_0.npy` and `0_mask.npy` by input and by sample, if all are named so."""
    columns: dict[str, dict[str, Path]] = {}
    for file in files:
        rests = {name: without(words_of(file.stem), name) for name in names.inputs}
        matches = sorted(
            (len(rest), name, "_".join(rest)) for name, rest in rests.items() if rest is not None
        )
        if not matches or file.suffix.lower() not in _TENSOR_SUFFIXES:
            return None
        _, name, sample = matches[0]
        if (first := columns.setdefault(name, {}).setdefault(sample, file)) != file:
            raise InputError(f"{first} and {quote(file.name)} stand for the same tensor. Remove one.")
    return columns if any(sample for column in columns.values() for sample in column) else None


def _from_inner(folder: Path, names: Names, depth: int) -> Iterator[RawInputs]:
    """Read a folder that is one sample, or else holds some, as that of a class does."""
    found = contents(folder)
    named = _tensors_named_after(found.files, names)
    # Older exporters name an input 0, as people name samples.
    is_named = named and not (len(named) < len(found.files) and all(f.stem.isdecimal() for f in found.files))
    if _are_one_sample(found, names) or is_named:
        yield _one_sample(folder, found, names)
        return
    samples = _read_folder(folder, names, depth)
    first = list(itertools.islice(samples, 2))
    if len(first) == 1 and not found.folders:
        yield replace(first[0], label=folder.name)
    else:
        yield from (
            replace(one, label=f"{folder.name}/{one.label}") for one in itertools.chain(first, samples)
        )


def _one_sample(folder: Path, found: Contents, names: Names) -> RawInputs:
    if found.protos:
        sample = _from_protos(folder, found.protos)
        unread = found.skipping([*found.protos, *found.numbered("output")]).files
        return replace(sample, notes=_skipped([*unread, *found.folders]))
    if len(found.files) == 1 and found.files[0].suffix.lower() not in _TENSOR_SUFFIXES:
        first, *more = read_file(found.files[0])
        if not more:
            return RawInputs(folder.name, first.values, _skipped([*found.others, *found.folders]))
    sample = _joined(folder, found.files, names)
    return replace(sample, notes=(*sample.notes, *_skipped([*found.others, *found.folders])))


def _from_protos(folder: Path, protos: list[Path]) -> RawInputs:
    with explained(folder):
        return RawInputs(folder.resolve().name, read_protos(protos))


def _joined(folder: Path, files: list[Path], names: Names) -> RawInputs:
    """Return one sample, of a file for each input."""
    tensors = [file for file in files if file.suffix.lower() in (*_TENSOR_SUFFIXES, ".pb")]
    if not _named_after(tensors, names, stem=True) and not len(tensors) == len(names.inputs) == 1:
        raise InputError(
            f"{folder}: as one sample, it needs input_N.pb files, or an .npy or raw file named after each of "
            f"{listing(map(quote, names.inputs))}. If its files are samples, give this folder itself."
        )
    values = {stem: read_tensor(file) for stem, file in _by_stem(tensors).items()}
    return RawInputs(folder.resolve().name, values, _skipped([f for f in files if f not in tensors]))


def _refuse_ambiguous(path: Path, by_input: list[Path], folders: list[Path], names: Names) -> None:
    """Older exporters name inputs 0, 1 and so on, as people name samples and classes."""
    files = contents(by_input[0]).files
    if len(folders) > 1 and len(_named_after(files, names, stem=True)) == len(files) == len(names.inputs):
        raise InputError(
            f"{path}: {quote(by_input[0].name)} and the files in it are all named after inputs, so it may "
            "hold one sample or one input. Rename whichever stands for samples."
        )
    others = [folder for folder in folders if folder not in by_input] if len(names.inputs) == 1 else []
    if other := next((folder for folder in others if _are_alike(folder, by_input[0], names)), None):
        raise InputError(
            f"{path}: {quote(by_input[0].name)} is named after the model's input, so {quote(other.name)} may "
            "hold more samples or something else. Give that one folder, or rename it."
        )


def _refuse_unnamed_parts(path: Path, folders: list[Path], names: Names) -> None:
    """`1/left.npy`, `1/right.npy`, `2/left.npy` and so on are two arrays of a sample, and not two samples."""
    if len(folders) < 2 or not all(re.search(r"\d", folder.name) for folder in folders):
        return
    first = contents(folders[0])
    stems = [file.stem for file in first.skipping(_side_paths(first, names)).files]
    is_wordy = len(stems) > 1 and not re.search(r"\d", "".join(stems))
    is_repeated = {file.stem for file in contents(folders[1]).files}.issuperset(stems)
    if is_wordy and is_repeated and not _named_after(first.files, names, stem=True):
        raise InputError(
            f"{path}: each folder holds {listing(map(quote, stems))}, and the model takes "
            f"{listing(map(quote, names.inputs))}. Name the files after the inputs, or if each is a sample, "
            "give a list of them."
        )


def _from_input_folders(path: Path, folders: list[Path]) -> Iterator[RawInputs]:
    columns = {folder.name: _by_stem(files_under(folder), folder) for folder in folders}
    others = [other for folder in folders for other in contents(folder).others]
    return _noting(others, _from_columns(path, columns))


def _from_columns(path: Path, columns: dict[str, dict[str, Path]]) -> Iterator[RawInputs]:
    """`columns` has, for each input, its file in each sample."""
    files = {stem: file for column in columns.values() for stem, file in column.items()}
    for name, column in columns.items():
        if lone := next((file for stem, file in files.items() if stem not in column), None):
            raise InputError(
                f"{path}: {quote(name)} has no file to go with {lone.relative_to(path)}. Give a sample's "
                "files the same name or number for each input, or name them in an input_list.txt."
            )
    for stem in files:
        yield RawInputs(stem, {name: read_tensor(column[stem]) for name, column in columns.items()})


def _by_stem(files: Iterable[Path], folder: Path | None = None) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in files:
        stem = file.relative_to(folder).with_suffix("").as_posix() if folder else file.stem
        if (first := found.setdefault(stem, file)) != file:
            raise InputError(f"{first} and {quote(file.name)} stand for the same tensor. Remove one.")
    return found


def _noting(skipped: list[Path], samples: Iterable[RawInputs]) -> Iterator[RawInputs]:
    notes = _skipped([path for path in skipped if not re.fullmatch(r"output_\d+\.pb", path.name)])
    return (replace(sample, notes=(*notes, *sample.notes)) for sample in samples)


def _skipped(paths: list[Path]) -> tuple[str, ...]:
    shown = listing((quote(path.name) for path in paths), 3)
    return (f"Skipped {shown} in the folder of inputs.",) if paths else ()


def _why_no_samples(found: Contents) -> str:
    folders = [path for path in found.others if path.is_dir()]
    for file in [*found.others, *(file for folder in folders[:10] for file in contents(folder).others)]:
        if kind := foreign_kind(file):
            return f"it holds no tensors, and {quote(file.name)} is {kind}. To use such files, {CONVERT}"
    if side := next((file for file in found.others if file.suffix.lower() in DATA_SUFFIXES), None):
        return (
            f"it holds no samples, but only files such as {quote(side.name)}. If that is one, give it itself."
        )
    return (
        f"neither it nor the folders in it hold {', '.join(DATA_SUFFIXES)} "
        f"files. Give the folder that does, or a list of files. For other data, {CONVERT}"
    )
