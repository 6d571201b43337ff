"""`convert`: write a model as ONNX, binary or text, perhaps with another opset or fixed sizes."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from bringup.editing.options import EXTERNAL_DATA, MODEL_OUTPUT
from bringup.editing.result import SavedModel
from bringup.errors import InputError, ModelError, UndecidedError
from bringup.formats.sources import ModelSource
from bringup.frame.declaration import Command, job
from bringup.frame.frame import Frame
from bringup.frame.option import argument, option
from bringup.frame.options import SIZES
from bringup.text import shorten

if TYPE_CHECKING:
    import onnx_ir as ir

_UNCHECKED = "The conversion was not checked against the outputs of the original."
_VERIFIED = "The reference gives the same outputs before and after the change of opset."
_UNVERIFIED = "The change of opset was not verified."


@job(
    ("inputs", *SIZES, "params"),
    Command(
        "Converting",
        "editing.report:print_saved",
        [
            "convert model.onnx --opset 17 --dim batch=1 -o fixed.onnx",
            "convert net.relay --params weights.npz -o net.onnx",
        ],
    ),
)
def convert(
    frame: Frame,
    model: ModelSource = argument(),
    output: str | os.PathLike[str] = MODEL_OUTPUT,
    *,
    opset: int | None = option("--opset", "N", "Change the opset, with ONNX's converter.", parse=int),
    external_data: bool | None = EXTERNAL_DATA,
    verify: bool = option(
        "--verify/--no-verify",
        help="Check a change of opset, or a .mge file's conversion, by running. Default: on.",
        default=True,
    ),
) -> SavedModel:
    """Write a model as ONNX, with another opset or fixed sizes.

    After a change of opset the reference runs both models, and nothing is written if they differ.
    """
    if opset is None or not verify:
        frame.refuse(["inputs"], "serves only to verify a change of --opset")
    opened = frame.open_model(model, verify=verify)
    from bringup.editing.saving import write_model
    from bringup.frame.model_files import ModelFile
    from bringup.graph.opsets import convert_opset
    from bringup.graph.walk import opset_of

    file = ModelFile(frame, output)
    if not verify and opened.original and opened.original.is_own_conversion:
        opened = replace(opened, notes=(*opened.notes, _UNCHECKED))
    fixed = frame.at_given_sizes(opened.model)
    if opset is None or opset_of(fixed) in (opset, None):
        return write_model(opened, fixed, file, external_data)
    converted = convert_opset(fixed, opset)
    if not verify:
        saved = write_model(opened, converted, file, external_data)
        return replace(saved, verified=False, notes=(f"{_UNVERIFIED} That was not asked for.", *saved.notes))
    doubt = _doubt_about(frame, fixed, converted)
    saved = write_model(opened, converted, file, external_data)
    note = f"{_UNVERIFIED} {doubt}" if doubt else _VERIFIED
    return replace(saved, verified=not doubt, doubt=doubt, notes=(note, *saved.notes))


def _doubt_about(frame: Frame, before: ir.Model, after: ir.Model) -> str:
    """Raise if the two models differ. Return the reason if that cannot be told, and nothing if they agree."""
    from bringup.comparison.equivalence import EditCheck, check_equivalence
    from bringup.graph.walk import opset_of

    inputs = frame.settings.inputs
    try:
        result = check_equivalence(
            frame.default_reference, before, [after], EditCheck(inputs, seeds=range(2))
        )
    except (InputError, ModelError, UndecidedError) as error:
        if inputs and isinstance(error, InputError):
            raise
        return shorten(str(error), 300)
    if result.verdict == "fail":
        raise ModelError(
            f"ONNX's converter does not keep this model's meaning at opset {opset_of(after)}: "
            f"{result.message}. "
            "Nothing was written. Export the model at that opset, or take the risk with --no-verify."
        )
    return "" if result else result.message
