"""Elementwise operators, reductions and matrix products."""

from __future__ import annotations  # Arguments are checked against the annotations' text.

import numpy as np
from onnx import helper

from bringup.formats.emit import Emitter, Tensor, differ, dtype_named
from bringup.formats.relay.operators import Ints, operator
from bringup.formats.relay.tree import RelayError

_UNARY = {
    **{name: name.title() for name in "abs ceil floor exp log sqrt erf sigmoid tanh sign sin cos".split()},
    "negative": "Neg",
    "logical_not": "Not",
    "nn.relu": "Relu",
    "copy": "Identity",
    "annotation.stop_fusion": "Identity",
}
_BINARY = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "logical_and": "And",
    "logical_or": "Or",
}
_REDUCTIONS = {name: f"Reduce{name.title()}" for name in ("sum", "mean", "max", "min", "prod")}


def _unary(name: str, op: str) -> None:
    @operator(name)
    def convert(emit: Emitter, x: Tensor) -> Tensor:
        return emit(op, x)


def _binary(name: str, op: str) -> None:
    @operator(name)
    def convert(emit: Emitter, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype != b.dtype:
            raise RelayError(f"its arguments are {a} and {b}. Cast one of them.")
        return emit(op, a, b)


def _axes(x: Tensor, axis: Ints | None, exclude: bool) -> list[int]:
    if axis is None:
        return list(range(x.rank))
    named = {x.axis(one) for one in axis}
    if not named and not exclude:
        raise RelayError("axis=[] means different things in different versions of TVM. Name the axes.")
    return [one for one in range(x.rank) if (one in named) != exclude]


def _reduction(name: str, op: str) -> None:
    @operator(name)
    def convert(
        emit: Emitter, x: Tensor, *, axis: Ints | None = None, keepdims: bool = False, exclude: bool = False
    ) -> Tensor:
        axes = _axes(x, axis, exclude)
        return emit(op, x, emit.constant(axes), keepdims=int(keepdims)) if axes else emit("Identity", x)


def _search(name: str, op: str) -> None:
    @operator(name)
    def convert(
        emit: Emitter,
        x: Tensor,
        *,
        axis: Ints | None = None,
        keepdims: bool = False,
        exclude: bool = False,
        select_last_index: bool = False,
    ) -> Tensor:
        axes = _axes(x, axis, exclude)
        last = int(select_last_index)
        if len(axes) == 1:
            return emit.cast(
                emit(op, x, axis=axes[0], keepdims=int(keepdims), select_last_index=last), np.int32
            )
        # Over several axes, the result is a place in those axes flattened.
        kept = [one for one in range(x.rank) if one not in axes]
        flat = emit("Reshape", emit.transpose(x, kept + axes), emit.constant([0] * len(kept) + [-1]))
        found = emit.cast(emit(op, flat, axis=-1, keepdims=0, select_last_index=last), np.int32)
        return emit("Unsqueeze", found, emit.constant(axes)) if keepdims and axes else found


def _softmax(name: str, op: str) -> None:
    @operator(name)
    def convert(emit: Emitter, x: Tensor, *, axis: int = -1) -> Tensor:
        return emit(op, x, axis=x.axis(axis))


for _define, _table in (
    (_unary, _UNARY),
    (_binary, _BINARY),
    (_reduction, _REDUCTIONS),
    (_search, {"argmax": "ArgMax", "argmin": "ArgMin"}),
    (_softmax, {"nn.softmax": "Softmax", "nn.log_softmax": "LogSoftmax"}),
):
    for _name, _op in _table.items():
        _define(_name, _op)


@operator("rsqrt")
def rsqrt(emit: Emitter, x: Tensor) -> Tensor:
    return emit("Reciprocal", emit("Sqrt", x))


@operator("not_equal")
def not_equal(emit: Emitter, a: Tensor, b: Tensor) -> Tensor:
    return emit("Not", emit("Equal", a, b))


@operator("where")
def where(emit: Emitter, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return emit("Where", emit.cast(condition, np.bool_), a, b)


@operator("clip")
def clip(emit: Emitter, x: Tensor, *, a_min: float, a_max: float) -> Tensor:
    if x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        a_min, a_max = (min(max(bound, limits.min), limits.max) for bound in (a_min, a_max))
    return emit("Clip", x, emit.constant(a_min, x.dtype), emit.constant(a_max, x.dtype))


@operator("cast")
def cast(emit: Emitter, x: Tensor, *, dtype: str) -> Tensor:
    return emit("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype_named(dtype)))


@operator("cast_like")
def cast_like(emit: Emitter, x: Tensor, like: Tensor) -> Tensor:
    return cast(emit, x, dtype=like.dtype.name)


@operator("variance")
def variance(
    emit: Emitter,
    x: Tensor,
    mean: Tensor,
    *,
    axis: Ints | None = None,
    keepdims: bool = False,
    exclude: bool = False,
    unbiased: bool = False,
) -> Tensor:
    axes = _axes(x, axis, exclude)
    centred = emit("Sub", x, mean)
    squares = emit("Mul", centred, centred)
    result = emit("ReduceMean", squares, emit.constant(axes), keepdims=int(keepdims), noop_with_empty_axes=1)
    if not unbiased:
        return result
    number = np.prod([float(x.size(one)) for one in axes])
    return emit("Mul", result, emit.constant(number / (number - 1), x.dtype))


def widened(emit: Emitter, out_dtype: str, *operands: Tensor) -> list[Tensor]:
    """Relay multiplies and sums in `out_dtype`, so the operands are cast and not the result."""
    return [emit.cast(x, dtype_named(out_dtype)) if out_dtype not in ("", "void") else x for x in operands]


@operator("nn.matmul")
def matmul(
    emit: Emitter,
    a: Tensor,
    b: Tensor,
    *,
    units: int | None = None,
    out_dtype: str = "",
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    if a.rank < 1 + transpose_a or b.rank < 2:
        raise RelayError(f"it cannot multiply {a} by {b}.")
    a, b = (
        emit.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if flip else x
        for x, flip in zip(widened(emit, out_dtype, a, b), (transpose_a, transpose_b), strict=True)
    )
    if differ(units, b.dims[-1]):
        raise RelayError(f"units={units}, but the weight has {b.dims[-1]}.")
    return emit("MatMul", a, b)


@operator("nn.dense")
def dense(
    emit: Emitter, x: Tensor, weight: Tensor, *, units: int | None = None, out_dtype: str = ""
) -> Tensor:
    if weight.rank != 2:
        raise RelayError(f"its weight must be a matrix, not {weight}.")
    return matmul(emit, x, weight, units=units, out_dtype=out_dtype, transpose_b=True)


@operator("nn.batch_matmul")
def batch_matmul(
    emit: Emitter,
    a: Tensor,
    b: Tensor,
    *,
    out_dtype: str = "",
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Tensor:
    if (a.rank, b.rank) != (3, 3):
        raise RelayError(f"its arguments must have three axes, and are {a} and {b}.")
    return matmul(emit, a, b, out_dtype=out_dtype, transpose_a=transpose_a, transpose_b=transpose_b)
