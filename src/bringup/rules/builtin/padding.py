"""Padding without Pad, and convolution without padding."""

import numpy as np
import onnx_ir as ir

from bringup.rules.builder import END, Builder
from bringup.rules.draft import RuleDeclinedError
from bringup.rules.match import Match
from bringup.rules.rule import rule
from bringup.rules.windows import spatial_pads, windows_of


def _cropped(m: Match, op: Builder) -> tuple[ir.Value, list[tuple[int, int, int]]]:
    """Apply the negative pads, which come first. Return each axis that grows, and by how much at each end."""
    x = m["data"]
    rank = m.rank("data")
    pads = m.attribute("pads")
    axes = [axis % rank for axis in m.attribute("axes") or range(rank)]
    growing = []
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if isinstance(size := m.dims("data")[axis], int) and size + min(before, 0) + min(after, 0) <= 0:
            raise RuleDeclinedError("nothing is left of one of its axes")
        x = op.slice(x, axis, max(-before, 0), after if after < 0 else END)
        growing += [(axis, max(before, 0), max(after, 0))] if max(before, after) > 0 else []
    return x, growing


@rule("Pad", when=lambda m: m.attribute("mode") != "constant")
def pad_to_gather(m: Match, op: Builder) -> ir.Value:
    """A Pad that wraps, reflects or repeats the edge becomes a Gather on each axis."""
    (x, growing) = _cropped(m, op)
    mode = m.attribute("mode")
    for axis, before, after in growing:
        if isinstance(size := m.dims(x)[axis], int):
            x = op.Gather(x, np.pad(np.arange(size, dtype=np.int64), (before, after), mode), axis=axis)
            continue
        length = op.Gather(op.Shape(x), np.int64(axis))
        places = op.Range(-before, op.Add(length, after), 1)
        last = op.Sub(length, 1)
        if mode == "wrap":
            places = op.Mod(op.Add(places, op.Mul(length, before)), length)
        elif mode == "reflect":
            places = op.Sub(last, op.Abs(op.Sub(last, op.Abs(places))))
        else:
            places = op.Where(op.Less(places, 0), 0, op.Where(op.Less(places, length), places, last))
        x = op.Gather(x, places, axis=axis)
    return x


@rule("Pad", when=lambda m: m.attribute("mode") == "constant")
def constant_pad_to_concat(m: Match, op: Builder) -> ir.Value:
    """A Pad with a constant becomes Slice and Concat."""
    (x, growing) = _cropped(m, op)
    dtype = m.dtype("data")
    if dtype == ir.DataType.STRING:
        raise RuleDeclinedError("it pads strings")
    given = m.get("constant_value")
    fill = op.constant(m.attribute("value") if m.opset < 11 else 0, dtype) if given is None else given

    def block(axis: int, length: int) -> list[ir.Value]:
        dims = [length if at == axis else dim for at, dim in enumerate(m.dims(x))]
        if all(isinstance(dim, int) for dim in dims):
            return [op.Expand(fill, dims)] if length else []
        here = (np.arange(len(dims)) == axis).astype(np.int64)
        return [op.Expand(fill, op.Add(op.Mul(op.Shape(x), 1 - here), length * here))] if length else []

    for axis, before, after in growing:
        x = op.Concat(*block(axis, before), x, *block(axis, after), axis=axis)
    return x


@rule("Conv")
def conv_to_padded_conv(m: Match, op: Builder) -> ir.Value | None:
    """A Conv's padding becomes a Pad before it."""
    if not any(pads := spatial_pads(windows_of(m))):
        return None
    kept = [entry for name, entry in m.node.attributes.items() if name not in ("pads", "auto_pad")]
    return op.add("Conv", [op.Pad(m["X"], pads=pads), *m.inputs[1:]], kept)[0]


@rule("ConvTranspose", when=lambda m: m.attribute("auto_pad") == "NOTSET" and not m.attribute("output_shape"))
def conv_transpose_to_cropped(m: Match, op: Builder) -> ir.Value | None:
    """A ConvTranspose's pads and output_padding become a Pad and a Slice after it."""
    rank = m.rank("W") - 2
    pads = m.attribute("pads") or [0, 0] * rank
    extra = m.attribute("output_padding") or [0] * rank
    if not any(pads) and not any(extra):
        return None
    kept = [entry for name, entry in m.node.attributes.items() if name not in ("pads", "output_padding")]
    y = op.add("ConvTranspose", [m["X"], m["W"]], kept)[0]
    if any(extra):
        y = op.Pad(y, pads=[0] * (len(extra) + 4) + extra)
    for axis in range(len(extra)):
        y = op.slice(y, axis + 2, pads[axis], -pads[axis + len(extra)] or END)
    return y if (bias := m.get("B")) is None else op.Add(y, op.Reshape(bias, [-1] + [1] * len(extra)))
