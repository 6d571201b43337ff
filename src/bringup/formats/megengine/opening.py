"""Opening a .mge file: its conversion, with MegEngine's own outputs to check that against."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from bringup.errors import BringupError, ModelError
from bringup.formats.emit import ConversionError
from bringup.formats.megengine.convert import convert_dump
from bringup.formats.megengine.environment import dump_of, in_one_line
from bringup.formats.opened import Opened, Original
from bringup.graph.load import notes_of, read_file
from bringup.graph.sniff import is_megengine, not_a_model
from bringup.text import listing, quote
from bringup.values.arrays import Value

_ADVICE = (
    "Either the converter or MegEngine itself is wrong. "
    "`bringup convert --no-verify` writes the conversion as it is."
)


def open_megengine(path: Path, label: str) -> Opened:
    try:
        _refuse_other_files(read_file(path))
        dump = dump_of(path)
        converted = convert_dump(dump, path.stem)
        if dump.failed_stage:
            raise ModelError(
                f"MegEngine itself cannot run it ({in_one_line(dump.failure)}), so a conversion could not "
                "be checked. Dump it again, with other options."
            )
    except (ModelError, ConversionError) as error:
        raise ModelError(f"{path}: {error}") from None
    values = dump.values | dump.constants
    outputs = {name: values[number] for name, number in converted.outputs.items()}
    original = Original(
        "bringup's MegEngine converter",
        _ADVICE,
        {name: values[number] for name, number in converted.inputs.items()},
        dict(outputs),
        partial(_inner_values, path, converted.inner | converted.outputs),
        is_own_conversion=True,
    )
    notes = notes_of(converted.model)
    if hidden := [quote(name) for name, array in outputs.items() if not np.isfinite(array).all()]:
        notes.append(
            f"MegEngine gives NaN or infinity in {listing(hidden)} on generated inputs, "
            "so the conversion is not checked for those elements."
        )
    return Opened(converted.model, label, (path,), tuple(notes), original=original)


def _refuse_other_files(data: bytes) -> None:
    """Say what needs no MegEngine to tell."""
    if data[8:12] == b"mgv2":  # This form starts with its length, which could pass for any other's mark.
        if len(data) < 4 + int.from_bytes(data[:4], "little"):
            raise ModelError("it is cut short. Download or dump it again.")
    elif not is_megengine(data) and (cause := not_a_model(data[:64])):
        raise ModelError(cause)


def _inner_values(path: Path, numbers: dict[str, int]) -> dict[str, Value]:
    with suppress(BringupError):  # These only add a place to the message about a wrong conversion.
        values = dump_of(path, inner=True).values
        return {name: values[number] for name, number in numbers.items() if number in values}
    return {}
