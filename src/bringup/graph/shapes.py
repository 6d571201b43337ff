"""Types and shapes of values: as declared, and as ONNX can infer them."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral

import onnx
import onnx_ir as ir

from bringup.errors import InputError
from bringup.graph.collector import collector_paused
from bringup.graph.copy import copy_model
from bringup.graph.corrected_inference import STAND_IN, has_suspects, infer_corrected
from bringup.graph.external import placeholder
from bringup.graph.protos import all_bodies, is_foreign, to_proto
from bringup.graph.walk import name_of, real_inputs
from bringup.text import listing, printable, quote, shorten, suggest

Dim = int | str | None  # A size, a symbol, or unknown.
Dims = tuple[Dim, ...]


@dataclass(frozen=True)
class Inferred:
    type: ir.TypeProtocol | None  # None for maps, which onnx-ir cannot describe.
    dims: Dims | None

    @property
    def dtype(self) -> ir.DataType | None:
        """The element type of a plain tensor; None for anything else."""
        return self.type.dtype if isinstance(self.type, ir.TensorType) else None


def dims_of(value: ir.Value) -> Dims | None:
    """Return the declared shape, or None for an unknown rank. Some exporters write unknown as -1."""
    return _dims(value.shape)


def _dims(shape: ir.Shape | None) -> Dims | None:
    if shape is None:
        return None
    raw = (dim if isinstance(dim, int) else dim.value for dim in shape)
    return tuple(None if dim in ("", "?") or (isinstance(dim, int) and dim < 0) else dim for dim in raw)


def set_dims(value: ir.Value, dims: Sequence[Dim] | None) -> None:
    """State a value's shape. What its axes stand for, such as DATA_BATCH, stays while its rank does."""
    old = value.shape
    is_same_rank = old is not None and dims is not None and len(old) == len(dims)
    denotations = [old.get_denotation(axis) for axis in range(len(old))] if old and is_same_rank else None
    value.shape = None if dims is None else ir.Shape(dims, denotations)


def is_static(dims: Dims | None) -> bool:
    return dims is not None and all(isinstance(dim, int) for dim in dims)


def volume(dims: Dims | None) -> int | None:
    """Return the number of elements, if every dimension is fixed."""
    if dims is None or not is_static(dims):
        return None
    return math.prod(dim for dim in dims if isinstance(dim, int))


def fits(dims: Dims | None, shape: Sequence[int]) -> bool:
    if dims is None:
        return True
    return len(dims) == len(shape) and all(
        not isinstance(dim, int) or dim == size for dim, size in zip(dims, shape, strict=True)
    )


def describe(dims: Dims | None) -> str:
    return "[...]" if dims is None else f"[{','.join('?' if dim is None else str(dim) for dim in dims)}]"


def describe_type(kind: ir.TypeProtocol | None) -> str:
    """Name a type as numpy users know it: `float32`, `sequence(int64)`, or `?`."""
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        outer = "sequence" if isinstance(kind, ir.SequenceType) else "optional"
        return f"{outer}({describe_type(kind.elem_type)})"
    if kind is None or kind.dtype is None or kind.dtype == ir.DataType.UNDEFINED:
        return "?"
    return "string" if kind.dtype == ir.DataType.STRING else kind.dtype.numpy().name


@collector_paused()
def infer(model: ir.Model, inputs: Mapping[str, Dims] | None = None) -> dict[str, Inferred]:
    """Infer the type and shape of values by name, with `inputs` in place of the declared shapes.

    Shapes that the file states for computed values are ignored: one stale entry stops inference.
    Sizes are those of a run, where ONNX infers others.
    """
    proto = _without_shapes(model, inputs)
    with suppress(Exception):  # Best effort: whether the model is valid is for the reference to say.
        proto = infer_corrected(proto)
    return _collect(proto)


@collector_paused()
def contradiction(model: ir.Model) -> str | None:
    """Return ONNX's complaint about the types and shapes that follow from the inputs, if it has one."""
    proto = _without_shapes(model, None)
    try:
        if has_suspects(proto):
            infer_corrected(proto)
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True, data_prop=True)
    except Exception as error:  # Besides InferenceError, C++ lets several kinds through.
        first = re.sub(r"\[\w+Error\] |Inference error\(s\): ", "", str(error)).strip().partition("\n")[0]
        return shorten(printable(first), 300)
    return None


def to_type_proto(known: Inferred) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(int(known.dtype or 0), known.dims)


def from_type_proto(kind: onnx.TypeProto) -> Inferred | None:
    if is_foreign(kind):
        return Inferred(None, None)
    try:
        found = ir.serde.deserialize_type_proto_for_type(kind)
        return Inferred(found, _dims(ir.serde.deserialize_type_proto_for_shape(kind))) if found else None
    except ir.serde.SerdeError:  # Inference passes on any number that a Cast names as a type.
        return None


def _without_shapes(model: ir.Model, inputs: Mapping[str, Dims] | None) -> onnx.ModelProto:
    light = copy_model(model, placeholder)
    for value in light.graph.inputs:
        dims = (inputs or {}).get(name_of(value), dims_of(value))
        value.shape = None if dims is None else ir.Shape(dims)
    for node in light.graph:
        for value in node.outputs:
            value.shape = None
    return to_proto(light)


def _collect(proto: onnx.ModelProto) -> dict[str, Inferred]:
    found = {}
    for body in reversed(list(all_bodies(proto))):
        if isinstance(body, onnx.FunctionProto):
            continue
        for tensor in body.initializer:
            found[tensor.name] = Inferred(ir.TensorType(ir.DataType(tensor.data_type)), tuple(tensor.dims))
        for info in (*body.value_info, *body.output, *body.input):
            if not info.name.startswith(STAND_IN) and (entry := from_type_proto(info.type)):
                found[info.name] = entry
    return found


def is_well_typed(model: ir.Model) -> bool:
    """Say whether ONNX's strict inference finds no contradiction. Runtimes let some through."""
    try:
        proto = to_proto(copy_model(model, placeholder))
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except Exception:
        return False
    return True


def sizes_given(
    model: ir.Model, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """Check `--dim` and `--shape` against the model's inputs, and return the size that each symbol gets."""
    for size in (*dims.values(), *(size for shape in shapes.values() for size in shape)):
        if not isinstance(size, Integral) or not 0 <= int(size) < 2**63:
            raise InputError(f"A size must be a whole number, zero or more, not {size!r}.")
    declared = {name_of(value): dims_of(value) for value in real_inputs(model.graph)}
    symbols = list(dict.fromkeys(d for shape in declared.values() for d in shape or () if isinstance(d, str)))
    for given, known, noun in ((dims, symbols, "named dimension"), (shapes, list(declared), "input")):
        if unknown := [name for name in given if name not in known]:
            raise InputError(
                f"The model has no {noun} {quote(unknown[0])}.{suggest(unknown[0], known)} "
                f"It has {listing(map(quote, known)) or 'none with a name; use --shape INPUT=1,16'}."
            )
    sizes = {name: int(size) for name, size in dims.items()}
    for name, shape in shapes.items():
        if not fits(declared[name], shape):
            raise InputError(f"The input {quote(name)} takes {describe(declared[name])}, not {list(shape)}.")
        for dim, size in zip(declared[name] or (), shape, strict=False):
            if isinstance(dim, str) and sizes.setdefault(dim, int(size)) != size:
                raise InputError(
                    f"The dimension {quote(dim)} is given as {sizes[dim]} and as {size}. Give one."
                )
    return sizes
