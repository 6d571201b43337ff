"""Resize as weighted sums of gathered elements, one axis at a time."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bringup.graph.run_time_sizes import keep_ratio, scaled_size
from bringup.rules.builder import Builder
from bringup.rules.draft import RuleDeclinedError
from bringup.rules.match import Match
from bringup.rules.rule import rule
from bringup.values.arrays import Array

_MOST_TAPS = 8  # With more, one Gather takes them all and a ReduceSum adds them.
_F32 = np.float32  # Runtimes place samples in float32, and a tie between two neighbours depends on that.


@dataclass(frozen=True)
class _Axis:
    number: int
    old: int
    new: int
    scale: np.float32


@rule("Resize", "Upsample")
def resize_to_gathers(m: Match, op: Builder) -> ir.Value:
    """Resize becomes Gather, Mul and Add, where the axes that it changes have fixed sizes."""
    y = m["X"]
    nearest = m.attribute("mode") == "nearest"
    if not nearest and not m.dtype("X").is_floating_point():
        raise RuleDeclinedError("runtimes round interpolated integers differently")
    axes = _axes(m)
    if _transformation(m) == "tf_crop_and_resize":
        raise RuleDeclinedError("it crops")
    if any(axis.old == axis.new for axis in axes):
        raise RuleDeclinedError("runtimes disagree on a scale that leaves a size as it is")
    y = op.wide(y) if axes and not nearest else y
    for axis in axes:
        places = _places(_transformation(m), axis)
        if nearest:
            y = op.Gather(
                y, np.clip(_nearest(m, axis, places), 0, axis.old - 1).astype(np.int64), axis=axis.number
            )
            continue
        indices, weights = _taps(m, axis, places.astype(np.float64))
        tail = [1] * (m.rank("X") - axis.number - 1)
        if indices.shape[1] > _MOST_TAPS:
            products = op.Mul(op.Gather(y, indices, axis=axis.number), weights.reshape(*weights.shape, *tail))
            y = op.ReduceSum(products, axes=[axis.number + 1], keepdims=0)
            continue
        taps = zip(indices.T.copy(), weights.T.copy(), strict=True)
        terms = [op.Mul(op.Gather(y, i, axis=axis.number), w.reshape(-1, *tail)) for i, w in taps if w.any()]
        y = functools.reduce(op.Add, terms)
    return y if nearest else op.cast(y, m.dtype("X"))


def _transformation(m: Match) -> str:
    return "asymmetric" if m.opset < 11 else str(m.attribute("coordinate_transformation_mode"))


def _axes(m: Match) -> list[_Axis]:
    """Return the axes whose scale is not 1."""
    dims = m.dims("X")
    given = m.get("sizes")
    numbers = [axis % len(dims) for axis in m.attribute("axes") or range(len(dims))]
    policy = m.attribute("keep_aspect_ratio_policy") or "stretch"
    if given is None or m.facts.size(given) == 0:
        scales = {
            n: _F32(scale) for n, scale in zip(numbers, m.attribute("scales"), strict=True) if scale != 1
        }
        return [_axis(n, old := _fixed(dims[n]), scaled_size(old, s), s) for n, s in scales.items()]
    if m.is_constant(given) or policy != "stretch":
        sizes = dict(zip(numbers, m.attribute("sizes"), strict=True))
    else:  # Exporters compute them from Shape, to carry the batch's size over.
        sizes = {n: m.dims(m.node.outputs[0])[n] for n in numbers}
    if policy == "stretch":
        changed = {n: _fixed(size) for n, size in sizes.items() if size is None or size != dims[n]}
        return [_axis(n, old := _fixed(dims[n]), new, _F32(new) / _F32(old)) for n, new in changed.items()]
    if min(m.attribute("axes") or [0]) < 0:
        raise RuleDeclinedError("runtimes disagree on an aspect ratio that is kept over negative axes")
    olds = [_fixed(dims[n]) for n in numbers]
    ratio, news = keep_ratio(policy, olds, [sizes[n] for n in numbers])
    return [_axis(n, old, new, ratio) for n, old, new in zip(numbers, olds, news, strict=True) if ratio != 1]


def _fixed(dim: object) -> int:
    if not isinstance(dim, int) or not dim:
        raise RuleDeclinedError("it resizes an axis whose size is not fixed, or is 0")
    return dim


def _axis(number: int, old: int, new: int, scale: np.float32) -> _Axis:
    return _Axis(number, old, _fixed(new), scale)


def _places(transformation: str, axis: _Axis) -> Array:
    """Return where in the input each element of the output lies."""
    at = np.arange(axis.new, dtype=_F32)
    half = _F32(0.5)
    if transformation == "asymmetric":
        return at / axis.scale
    if transformation == "align_corners":
        return at * _F32(axis.old - 1) / _F32(max(1, axis.new - 1))
    if transformation == "tf_half_pixel_for_nn":
        return (at + half) / axis.scale
    if transformation == "pytorch_half_pixel" and axis.new == 1:
        return at
    if transformation == "half_pixel_symmetric":
        offset = _F32(axis.old) / 2 * (1 - _F32(axis.new) / (axis.scale * _F32(axis.old)))
        return np.asarray(offset + (at.astype(np.float64) + 0.5) / axis.scale - 0.5, _F32)
    return np.asarray((at + half) / axis.scale - half)


def _nearest(m: Match, axis: _Axis, places: Array) -> Array:
    mode = m.attribute("nearest_mode") if m.opset >= 11 else "ceil" if axis.scale < 1 else "floor"
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0.0)
    step = np.ceil if mode in ("ceil", "round_prefer_floor") else np.floor
    return np.asarray(step(places.astype(np.float64) + shift))


def _taps(m: Match, axis: _Axis, places: Array) -> tuple[Array, Array]:
    """Return, for each element of the output, the elements that it is made of and their weights."""
    cubic = m.attribute("mode") == "cubic"
    antialias = m.attribute("antialias")
    stretch = max(1.0, 1 / float(axis.scale)) if antialias else 1.0
    reach = math.ceil((2 if cubic else 1) * stretch)
    indices = np.floor(places).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    far = np.abs(indices - places[:, None]) / stretch
    weights = np.maximum(1 - far, 0)
    if cubic:
        a = m.attribute("cubic_coeff_a")
        outer = np.where(far < 2, a * (((far - 5) * far + 8) * far - 4), 0)
        weights = np.where(far <= 1, ((a + 2) * far - (a + 3)) * far * far + 1, outer)
    if m.attribute("exclude_outside") and (cubic or antialias):
        weights = np.where((indices >= 0) & (indices < axis.old), weights, 0)
    return np.clip(indices, 0, axis.old - 1), weights / weights.sum(axis=1, keepdims=True)
