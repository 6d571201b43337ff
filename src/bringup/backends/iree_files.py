"""IREE's saved form, a module with large weights beside it, and running that on a device."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bringup.backends.abilities import Details, DeviceProgram, DeviceRuntime
from bringup.errors import DeviceError
from bringup.text import printable

MODULE = "model.vmfb"
PARAMETERS = "weights.irpa"
_TYPES = {"bool": "i1", "bfloat16": "bf16", "complex64": "c64", "complex128": "c128"}


def _run_on_device(
    program: DeviceProgram, folder: Path, details: Details, inputs: Sequence[Any]
) -> list[Any]:
    import numpy as np

    dtypes = details["outputs"]
    driver = details["driver"]
    if not re.fullmatch(r"[\w:/.-]+", driver):
        raise DeviceError(f"IREE's device {printable(driver)} cannot be named to its program on a device.")
    words = [f"--device={driver}", f"--module={program.place(MODULE)}"]
    if details["parameters"]:
        words.append(f"--parameters=model={program.place(PARAMETERS)}")
    for index, array in enumerate(inputs):
        kind = _TYPES.get(array.dtype.name, f"{array.dtype.kind.replace('u', 'i')}{8 * array.itemsize}")
        contents = f"@in-{index}" if array.size else ""
        words.append(f"--input={'x'.join([*map(str, array.shape), kind])}={contents}")
    program.run([*words, *(f"--output=@out-{index}.npy" for index in range(len(dtypes)))])
    arrays = [np.load(io.BytesIO(program.fetch(f"out-{index}.npy"))) for index in range(len(dtypes))]
    return [  # IREE's integers carry no sign.
        array.view(dtype) if dtype == f"u{array.dtype.name}" else array
        for array, dtype in zip(arrays, dtypes, strict=True)
    ]


IREE_RUNTIME = DeviceRuntime(
    "iree", "iree-run-module", {"iree-base-runtime": ["iree/_runtime_libs/iree-run-module"]}, _run_on_device
)
