"""Files of bare elements, whose type and shape only the model knows."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from bringup.errors import InputError
from bringup.graph.shapes import Dims, describe, describe_type
from bringup.text import count, quote
from bringup.values.arrays import Array, is_text
from bringup.values.raw_types import could_be_float64, is_written_out, seems_to_be

RAW_SUFFIXES = (".raw", ".bin")
_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)
_OTHER_TYPES = (_FLOAT64, np.dtype(np.int64), np.dtype(np.int32))  # What numpy makes when it is not told.
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class RawFile:
    """Stands for a value until it is known which input the file is for."""

    path: Path


def read_raw(file: RawFile, declared: ir.Value, dims: Dims | None, notes: list[str]) -> Array:
    """Read a file in the input's type, or as float32 if only that fits its size or its bytes."""
    name = quote(declared.name)
    if not isinstance(declared.type, ir.TensorType) or is_text(wanted := declared.type.dtype.numpy()):
        raise InputError(
            f"{name} is {describe_type(declared.type)}, which a raw file cannot hold. Use numpy.savez."
        )
    if dims is None or sum(not isinstance(dim, int) for dim in dims) > 1:
        raise InputError(
            f"a raw file has no shape, and its size cannot settle that of {name}, {describe(dims)}. "
            "Give --dim NAME=SIZE for all dynamic dimensions but one, or --shape."
        )
    shape = [dim if isinstance(dim, int) else -1 for dim in dims]
    elements = abs(math.prod(shape))
    is_dynamic = -1 in shape
    try:
        data = np.fromfile(file.path, np.uint8)
    except OSError as error:
        raise InputError(f"{file.path} cannot be read: {error.strerror}. Check the path.") from error
    may_be_words = wanted.itemsize > 1 and file.path.suffix.lower() not in RAW_SUFFIXES
    if is_written_out(data[:_HEAD_BYTES].tobytes(), may_be_words=may_be_words):
        raise InputError(
            f"{file.path} is text, and a raw file holds the bytes of its elements. "
            "Read it with numpy.loadtxt, and save it with numpy.save."
        )
    fitting = [
        dtype
        for dtype in dict.fromkeys([wanted, _FLOAT32, *_OTHER_TYPES])
        if (step := elements * dtype.itemsize)
        and (data.size % step == 0 if is_dynamic else data.size == step)
    ]
    if wanted not in fitting and _FLOAT32 not in fitting:
        raise InputError(
            f"{file.path} has {count(data.size, 'byte')}, and {name}, {wanted}{describe(dims)}, takes "
            f"{'a multiple of ' if is_dynamic else ''}{elements * wanted.itemsize:,}. "
            "Save one sample in that type and shape, with numpy's tofile."
        )
    return data.view(_stored_type(file, data, fitting, wanted, name, notes)).reshape(shape)


def _stored_type(
    file: RawFile,
    data: Array,
    fitting: list[np.dtype[Any]],
    wanted: np.dtype[Any],
    name: str,
    notes: list[str],
) -> np.dtype[Any]:
    """`fitting` has the types that the file's size allows, the likeliest first."""
    first, *others = fitting
    seeming = next((other for other in others if seems_to_be(data, other, first)), None)
    # Qualcomm's tools take every input as float32, unless they are run with --use_native_input_files.
    if seeming is not None and seeming != _FLOAT32:
        raise InputError(
            f"{file.path} seems to hold {seeming}, and {name} takes {wanted}. Convert it before tofile, or "
            "use numpy.save, which keeps the type."
        )
    if first != wanted or seeming is not None:
        why = "its size does not fit" if seeming is None else "its values make no sense as"
        notes.append(f"The raw data of {name} was read as float32, since {why} {wanted}.")
        return _FLOAT32
    if _FLOAT32 in others:
        notes.append(f"The raw data of {name} was read as {wanted}, though its size fits float32 too.")
    elif wanted == _FLOAT32 and _FLOAT64 in others and could_be_float64(data):
        notes.append(f"The raw data of {name} was read as float32, though its size fits float64 too.")
    return wanted
