"""From a Relay file to a model: inputs, weights and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from bringup.errors import InputError, ModelError
from bringup.formats.build import build_model, make_constant
from bringup.formats.emit import MAX_RANK, ConversionError, Emitter, Tensor, dtype_named
from bringup.formats.relay import tree
from bringup.formats.relay.evaluate import Closure, Evaluator, Value
from bringup.formats.relay.metadata import split_metadata
from bringup.formats.relay.parse import parse
from bringup.formats.relay.tree import RelayError
from bringup.graph.load import add_notes, decode, read_file
from bringup.graph.shapes import describe, dims_of, fits
from bringup.graph.sniff import not_a_model
from bringup.graph.walk import name_of
from bringup.text import count, listing, quote, suggest, tensor_type
from bringup.values.arrays import Array, is_float

MAX_CODE_BYTES = 64 * 2**20  # Without the metadata, which holds the constants.
MAX_OUTPUTS = 100_000


def load_relay(path: Path, params: Mapping[Any, Any] | None = None) -> ir.Model:
    """Read `@main` as a model. Its parameters become inputs, but for those that `params` gives a value."""
    try:
        data = read_file(path)
        if cause := not_a_model(data[:64]):
            raise ModelError(cause)
        if data.startswith(b"\x08"):
            raise ModelError("this is binary, perhaps ONNX, and not Relay text. Correct its suffix.")
        model = _convert(decode(data), path.stem)
    except RelayError as error:
        raise ModelError(f"{path}{f', line {error.line}' if error.line else ''}: {error}") from None
    except (ModelError, ConversionError) as error:
        raise ModelError(f"{path}: {error}") from None
    except RecursionError:
        raise ModelError(f"{path}: an expression nests too deep. Give names to its parts.") from None
    if params is not None:
        _bind_weights(model, params)
    return model


def _convert(text: str, name: str) -> ir.Model:
    code, metadata = split_metadata(text)
    if len(code) > MAX_CODE_BYTES:
        raise RelayError(f"it has over {MAX_CODE_BYTES // 2**20} MiB of code, which is the limit.")
    functions = parse(code)
    if "@main" not in functions and len(functions) > 1:
        raise RelayError(f"it defines {listing(map(quote, functions))}, and no @main. Rename one.")
    main = functions.get("@main") or next(iter(functions.values()))
    emit = Emitter()
    inputs = list[Tensor]()
    arguments = [_input(emit, p.name.text[1:], p.type, p.name.line, inputs) for p in main.parameters]
    evaluator = Evaluator(functions, metadata, emit)
    line = main.parameters[0].name.line if main.parameters else 0
    outputs = _outputs(emit, evaluator.call(Closure(main, evaluator.globals), arguments, line))
    return build_model(emit, name, inputs, outputs)


def _input(emit: Emitter, name: str, kind: tree.Type | None, line: int, inputs: list[Tensor]) -> Value:
    if isinstance(kind, tuple):
        return tuple(_input(emit, f"{name}.{at}", item, line, inputs) for at, item in enumerate(kind))
    if kind is None:
        raise RelayError(f"{quote('%' + name)} has no type. Add one, such as Tensor[(1, 3), float32].", line)
    if emit.unique(name) != name:
        raise RelayError(f"two parameters are named {quote(name)}. Rename one.", line)
    if len(kind.dims) > MAX_RANK:
        raise RelayError(f"{quote(name)} has over {MAX_RANK} axes, which is the limit.", line)
    dims = tuple(f"{name}_{axis}" if dim is None else dim for axis, dim in enumerate(kind.dims))
    try:
        inputs.append(Tensor(name, dtype_named(kind.dtype), dims))
    except ConversionError as error:
        raise RelayError(str(error), line) from None
    return inputs[-1]


def _outputs(emit: Emitter, result: Value) -> dict[str, Tensor]:
    """Flatten the result, and give its tensors their public names."""
    found = []
    pending = [result]
    steps = 0
    while pending:
        if (steps := steps + 1) > MAX_OUTPUTS:
            raise RelayError(f"its result has over {MAX_OUTPUTS:,} parts, which is the limit.")
        if isinstance(value := pending.pop(), tuple):
            pending += reversed(value)
        elif isinstance(value, Tensor):
            found.append(value)
        else:
            raise RelayError("@main must return tensors, and not a function or a dropout's mask.")
    if not found:
        raise RelayError("@main returns no tensor.")
    return {emit.unique("output" if len(found) == 1 else f"output_{at}"): x for at, x in enumerate(found)}


def _bind_weights(model: ir.Model, params: Mapping[Any, Any]) -> None:
    inputs = {name_of(value): value for value in model.graph.inputs}
    arrays = {}
    converted = []
    for key, given in params.items():
        if not isinstance(key, str):
            raise InputError("--params holds arrays without names. Save them with np.savez(path, **params).")
        name = _parameter_for(key, inputs)
        if name in arrays:
            raise InputError(f"--params gives {quote(name)} twice. Remove one.")
        array = np.asarray(given)
        value = inputs[name]
        assert value.dtype is not None
        wanted = value.dtype.numpy()
        if not fits(dims_of(value), array.shape) or (made := _converted(array, wanted)) is None:
            raise InputError(
                f"--params: {quote(key)} is {tensor_type(array.dtype, array.shape)}, and the model takes "
                f"{wanted}{describe(dims_of(value))}."
            )
        arrays[name] = made
        if array.dtype != wanted:
            converted.append(quote(name))
    make_constant(model.graph, arrays)
    if converted:
        add_notes(
            model,
            [f"Converted {count(len(converted), 'weight')} to the declared type: {listing(converted, 3)}."],
        )


def _parameter_for(key: str, inputs: Mapping[str, ir.Value]) -> str:
    """TVM prints `fc.weight` as `%fc_weight`, and `0.bias` as `%v0_bias`."""
    plain = "".join(letter if letter.isalnum() else "_" for letter in key.removeprefix("%"))
    for name in (key, key.removeprefix("%"), plain, f"v{plain}"):
        if name in inputs:
            return name
    raise InputError(
        f"--params: the model has no parameter {quote(key)}.{suggest(key, inputs) or ' Remove it.'}"
    )


def _converted(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """Return the array in `dtype`, or None if that would do more than round it."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biu" and not (is_float(array.dtype) and array.dtype.kind != "c"):
        return None
    with np.errstate(all="ignore"):
        made = array.astype(dtype)
    same = np.isfinite(made) == np.isfinite(array) if is_float(dtype) else made == array
    return made if same.all() else None
