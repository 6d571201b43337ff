"""Convolution, pooling and upsampling, in any order of axes."""

from __future__ import annotations  # Arguments are checked against the annotations' text.

from typing import Any

import numpy as np

from bringup.formats.emit import Emitter, Tensor, differ
from bringup.formats.relay.operators import Ints, one_of, operator
from bringup.formats.relay.ops_math import widened
from bringup.formats.relay.tree import RelayError


def _each(name: str, values: Ints, rank: int) -> list[int]:
    if len(values) not in (1, rank) or min(values) < 1:
        raise RelayError(f"{name} must be {rank} numbers above zero, not {list(values[:8])}.")
    return list(values) * (rank // len(values))


def _window(rank: int, strides: Ints, dilation: Ints, padding: Ints) -> dict[str, Any]:
    if len(padding) not in (1, rank, 2 * rank) or min(padding) < 0:
        raise RelayError(f"padding must be 1, {rank} or {2 * rank} sizes, not {list(padding[:8])}.")
    window = {"strides": _each("strides", strides, rank), "pads": list(padding) * (2 * rank // len(padding))}
    dilations = _each("dilation", dilation, rank)
    return window | ({"dilations": dilations} if max(dilations) > 1 else {})


def _restored(emit: Emitter, y: Tensor, usual: str, layout: str) -> Tensor:
    if 0 in y.dims[2:]:
        raise RelayError("its window is larger than its padded input.")
    if sorted(layout) != sorted(usual):
        raise RelayError(f"out_layout must be an order of {usual}.")
    return emit.relayout(y, usual, layout)


def _check_weight(
    x: Tensor, w: Tensor, takes: object, gives: object, channels: int | None, kernel: Ints | None
) -> None:
    if differ(x.dims[1], takes):
        raise RelayError(f"its input has {x.dims[1]} channels, and its weight takes {takes}.")
    if differ(channels, gives):
        raise RelayError(f"channels={channels}, but its weight gives {gives}.")
    if kernel and any(map(differ, _each("kernel_size", kernel, w.rank - 2), w.dims[2:])):
        raise RelayError(f"kernel_size={list(kernel)}, but its weight is {w}.")


def _convolution(space: str) -> None:
    rank = len(space)
    usual = f"NC{space}"

    @operator(f"nn.conv{rank}d")
    def convert(
        emit: Emitter,
        x: Tensor,
        w: Tensor,
        *,
        strides: Ints = (1,),
        padding: Ints = (0,),
        dilation: Ints = (1,),
        groups: int = 1,
        channels: int | None = None,
        kernel_size: Ints | None = None,
        data_layout: str = usual,
        kernel_layout: str = f"OI{space}",
        out_layout: str = "",
        out_dtype: str = "",
    ) -> Tensor:
        x, w = widened(emit, out_dtype, x, w)
        x = emit.relayout(x, data_layout, usual)
        w = emit.relayout(w, kernel_layout, f"OI{space}")
        if 1 < groups == x.dims[1] == w.dims[0] and w.dims[1] != 1:  # Depthwise, as (channels, multiplier).
            w = emit("Reshape", w, emit.constant([-1, 1] + [0] * rank))
        if groups < 1 or (groups > 1 and w.size(0) % groups):
            raise RelayError(f"groups={groups} does not divide the {w.dims[0]} channels of its result.")
        takes = w.dims[1] * groups if isinstance(w.dims[1], int) else None
        _check_weight(x, w, takes, w.dims[0], channels, kernel_size)
        y = emit("Conv", x, w, group=groups, **_window(rank, strides, dilation, padding))
        return _restored(emit, y, usual, out_layout or data_layout)


@operator("nn.conv2d_transpose")
def conv2d_transpose(
    emit: Emitter,
    x: Tensor,
    w: Tensor,
    *,
    strides: Ints = (1,),
    padding: Ints = (0,),
    output_padding: Ints = (0, 0),
    dilation: Ints = (1,),
    groups: int = 1,
    channels: int | None = None,
    kernel_size: Ints | None = None,
    data_layout: str = "NCHW",
    kernel_layout: str = "IOHW",
    out_layout: str = "",
    out_dtype: str = "",
) -> Tensor:
    if kernel_layout == "OIHW":
        raise RelayError('TVM 0.9 changed what kernel_layout="OIHW" means here. Use "IOHW".')
    x, w = widened(emit, out_dtype, x, w)
    x = emit.relayout(x, data_layout, "NCHW")
    w = emit.relayout(w, kernel_layout, "IOHW")
    _check_weight(x, w, w.dims[0], w.size(1) * groups, channels, kernel_size)
    window = _window(2, strides, dilation, padding)
    y = emit("ConvTranspose", x, w, group=groups, output_padding=list(output_padding), **window)
    return _restored(emit, y, "NCHW", out_layout or data_layout)


def _pooling(space: str, kind: str, op: str) -> None:
    rank = len(space)
    usual = f"NC{space}"

    @operator(f"nn.{kind}_pool{rank}d")
    def pool(
        emit: Emitter,
        x: Tensor,
        *,
        pool_size: Ints,
        strides: Ints = (1,),
        dilation: Ints = (1,),
        padding: Ints = (0,),
        layout: str = usual,
        out_layout: str = "",
        ceil_mode: bool = False,
        count_include_pad: bool | None = None,
    ) -> Tensor:
        if kind == "max" and count_include_pad is not None:
            raise RelayError("it has no attribute 'count_include_pad'.")
        x = emit.relayout(x, layout, usual)
        window = _window(rank, strides, dilation, padding) | {
            "kernel_shape": _each("pool_size", pool_size, rank)
        }
        if ceil_mode:
            _check_last_window(x, window)
        extra = {"count_include_pad": 1} if count_include_pad else {}
        y = emit(op, x, ceil_mode=int(ceil_mode), **window, **extra)
        return _restored(emit, y, usual, out_layout or layout)

    @operator(f"nn.adaptive_{kind}_pool{rank}d")
    def adaptive(
        emit: Emitter,
        x: Tensor,
        *,
        output_size: Ints | None = None,
        layout: str = usual,
        out_layout: str = "",
    ) -> Tensor:
        x = emit.relayout(x, layout, usual)
        sizes = _each("output_size", output_size, rank) if output_size else None
        y = _adaptive(emit, op, x, sizes) if sizes else emit("Identity", x)
        return _restored(emit, y, usual, out_layout or layout)

    if rank == 2:

        @operator(f"nn.global_{kind}_pool2d")
        def whole(emit: Emitter, x: Tensor, *, layout: str = usual, out_layout: str = "") -> Tensor:
            return adaptive(emit, x, output_size=(1,), layout=layout, out_layout=out_layout)


def _check_last_window(x: Tensor, window: dict[str, Any]) -> None:
    """ONNX drops a last window that starts past the input, where TVM keeps it with no element in it."""
    rank = x.rank - 2
    for axis, (kernel, stride) in enumerate(zip(window["kernel_shape"], window["strides"], strict=True)):
        reach = (kernel - 1) * window.get("dilations", [1] * rank)[axis] + 1
        before, after = window["pads"][axis::rank]
        if after + stride > reach:
            size = x.size(2 + axis)
            if -((reach - size - before - after) // stride) * stride >= size + before:
                raise RelayError("with ceil_mode, its last window holds only padding. Turn ceil_mode off.")


def _adaptive(emit: Emitter, op: str, x: Tensor, sizes: list[int]) -> Tensor:
    if max(sizes) == 1:
        return emit(f"Global{op}", x)
    given = [x.size(2 + axis) for axis in range(len(sizes))]
    if not any(size % wanted for size, wanted in zip(given, sizes, strict=True)):
        kernel = [size // wanted for size, wanted in zip(given, sizes, strict=True)]
        return emit(op, x, kernel_shape=kernel, strides=kernel)
    for axis, (size, wanted) in enumerate(zip(given, sizes, strict=True), 2):  # The windows are uneven.
        if wanted > 4096:
            raise RelayError(f"output_size {wanted} is over 4,096, the limit for uneven windows.")
        axes = emit.constant([axis])
        parts = []
        for at in range(wanted):
            start = emit.constant([at * size // wanted])
            end = emit.constant([-(-(at + 1) * size // wanted)])
            parts.append(
                emit(
                    "ReduceMax" if op == "MaxPool" else "ReduceMean", emit("Slice", x, start, end, axes), axes
                )
            )
        x = emit("Concat", *parts, axis=axis)
    return x


for _space in ("W", "HW", "DHW"):
    _convolution(_space)
    _pooling(_space, "max", "MaxPool")
    _pooling(_space, "avg", "AveragePool")


@operator("nn.upsampling")
def upsampling(
    emit: Emitter,
    x: Tensor,
    *,
    scale_h: float = 1,
    scale_w: float = 1,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Tensor:
    mode = one_of("method", method, {"nearest_neighbor": "nearest", "bilinear": "linear"})
    if scale_h % 1 or scale_w % 1 or min(scale_h, scale_w) < 1 or (align_corners and mode == "nearest"):
        raise RelayError("only whole scales are supported, and align_corners only with bilinear.")
    y = emit(
        "Resize",
        emit.relayout(x, layout, "NCHW"),
        None,
        emit.constant([1, 1, scale_h, scale_w], np.float32),
        mode=mode,
        nearest_mode="floor",
        coordinate_transformation_mode="align_corners" if align_corners else "asymmetric",
    )
    return _restored(emit, y, "NCHW", layout)
