"""numpy's .npz and .npy files. Nothing is ever pickled or unpickled."""

import math
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from bringup.errors import InputError
from bringup.output import atomic_write
from bringup.text import quote
from bringup.values.arrays import Array, Feeds, Value, flatten

MAX_UNPACKED_BYTES = 2**35
_MAPPED_BYTES = 2**26


@dataclass(frozen=True)
class Unreadable:
    """Stands for an entry of a file that is no tensor. That is an error only if the model needs it."""

    why: str


def write_npz(path: Path, values: Feeds) -> None:
    """Save values by name. `np.savez` cannot: it takes `file` and `allow_pickle` as its own arguments."""
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in flatten(values).items():
            # The format knows only numpy's own types; bfloat16 and the like are kept as raw bytes.
            stored = array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == 2 else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, stored, allow_pickle=False)


def read_npz(path: Path) -> dict[str, Array]:
    return {name: readable(entry) for name, entry in npz_entries(path).items()}


def readable(entry: Value | Unreadable) -> Value:
    if isinstance(entry, Unreadable):
        raise InputError(entry.why)
    return entry


def npz_entries(path: Path) -> dict[str, Array | Unreadable]:
    with zipfile.ZipFile(path) as archive:
        members = [
            member
            for member in archive.infolist()
            if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
        ]
        if not members and archive.infolist():
            raise InputError(
                "this zip archive holds no arrays. If it is from torch.save, it is a pickle and is "
                "never loaded; save the tensors with numpy.savez."
            )
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise InputError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB, which is the limit.")
        arrays = {}
        for member in members:
            name = member.filename.removesuffix(".npy")
            if name in arrays:
                raise InputError(f"it holds {quote(name)} twice. Save it again.")
            with archive.open(member) as file:
                arrays[name] = read_npy(file, member.file_size, name)
        return arrays


def read_npy(file: IO[bytes], size: int, name: str, path: Path | None = None) -> Array | Unreadable:
    """With its `path`, a large file is mapped, since it may be a whole data set."""
    fmt = np.lib.format
    read_header = fmt.read_array_header_1_0 if fmt.read_magic(file) == (1, 0) else fmt.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        return Unreadable(
            f"{quote(name)} holds pickled Python objects, which are never loaded. "
            "Save plain arrays by name: numpy.savez(path, **inputs)."
        )
    if math.prod(shape) * dtype.itemsize > size:
        raise InputError(f"{quote(name)} is cut short. Save or copy the file again.")
    if path and size > _MAPPED_BYTES:
        return fmt.open_memmap(path, "r")
    file.seek(0)
    return fmt.read_array(file, allow_pickle=False)
