"""What lies in a folder of samples, and what of that is no data at all."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bringup.errors import InputError
from bringup.values.raw import RAW_SUFFIXES
from bringup.values.read import SAMPLE_SUFFIXES, explained

DATA_SUFFIXES = (*SAMPLE_SUFFIXES, *RAW_SUFFIXES)
MAX_DEPTH = 8
_SYSTEM_FILES = re.compile(r"\._.*|__macosx|__pycache__|thumbs\.db|desktop\.ini|icon\r", re.IGNORECASE)
_PROJECT_FILES = re.compile(r"(readme|licen[cs]e|notice)(\..*)?|.*\.(md|rst|py|onnx)", re.IGNORECASE)


@dataclass(frozen=True)
class Contents:
    """What lies directly in a folder, in natural order."""

    files: list[Path]  # Those that can be read as samples or tensors.
    folders: list[Path]
    others: list[Path]

    @property
    def protos(self) -> list[Path]:
        return self.numbered("input")

    @property
    def test_sets(self) -> list[Path]:
        return [folder for folder in self.folders if folder.name.startswith("test_data_set_")]

    def numbered(self, side: str) -> list[Path]:
        return [file for file in self.files if re.fullmatch(rf"{side}_\d+\.pb", file.name.lower())]

    def skipping(self, paths: Collection[Path]) -> "Contents":
        gone = set(paths)
        return Contents(
            [file for file in self.files if file not in gone],
            [folder for folder in self.folders if folder not in gone],
            [*self.others, *paths],
        )


def contents(folder: Path) -> Contents:
    found = Contents([], [], [])
    with explained(folder):
        for path in sorted(folder.iterdir(), key=_natural_order):
            is_hidden = path.name.startswith(".")
            if _SYSTEM_FILES.fullmatch(path.name):
                continue
            if path.is_dir():
                if not is_hidden and not _holds_results(path):
                    found.folders.append(path)
            elif path.suffix.lower() in DATA_SUFFIXES:
                (found.others if is_hidden else found.files).append(path)
            elif not is_hidden and not _PROJECT_FILES.fullmatch(path.name):
                found.others.append(path)
    return found


def files_under(folder: Path, depth: int = 0) -> Iterator[Path]:
    """Yield the files of data in a folder and below it."""
    if depth > MAX_DEPTH:
        raise InputError(
            f"{folder}: folders of samples may be {MAX_DEPTH} deep. If a link leads in a circle, remove it."
        )
    found = contents(folder)
    yield from found.files
    for inner in found.folders:
        yield from files_under(inner, depth + 1)


def _holds_results(folder: Path) -> bool:
    """A job may have written its results beside the samples, and they must not become one."""
    if os.path.isfile(report := folder / "report.json"):
        with suppress(OSError), report.open("rb") as file:
            return b'"schema"' in file.read(256)
    return False


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", path.stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
