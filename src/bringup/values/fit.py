"""Fitting given tensors to a model's inputs: convert where only one reading exists, else refuse."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import onnx_ir as ir

from bringup.errors import InputError
from bringup.graph.shapes import Dims, describe, describe_type, dims_of, fits
from bringup.graph.walk import name_of, real_inputs
from bringup.text import count, listing, quote, suggest
from bringup.values.arrays import Array, Value, is_float, is_text, widen
from bringup.values.case import InputSet
from bringup.values.npz import Unreadable, readable
from bringup.values.raw import RawFile, read_raw
from bringup.values.read import RawInputs
from bringup.values.side_files import is_side_name
from bringup.values.stacked import stack_of, unstacked


def fit(
    raw: RawInputs, graph: ir.Graph, optional: Sequence[str] = (), raw_dims: Mapping[str, Dims] | None = None
) -> InputSet:
    """Return the sample as the graph takes it. Inputs named in `optional` may be left out.

    Raw files are read in the shapes of `raw_dims`.
    """
    with _named_in_errors(raw.label):
        given, notes = _gathered(raw, graph, optional, raw_dims or {})
        return _converted(raw.label, given, graph, notes)


def fit_each(
    raw: RawInputs, graph: ir.Graph, optional: Sequence[str], raw_dims: Mapping[str, Dims]
) -> Iterator[InputSet]:
    """As `fit`, for arrays that may hold several samples each."""
    with _named_in_errors(raw.label):
        given, notes = _gathered(raw, graph, optional, raw_dims)
        stacks = {}
        for value in real_inputs(graph):
            if (name := name_of(value)) in given and isinstance(value.type, ir.TensorType):
                array = _as_array(given[name], value)
                given[name] = given[name] if isinstance(given[name], np.ndarray) else array
                if stack := stack_of(array, dims_of(value), name):
                    stacks[name] = stack
                    notes.append(f"{quote(name)} holds samples along its first axis, and was split there.")
        samples = unstacked(given, stacks) if stacks else iter([given])
        for index, sample in enumerate(samples):
            yield _converted(f"{raw.label}[{index}]" if stacks else raw.label, sample, graph, notes[:])


@contextmanager
def _named_in_errors(label: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}: {error}") from None


def _gathered(
    raw: RawInputs, graph: ir.Graph, optional: Sequence[str], raw_dims: Mapping[str, Dims]
) -> tuple[dict[str, Value], list[str]]:
    """Return the values by their inputs' names, and the notes so far."""
    notes = list(raw.notes)
    given = {name: readable(value) for name, value in _by_name(raw, graph, notes).items()}
    inputs = real_inputs(graph)
    if missing := [quote(v.name) for v in inputs if v.name not in given and v.name not in optional]:
        raise InputError(f"there is no value for the input {listing(missing)}. Add it under that name.")
    for value in inputs:
        if isinstance(file := given.get(name := name_of(value)), RawFile):
            given[name] = read_raw(file, value, raw_dims.get(name), notes)
    return given, notes


def _converted(label: str, given: Mapping[str, Value], graph: ir.Graph, notes: list[str]) -> InputSet:
    inputs = (value for value in real_inputs(graph) if value.name in given)
    feeds = {name_of(value): _convert(given[name_of(value)], value, notes) for value in inputs}
    return InputSet(label, feeds, tuple(notes))


def _by_name(raw: RawInputs, graph: ir.Graph, notes: list[str]) -> dict[str, Value]:
    names = [name_of(value) for value in real_inputs(graph)]
    given = {key: value for key, value in raw.values.items() if isinstance(key, str) and key in names}
    rest = {key: value for key, value in raw.values.items() if key not in given}
    _gather_sequences(graph, rest, given)
    places = {key: place for key in rest if (place := _position(key)) is not None}
    if places:
        if (
            len(set(places.values())) < len(places)
            or any(place >= len(names) or names[place] in given for place in places.values())
            or (len(places) + len(given) < len(names) and not given)
        ):
            raise InputError(
                f"it has {count(len(places), 'unnamed array')}, and the model takes "
                f"{listing(map(quote, names)) or 'no input'}. Save them by name: numpy.savez(path, **inputs)."
            )
        for key, place in places.items():
            given[names[place]] = rest.pop(key)
            if isinstance(key, str) or (len(names) > 1 and raw.label != "inputs"):
                notes.append(f"Unnamed array {place} was taken as the input {quote(names[place])}.")
    missing = [name for name in names if name not in given]
    extras = {key for key in rest if is_side_name(str(key)) or not _is_numbers(rest[key])}
    candidates = [key for key in rest if key not in extras] or list(rest)
    for key in map(str, list(rest)):
        if key in graph.initializers:
            raise InputError(f"{quote(key)} is a weight of the model, and cannot be fed. Leave it out.")
        # With one input, or names that differ only in case and punctuation, there is one reading.
        is_only = candidates == [key] and not any(
            plain_name(str(one)) in map(plain_name, missing) for one in rest
        )
        near = [
            name for name in missing if plain_name(name) == plain_name(key) or (is_only and len(names) == 1)
        ]
        if not near and len(missing) == 1 and list(rest) == [key] and _is_misspelling(key, missing[0], names):
            near = missing[:]
        if len(near) == 1:
            given[near[0]] = rest[key]
            missing.remove(near[0])
            notes.append(f"The array {quote(key)} was taken as the input {quote(near[0])}.")
            del rest[key]
    if rest and missing:
        key = next((str(key) for key in rest if suggest(str(key), missing)), str(next(iter(rest))))
        raise InputError(
            f"the model has no input {quote(key)}.{suggest(key, missing)} "
            f"It takes {listing(map(quote, names))}."
        )
    if rest:
        notes.append(f"Ignored {listing(quote(str(key)) for key in rest)}: the model has no such input.")
    return given


def _is_numbers(value: Value) -> bool:
    is_words = isinstance(value, str) or (isinstance(value, np.ndarray) and is_text(value.dtype))
    return not is_words and not isinstance(value, Unreadable)


def _gather_sequences(graph: ir.Graph, rest: dict[str | int, Value], given: dict[str, Value]) -> None:
    for value in real_inputs(graph):
        if value.name in given:
            continue
        while isinstance(value.type, ir.SequenceType):
            key = f"{value.name}[{len(given.get(name_of(value), ()))}]"
            if key not in rest:
                break
            given.setdefault(name_of(value), []).append(readable(rest.pop(key)))


def _position(key: str | int) -> int | None:
    if isinstance(key, int):
        return key
    return int(key[4:]) if re.fullmatch(r"arr_\d{1,9}", key) else None


def plain_name(name: str) -> str:
    """Return a name without the case and punctuation that files and frameworks change."""
    # Between digits punctuation counts: `x.1.1` is not `x.11`.
    spaced = re.sub(r"(?<=\d)[\W_]+(?=\d)", " ", name.removesuffix(":0").casefold().replace(" ", "_"))
    return re.sub(r"[^\w ]|_", "", spaced)


def _is_misspelling(key: str, name: str, names: Sequence[str]) -> bool:
    """Say whether a key is a slip for this name and no other. `input_2` is no slip for `input_1`."""
    close = difflib.get_close_matches(key, names, cutoff=0.85)
    return close == [name] and re.findall(r"\d+", key) == re.findall(r"\d+", name)


def _convert(given: Value, declared: ir.Value, notes: list[str]) -> Value:
    if declared.dtype is None or (given is None and isinstance(declared.type, ir.OptionalType)):
        return given
    if isinstance(declared.type, ir.SequenceType):
        if not isinstance(given, list | tuple):
            given = _as_array(given, declared)
            if not given.ndim:
                raise InputError(f"{quote(declared.name)} is a sequence. Give a list of arrays.")
            notes.append(f"{quote(declared.name)} is a sequence; its array was split along the first axis.")
        return [_as_dtype(_as_array(item, declared), declared, notes) for item in given]
    array = _as_dtype(_as_array(given, declared), declared, notes)
    array = _as_shape(array, dims_of(declared), name_of(declared), notes)
    # A mapped file may be overwritten while the sample is held.
    return np.array(array, order="C", copy=True if isinstance(given, np.memmap) else None)


def _as_array(given: Value, declared: ir.Value) -> Array:
    if str(getattr(given, "dtype", "")) == "torch.bfloat16":  # torch cannot hand that type to numpy.
        return _as_array(given.float(), declared).astype(ml_dtypes.bfloat16)
    try:
        return np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (ValueError, TypeError) as error:
        raise InputError(f"{quote(declared.name)} is not a tensor ({error}). Give a numpy array.") from error


def _as_dtype(array: Array, declared: ir.Value, notes: list[str]) -> Array:
    assert declared.dtype is not None
    name = quote(declared.name)
    wanted = declared.dtype.numpy()
    if is_text(wanted) and is_text(array.dtype):
        return _as_strings(array, name)
    if array.dtype.kind == "O":
        odd = next((item for item in array.flat if not isinstance(item, int | float)), array)
        shown = (
            f"the text {quote(odd)}"
            if isinstance(odd, str)
            else "null"
            if odd is None
            else type(odd).__name__
        )
        raise InputError(f"{name} holds something other than numbers ({shown}). Give {wanted} values.")
    if array.dtype == wanted:
        return array
    raw = array.dtype.kind == "V" and array.dtype.isbuiltin != 2
    if raw and not array.dtype.names and wanted.isbuiltin == 2 and array.itemsize == wanted.itemsize:
        return array.view(wanted)
    if (
        raw
        or is_text(wanted)
        or is_text(array.dtype)
        or (array.dtype.kind in "mMc" and array.dtype.kind != wanted.kind)
    ):
        held = "text" if is_text(array.dtype) else array.dtype
        raise InputError(f"{name} is {held}, and the model takes {describe_type(declared.type)}. Convert it.")
    with np.errstate(all="ignore"):
        converted = array.astype(wanted)
        if is_float(wanted):
            lost = np.isfinite(widen(array)) != np.isfinite(widen(converted))
            if wanted.itemsize == 1:  # The narrowest types saturate, with no infinity to show for it.
                lost |= np.isfinite(widen(array)) & (abs(widen(array)) > float(ml_dtypes.finfo(wanted).max))  # type: ignore[no-untyped-call]
        else:
            lost = (converted.astype(array.dtype) != array) | (widen(converted) != widen(array))
    if lost.any():
        raise InputError(
            f"{name} is {array.dtype} and holds {array[lost].flat[0]}, which the model's {wanted} "
            "cannot hold. Check that it is the right array, and convert it yourself."
        )
    if array.dtype.name != wanted.name:  # Otherwise only the byte order changed.
        notes.append(f"{name} was converted from {array.dtype.name} to {wanted}.")
    return converted


def _as_strings(array: Array, name: str) -> Array:
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
    except UnicodeDecodeError:
        raise InputError(f"{name} holds bytes that are not UTF-8. Save it as text.") from None
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"{name} holds something other than strings. Give strings only.")
    return np.array(items, object).reshape(array.shape)


def _as_shape(array: Array, dims: Dims | None, name: str, notes: list[str]) -> Array:
    if dims is None or fits(dims, array.shape):
        return array
    if fits(dims, (1, *array.shape)):
        notes.append(f"{quote(name)} had no batch axis; one of size 1 was added.")
        return array[np.newaxis]
    if not dims and array.size == 1:
        notes.append(f"{quote(name)} was read as a scalar.")
        return array.reshape(())
    permuted = array.ndim > 2 and any(
        fits(dims, np.moveaxis(array, *move).shape) for move in ((-1, 1), (1, -1))
    )
    raise InputError(
        f"{quote(name)} has the shape {list(array.shape)}, and the model takes {describe(dims)}. "
        + (
            "Its channels seem to be on another axis; transpose it."
            if permuted
            else "Save it in that shape, or stack such samples along a new first axis."
        )
    )
