"""Files of bare elements, whose type and shape only the model knows."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from bringup.errors import InputError
from bringup.graph.shapes import Dims, describe, describe_type
from bringup.text import count, quote
from bringup.values.arrays import Array, is_text

_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class RawFile:
    """Stands for a value until it is known which input the file is for."""

    path: Path


def read_raw(file: RawFile, declared: ir.Value, dims: Dims | None, notes: list[str]) -> Array:
    """Read a file in the input's type, or as float32 if only that fits its size."""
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
        size = file.path.stat().st_size
        fitting = [
            dtype
            for dtype in dict.fromkeys([wanted, _FLOAT32])
            if (step := elements * dtype.itemsize) and (size % step == 0 if is_dynamic else size == step)
        ]
        if not fitting:
            raise InputError(
                f"{file.path} has {count(size, 'byte')}, and {name}, {wanted}{describe(dims)}, takes "
                f"{'a multiple of ' if is_dynamic else ''}{elements * wanted.itemsize:,}. "
                "Save one sample in that type and shape, with numpy's tofile."
            )
        array = np.fromfile(file.path, fitting[0]).reshape(shape)
    except OSError as error:
        raise InputError(f"{file.path} cannot be read: {error.strerror}. Check the path.") from error
    # Qualcomm's tools take every input as float32, unless they are run with --use_native_input_files.
    if fitting[0] != wanted:
        notes.append(f"The raw data of {name} was read as float32, since its size does not fit {wanted}.")
    elif len(fitting) > 1:
        notes.append(f"The raw data of {name} was read as {wanted}, though its size fits float32 too.")
    return array
