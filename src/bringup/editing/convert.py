"""`convert`: write a model as ONNX, binary or text, perhaps with another opset or fixed sizes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from bringup import graph
from bringup.comparison.conversion import verified
from bringup.editing.result import SavedModel
from bringup.editing.saving import write_model
from bringup.errors import InputError, ModelError, UndecidedError, UsageError
from bringup.formats.registry import open_model
from bringup.formats.sources import ModelSource
from bringup.frame.model_files import model_path
from bringup.graph.walk import opset_of
from bringup.text import shorten
from bringup.values.given import Inputs, OneInput, input_files

_UNCHECKED = "The conversion was not checked against the outputs of the original."


def convert(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    opset: int | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    external_data: bool | None = None,
    verify: bool = True,
    inputs: Inputs | None = None,
    params: OneInput | None = None,
) -> SavedModel:
    """Write a model to `output`, as text if that ends in `.onnxtxt`.

    After a change of opset the reference runs both models, on `inputs` or on generated ones, and
    nothing is written if they differ. The same holds for a .mge file and its conversion.
    `verify=False` skips both checks.
    """
    if inputs and (opset is None or not verify):
        raise UsageError("--inputs serves only to verify a change of --opset. Leave it out.")
    opened = open_model(model, params)
    path = model_path(output, [*opened.files, *input_files(inputs)])
    if verify:
        verified(opened)
    elif opened.original and opened.original.is_own_conversion:
        opened = replace(opened, notes=(*opened.notes, _UNCHECKED))
    fixed = graph.fix_dims(opened.model, dims, shapes) if dims or shapes else opened.model
    if opset is None or opset_of(fixed) in (opset, None):
        return write_model(opened, fixed, path, external_data)
    converted = graph.convert_opset(fixed, opset)
    doubt = _verify(fixed, converted, inputs) if verify else "That was not asked for."
    note = (
        f"The change of opset was not verified. {doubt}"
        if doubt
        else "The reference gives the same outputs before and after the change of opset."
    )
    saved = write_model(opened, converted, path, external_data)
    return replace(saved, verified=not doubt, notes=(note, *saved.notes))


def _verify(before: ir.Model, after: ir.Model, inputs: Inputs | None) -> str | None:
    """Raise if the two models differ. Return the reason if that cannot be told, and None if they agree."""
    from bringup.comparison.equivalence import EditCheck, check_equivalence
    from bringup.comparison.runner import open_reference

    try:
        with open_reference() as reference:
            result = check_equivalence(reference, before, [after], EditCheck(inputs, seeds=range(2)))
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
    return result.message if result.not_compared else None
