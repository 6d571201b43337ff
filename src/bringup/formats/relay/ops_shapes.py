"""Operators that move elements, or make them."""

from __future__ import annotations  # Arguments are checked against the annotations' text.

import math
from dataclasses import replace

import numpy as np

from bringup.formats.emit import MAX_RANK, Emitter, Tensor, dtype_named
from bringup.formats.relay.operators import Ints, Pairs, Tensors, one_of, operator
from bringup.formats.relay.tree import RelayError

MAX_PARTS = 100_000
_END = 2**63 - 1


@operator("reshape")
def reshape(emit: Emitter, x: Tensor, *, newshape: Ints, allowzero: bool = False) -> Tensor:
    if allowzero and 0 in newshape:
        return emit("Reshape", x, emit.constant(newshape), allowzero=1)
    sizes = list(newshape) if min(newshape, default=0) >= -1 else _spelt_out(x, newshape)
    if len(sizes) > MAX_RANK:
        raise RelayError(f"newshape has over {MAX_RANK} axes, which is the limit.")
    y = emit("Reshape", x, emit.constant(sizes))
    known = [[dim for dim in tensor.dims if isinstance(dim, int)] for tensor in (x, y)]
    if (len(known[0]), len(known[1])) == (x.rank, y.rank) and math.prod(known[0]) != math.prod(known[1]):
        raise RelayError(f"{x} cannot take the shape {list(newshape)}.")
    return y


def _spelt_out(x: Tensor, newshape: Ints) -> list[int]:
    """Replace Relay's codes: -2 copies the remaining axes, -3 joins two, and -4 splits one."""
    sizes: list[int] = []
    codes = iter(newshape)
    at = 0

    def copied(axis: int) -> int:
        return 0 if axis == len(sizes) else x.size(axis)

    for code in codes:
        if code == -2:
            for axis in range(at, x.rank):
                sizes.append(copied(axis))
            at = x.rank
        elif code == -3:
            fixed = all(isinstance(dim, int) for dim in (x.dims[at], x.dims[at + 1]))
            sizes.append(x.size(at) * x.size(at + 1) if fixed else -1)
            at += 1
        elif code == -4:
            first = next(codes, 0)
            second = next(codes, 0)
            if isinstance(size := x.dims[at], int):
                first, second = (
                    size // second if first == -1 else first,
                    size // first if second == -1 else second,
                )
            if 0 in (first, second):
                raise RelayError("-4 in newshape needs two sizes after it.")
            sizes += [first, second]
        else:
            sizes.append(code or copied(at))
        at += 1
    return sizes


@operator("reshape_like")
def reshape_like(
    emit: Emitter,
    x: Tensor,
    like: Tensor,
    *,
    lhs_begin: int = 0,
    lhs_end: int | None = None,
    rhs_begin: int = 0,
    rhs_end: int | None = None,
) -> Tensor:
    axes = [(x, axis) for axis in range(x.rank)]
    axes[lhs_begin:lhs_end] = [(like, axis) for axis in range(like.rank)][rhs_begin:rhs_end]
    return reshape(emit, x, newshape=tuple(of.size(axis) for of, axis in axes), allowzero=True)


@operator("nn.batch_flatten")
def batch_flatten(emit: Emitter, x: Tensor) -> Tensor:
    return emit("Flatten", x, axis=1)


@operator("transpose")
def transpose(emit: Emitter, x: Tensor, *, axes: Ints | None = None) -> Tensor:
    order = [x.axis(axis) for axis in axes] if axes else list(reversed(range(x.rank)))
    if sorted(order) != list(range(x.rank)):
        raise RelayError(f"axes must name each axis of {x} once.")
    return emit("Transpose", x, perm=order) if order else emit("Identity", x)


@operator("layout_transform")
def layout_transform(emit: Emitter, x: Tensor, *, src_layout: str, dst_layout: str) -> Tensor:
    if not (src_layout.isalpha() and src_layout.isupper()) or sorted(src_layout) != sorted(dst_layout):
        raise RelayError("only layouts that put the same axes in another order are supported.")
    return transpose(emit, x, axes=tuple(map(src_layout.index, dst_layout)))


@operator("squeeze")
def squeeze(emit: Emitter, x: Tensor, *, axis: Ints | None = None) -> Tensor:
    axes = [one for one in range(x.rank) if x.size(one) == 1] if axis is None else sorted(map(x.axis, axis))
    return emit("Squeeze", x, emit.constant(axes)) if axes else emit("Identity", x)


@operator("expand_dims")
def expand_dims(emit: Emitter, x: Tensor, *, axis: int, num_newaxis: int = 1) -> Tensor:
    if not 0 <= num_newaxis <= MAX_RANK:
        raise RelayError(f"num_newaxis must be from 0 to {MAX_RANK}.")
    first = x.axis(axis, 1)
    axes = list(range(first, first + num_newaxis))
    return emit("Unsqueeze", x, emit.constant(axes)) if axes else emit("Identity", x)


@operator("concatenate")
def concatenate(emit: Emitter, parts: Tensors, *, axis: int = 0) -> Tensor:
    return emit("Concat", *parts, axis=parts[0].axis(axis))


@operator("stack")
def stack(emit: Emitter, parts: Tensors, *, axis: int = 0) -> Tensor:
    axes = emit.constant([parts[0].axis(axis, 1)])
    return concatenate(emit, tuple(emit("Unsqueeze", part, axes) for part in parts), axis=axis)


@operator("split")
def split(emit: Emitter, x: Tensor, *, indices_or_sections: Ints | int, axis: int = 0) -> Tensors:
    axis = x.axis(axis)
    cuts = indices_or_sections
    if isinstance(cuts, int):
        if not 1 <= cuts <= MAX_PARTS or (isinstance(size := x.dims[axis], int) and size % cuts):
            raise RelayError(
                f"axis {axis} of {x} cannot be cut into {cuts} equal parts (at most {MAX_PARTS:,})."
            )
        return tuple(emit.several("Split", cuts, x, axis=axis, num_outputs=cuts))
    sizes = np.diff([0, *cuts, x.size(axis)])
    if sizes.min() < 0:
        raise RelayError(f"its indices must rise, and lie within axis {axis} of {x}.")
    return tuple(emit.several("Split", len(sizes), x, emit.constant(sizes), axis=axis))


@operator("strided_slice")
def strided_slice(
    emit: Emitter,
    x: Tensor,
    *,
    begin: Ints,
    end: Ints,
    strides: Ints | None = None,
    axes: Ints | None = None,
    slice_mode: str = "end",
) -> Tensor:
    sized = one_of("slice_mode", slice_mode, {"end": False, "size": True})
    steps = [] if sized else list(strides or ())
    number = max(len(begin), len(end), len(steps))
    places = [x.axis(axis) for axis in (range(number) if axes is None else axes)]
    if len(places) != number:
        raise RelayError("axes, begin and end must have the same length.")
    steps += [1] * (number - len(steps))
    starts = [*begin, *(0 if step > 0 else -1 for step in steps[len(begin) :])]
    ends = [*end, *(_END if step > 0 else -_END for step in steps[len(end) :])]
    if sized:
        ends = [
            _END if size < 0 or start < 0 <= start + size else min(start + size, _END)
            for start, size in zip(starts, ends, strict=True)
        ]
    return emit("Slice", x, *(emit.constant(part) for part in (starts, ends, places, steps)))


@operator("take")
def take(
    emit: Emitter,
    x: Tensor,
    indices: Tensor,
    *,
    axis: int | None = None,
    batch_dims: int = 0,
    mode: str = "clip",
) -> Tensor:
    one_of("mode", mode, dict.fromkeys(("clip", "wrap", "fast")))
    if batch_dims or indices.dtype.kind not in "iu":
        raise RelayError("it needs whole numbers as indices, and batch_dims=0.")
    if axis is None:
        x = emit("Reshape", x, emit.constant([-1]))
        axis = 0
    axis, size = x.axis(axis), x.dims[axis]
    if indices.dtype not in (np.int32, np.int64):
        indices = emit.cast(indices, np.int64)
    known = indices.value
    inside = known is not None and isinstance(size, int) and bool(((known >= 0) & (known < size)).all())
    if mode != "fast" and not inside:

        def size_less(less: int) -> Tensor:
            if isinstance(size, int):
                return emit.constant(size - less, indices.dtype)
            return emit.cast(
                emit("Squeeze", emit("Sub", emit.size(x, axis), emit.constant(less))), indices.dtype
            )

        if mode == "wrap":
            indices = emit("Mod", indices, size_less(0))
        else:
            indices = emit("Clip", indices, emit.constant(0, indices.dtype), size_less(1))
    return emit("Gather", x, indices, axis=axis)


@operator("nn.pad")
def pad(
    emit: Emitter,
    x: Tensor,
    fill: Tensor | None = None,
    *,
    pad_width: Pairs,
    pad_value: float = 0,
    pad_mode: str = "constant",
) -> Tensor:
    """The value is an attribute up to TVM 0.7, and then an argument of any type."""
    one_of("pad_mode", pad_mode, dict.fromkeys(("constant", "edge", "reflect")))
    if len(pad_width) != x.rank or any(len(pair) != 2 for pair in pad_width) or (fill and fill.rank):
        raise RelayError(f"it needs a pair of widths for each axis of {x}, and a scalar to fill with.")
    if fill is None or fill.value is not None:
        fill = emit.constant(np.asarray(fill.value if fill else pad_value).astype(x.dtype), x.dtype)
    widths = emit.constant([pair[side] for side in (0, 1) for pair in pad_width])
    return emit("Pad", x, widths, emit.cast(fill, x.dtype), mode=pad_mode)


@operator("tile")
def tile(emit: Emitter, x: Tensor, *, reps: Ints) -> Tensor:
    if len(reps) > x.rank:
        x = expand_dims(emit, x, axis=0, num_newaxis=len(reps) - x.rank)
    return emit("Tile", x, emit.constant([1] * (x.rank - len(reps)) + list(reps)))


@operator("broadcast_to")
def broadcast_to(emit: Emitter, x: Tensor, *, shape: Ints, dtype: str = "") -> Tensor:
    y = emit("Expand", x, emit.constant(shape))
    if (
        y.rank != len(shape)
        or dtype not in ("", x.dtype.name)
        or any(isinstance(dim, int) and dim != size for dim, size in zip(y.dims, shape, strict=True))
    ):
        raise RelayError(f"{x} cannot be broadcast to {dtype}{list(shape[:MAX_RANK])}.")
    return y


@operator("full")
def full(emit: Emitter, fill: Tensor, *, shape: Ints, dtype: str = "") -> Tensor:
    return broadcast_to(emit, emit.cast(fill, dtype_named(dtype)) if dtype else fill, shape=shape)


def _filled(name: str, number: int) -> None:
    @operator(name)
    def shaped(emit: Emitter, *, shape: Ints, dtype: str) -> Tensor:
        return broadcast_to(emit, emit.constant(number, dtype_named(dtype)), shape=shape)

    @operator(f"{name}_like")
    def like(emit: Emitter, x: Tensor) -> Tensor:
        fixed = all(isinstance(dim, int) for dim in x.dims)
        shape = emit.constant(x.dims) if fixed else emit("Shape", x)
        return replace(emit("Expand", emit.constant(number, x.dtype), shape), dims=x.dims)


_filled("zeros", 0)
_filled("ones", 1)
