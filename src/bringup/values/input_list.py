"""Text files that name the files of one sample on each line, with or without labels."""

import csv
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bringup.errors import InputError
from bringup.graph.load import decode
from bringup.graph.sniff import impostor
from bringup.text import quote
from bringup.values.listing import DATA_SUFFIXES
from bringup.values.read import (
    CONVERT,
    SAMPLE_SUFFIXES,
    RawInputs,
    explained,
    foreign_kind,
    read_file,
    read_tensor,
)
from bringup.values.side_files import is_side_name

MAX_LIST_BYTES = 2**28
_TABLE_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = "\t,;"
_HEAD_BYTES = 1 << 14
_TOP_LINES = 8
_LABELS_IGNORED = "The list's labels were ignored: outputs are compared with the reference's."


@dataclass(frozen=True)
class Line:
    number: int
    files: dict[str | int, Path]  # By the input's name, or by position.
    has_labels: bool = False


def is_input_list(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".list", ".lst", "", *_TABLE_SUFFIXES) or not os.path.isfile(path):
        return False
    with explained(path), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if suffix in _TABLE_SUFFIXES:  # Any other table holds the data itself.
        return any(_names_data(line) for line in decode(head).split("\n"))
    text = decode(head := head[:64]).lstrip()
    is_binary = "\0" in text or head.startswith((b"\x93NUMPY", b"PK\x03", b"\x80"))
    return not (is_binary or impostor(head) or text.startswith(("{", "[")))


def read_input_list(path: Path, names: list[str]) -> Iterator[RawInputs]:
    for line in lines_of(path):
        label = f"{path.name}:{line.number}"
        files = {key: file for key, file in line.files.items() if not _is_label(key, file, len(names))}
        notes = (_LABELS_IGNORED,) if line.has_labels or files != line.files else ()
        if list(files) == [0] and files[0].suffix.lower() in SAMPLE_SUFFIXES:
            yield from (replace(sample, label=label, notes=notes) for sample in read_file(files[0]))
        else:
            yield RawInputs(label, {key: read_tensor(file) for key, file in files.items()}, notes)


def lines_of(path: Path) -> Iterator[Line]:
    """Yield the files of each sample."""
    with explained(path):
        if path.stat().st_size > MAX_LIST_BYTES:
            raise InputError(f"a list of files may have {MAX_LIST_BYTES >> 20} MiB. For text, {CONVERT}")
        texts = decode(path.read_bytes()).split("\n")
    lines = [(number, text) for number, text in enumerate(texts, 1) if _is_content(text, path.parent)]
    if not lines:
        raise InputError(f"{path}: it lists no files. Name the files of one sample on each line.")
    # A header, and any title above it, name no file.
    top = (at for at, (_, text) in enumerate(lines[:_TOP_LINES]) if _names_file(text, path.parent))
    start = next(top, 0)
    start = start if _names_data(lines[start][1]) else 0
    header = lines[start - 1][1] if start else ""
    for number, text in lines[start:]:
        with explained(f"{path}:{number}"):
            line = _line(number, text, header, path.parent)
        yield line


def with_its_files(path: Path) -> dict[str, bytes]:
    """Return a list and the files that it names, by relative paths that hold on any machine."""
    files: dict[str, bytes] = {}
    texts: list[str] = []
    for line in lines_of(path):
        texts += [""] * (line.number - len(texts))  # A sample's label has the number of its line.
        for index, (key, file) in enumerate(line.files.items()):
            place = f"{line.number}-{index}{'-label' if _is_label(key, file, 1) else ''}{file.suffix}"
            with explained(file):
                files[place] = file.read_bytes()
            texts[-1] += shlex.quote(place if isinstance(key, int) else f"{key}:={place}") + " "
    return files | {path.name: "\n".join(texts).encode()}


def _is_label(key: str | int, file: Path, inputs: int) -> bool:
    """Say whether a file follows those of the inputs, and is named like a label."""
    return isinstance(key, int) and key >= inputs and is_side_name(f"{file.parent.name} {file.stem}")


def _is_content(text: str, folder: Path) -> bool:
    # To Qualcomm's tools, # and % name the outputs to keep.
    if (text := text.strip()).startswith(("#", "%")):
        return any(os.path.isfile(folder / start) for start in (text, text.split()[0]))
    return bool(text.strip(f"{_DELIMITERS} "))


def _is_data(written: str) -> bool:
    return written.strip().lower().endswith(DATA_SUFFIXES)


def _names_data(text: str) -> bool:
    return any(_is_data(cell) for cells in _splits(text) for cell in cells)


def _names_file(text: str, folder: Path) -> bool:
    cells = (cell.rpartition(":=")[2] for cells in _splits(text) for cell in cells)
    return any("/" in cell or _is_path(cell) or _find(cell, folder) for cell in cells)


def _is_path(written: str) -> bool:
    """Say whether a word that is no file must have been meant as one, and not as a label."""
    return ":=" in written or _is_data(written) or foreign_kind(Path(written)) is not None


def _splits(text: str) -> Iterator[list[str]]:
    """Yield each way to take a line apart, the likeliest first."""
    if ":=" not in text:
        yield [text.strip()]  # One path, which may have spaces in it.
        for delimiter in filter(text.__contains__, _DELIMITERS):
            (cells,) = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
            yield [cell.strip() for cell in cells]
    entries: list[str] = []
    for word in _words(text):
        is_rest = entries and ":=" in entries[-1] and ":=" not in word and not _is_data(entries[-1])
        if is_rest:  # Of a path with spaces.
            entries[-1] += f" {word}"
        else:
            entries.append(word)
    yield entries
    # One path with spaces, and then its label.
    ends = (index + 1 for index, word in enumerate(entries) if index and _is_data(word))
    if end := next(ends, 0):
        yield [" ".join(entries[:end]), *entries[end:]]


def _line(number: int, text: str, header: str, folder: Path) -> Line:
    missing = text.strip()
    for cells in _splits(text):
        found = [_find(cell.rpartition(":=")[2].strip(), folder) for cell in cells]
        labels = [cell for cell, file in zip(cells, found, strict=True) if file is None]
        # A cell that was not split far enough may hide a file in what looks like a label.
        if lost := [label for label in labels if any(map(_is_path, _words(label)))]:
            missing = min(missing, *lost, key=len)
        elif any(found):
            titles = next((some for some in _splits(header) if header and len(some) == len(cells)), None)
            return Line(number, _keyed(cells, found, titles), any(labels))
    raise InputError(
        f"there is no file {quote(missing.rpartition(':=')[2])} in the list's folder or the current one. "
        "Each line names one sample's files, with spaces between them and quotes round a path that has "
        f"spaces. If this file is the data itself, such as sentences, {CONVERT}"
    )


def _keyed(cells: list[str], found: list[Path | None], titles: list[str] | None) -> dict[str | int, Path]:
    """Where a table has several columns of files, its header says which input each is for."""
    files: dict[str | int, Path] = {}
    for column, (cell, file) in enumerate(zip(cells, found, strict=True)):
        if file is not None:
            title = titles[column] if titles and len(found) - found.count(None) > 1 else ""
            name = cell.rpartition(":=")[0] or title
            if name in files:
                raise InputError(f"it gives {quote(name)} twice. Remove one.")
            files[name or len(files)] = file
    return files


def _words(line: str) -> list[str]:
    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""  # Windows' paths have backslashes.
    try:
        return list(words)
    except ValueError:  # A lone apostrophe is part of a name.
        return line.split()


def _find(written: str, folder: Path) -> Path | None:
    spellings = (os.path.expanduser(written), written.replace("\\", "/"))
    places = (base / spelling for base in (folder, Path()) for spelling in spellings)
    found = next((place for place in places if os.path.isfile(place)), None)
    if found and (kind := foreign_kind(found)):
        raise InputError(f"{quote(written)} is {kind}, and not a tensor. To use it, {CONVERT}")
    return found
