"""Recipes for the operators that move, pick, resample or make elements."""

import math

import numpy as np

from bringup.fuzzing.draws import NotValidError, Shape
from bringup.fuzzing.graph_builder import RandomGraphBuilder, Sketched, element_type, types_of
from bringup.fuzzing.recipes import ANY_AXIS, IMAGES, Arguments, recipe
from bringup.values.arrays import Array, is_float

_FAR = 2**63 - 1  # What exporters write for "to the end".


def _indices(g: RandomGraphBuilder, shape: Shape, size: int) -> Array:
    low = -size if g.opset >= 11 and g.chance(0.5) else 0
    return g.integers(shape, low, size - 1).astype(g.one("int64", "int64", "int32"))


@recipe("Cast CastLike")
def _cast(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    dtype = g.any_type()
    return {"to": element_type(dtype), "target_type": np.zeros(1, dtype), "round_mode": None}


@recipe("Div Mod Pow BitShift")
def _restricted_second(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    """A division of integers by zero and a shift past the width have no defined result."""
    shape = g.broadcasting_to(x.shape)
    second = g.values(shape, x.dtype)
    if op == "BitShift":
        second = g.integers(shape, 0, 7).astype(x.dtype)
    elif op == "Pow" and (g.chance(0.7) or not is_float(x.dtype)):
        whole = g.integers(shape, -2 if is_float(x.dtype) else 0, 4)
        second = whole.astype(g.one(x.dtype, x.dtype, np.int64) if g.opset >= 12 else x.dtype)
    elif op != "Pow":
        second = np.where(second == 0, 3, second).astype(x.dtype)
    return {"operands": [x, g.one(g.input, g.constant)(second)]} | ({"fmod": 1} if is_float(x.dtype) else {})


@recipe("PRelu")
def _slope(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"slope": g.values(g.broadcasting_to(x.shape), x.dtype)}


@recipe("Clip")
def _clip(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"min": g.one(None, -2, -1, 0, 0, 1.5), "max": g.one(None, -1, 0, 1, 2.5, 6)}


@recipe("Dropout")
def _dropout(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"ratio": g.one(None, 0.25), "outputs": g.between(1, 1 + (g.opset >= 12))}


@recipe("Where")
def _where(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    dtype = g.one(*types_of(op, g.opset, 1)) if x.dtype == bool else x.dtype
    condition = x if x.dtype == bool else g.data(g.broadcasting_to(x.shape), bool)
    other = g.one(g.values, g.data)(g.broadcasting_to(x.shape), dtype)
    return {"operands": [condition, *g.shuffled([g.data(x.shape, dtype) if condition is x else x, other])]}


@recipe(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare"
)
def _reduction(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"axes": g.axes(x.rank) if x.rank and g.chance(0.75) else g.one(None, np.zeros(0, np.int64))}


@recipe("CumSum CumProd", ANY_AXIS)
def _running(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"axis": np.array(g.axis(x.rank), g.one("int32", "int64"))}


@recipe("TopK", ANY_AXIS)
def _top(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    most = g.between(1, x.shape[axis := g.axis(x.rank)])
    return {"K": [most], "k": most, "axis": axis, "sorted": None, "outputs": 2}  # Unsorted has any order.


@recipe("Unique", ANY_AXIS)
def _unique(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"outputs": g.one(1, 4)}


@recipe("Compress", ANY_AXIS)
def _compress(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    axis = g.one(None, g.axis(x.rank))
    size = math.prod(x.shape) if axis is None else x.shape[axis]
    return {"axis": axis, "condition": g.values((g.one(size, (size + 1) // 2),), np.dtype(bool))}


@recipe("Concat", ANY_AXIS)
def _concat(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    axis = g.axis(x.rank)
    parts = [x]
    for _ in range(g.between(0, 3)):
        shape = list(x.shape)
        shape[axis] = g.one(0, 1, 2, 3, shape[axis])
        parts.append(g.one(x, g.data(shape, x.dtype), g.constant(g.values(shape, x.dtype))))
    return {"operands": g.shuffled(parts), "axis": axis}


@recipe("Split", ANY_AXIS)
def _split(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    size, parts = x.shape[axis := g.axis(x.rank)], g.between(1, 4)
    sizes = g.one(None, np.diff([0, *sorted(g.several(parts - 1, 0, size)), size]))
    return {"axis": axis, "split": sizes, "num_outputs": parts if sizes is None else None, "outputs": parts}


@recipe("Slice", ANY_AXIS)
def _slice(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    axes = g.one(None, g.axes(x.rank), g.axes(x.rank))
    starts = []
    ends = []
    steps = []
    for size in (x.shape[axis] for axis in axes or range(g.between(1, x.rank))):
        steps.append(step := g.one(1, 1, 1, 2, 3, -1, -1, -2) if g.opset >= 10 else 1)
        first, last = sorted(g.several(2, 0, size), reverse=step < 0)
        starts.append(g.one(first, first, first - size, -size - 2 if step > 0 else size + 2))
        ends.append(
            g.one(last, last - size - 1, size + 3 if step > 0 else -size - 3, _FAR if step > 0 else -_FAR)
        )
    is_plain = set(steps) == {1} and g.chance(0.5)
    return {"starts": starts, "ends": ends, "axes": axes, "steps": None if is_plain else steps}


@recipe("Pad", ANY_AXIS)
def _pad(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    axes = g.axes(x.rank) if g.opset >= 18 and g.chance(0.3) else None
    mode = g.one(None, None, "reflect", "edge", "wrap")
    sizes = [x.shape[a] for a in axes or range(x.rank)]
    least = -1 if g.chance(0.25) else 0
    pads = [
        g.between(least, min(2, size - 1) if mode == "reflect" else 2) * g.chance(0.7) for size in sizes * 2
    ]
    value = g.one(None, 0, 1, -2.5)
    return {"pads": pads, "axes": axes, "mode": mode, "constant_value": value, "value": value}


@recipe("Reshape")
def _reshape(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    left = math.prod(x.shape)
    shape = []
    for _ in range(g.between(0, 3)):
        shape.append(g.one(1, *(size for size in range(2, min(left, 9) + 1) if left % size == 0)))
        left //= shape[-1]
    shape = g.shuffled([*shape, g.one(left, -1) if left else 0])
    copied = [0 if size == old and g.chance(0.5) else size for size, old in zip(shape, x.shape, strict=False)]
    if left and g.chance(0.7):
        return {"shape": copied + shape[len(copied) :], "allowzero": None}
    return {"shape": shape, "allowzero": 1}


@recipe("Flatten Shape", ANY_AXIS)
def _by_axis_or_end(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    start, end = (g.one(None, g.between(-x.rank - 1, x.rank + 1)) for _ in "se")
    return {"axis": g.between(-x.rank if g.opset >= 11 else 0, x.rank), "start": start, "end": end}


@recipe("Squeeze", ANY_AXIS, lambda g, shape: tuple(g.one(1, size) for size in shape))
def _squeeze(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"axes": [axis for axis in g.axes(x.rank) if x.shape[axis] == 1] or None}


@recipe("Unsqueeze")
def _unsqueeze(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    rank = x.rank + (more := g.between(1, 3))
    return {"axes": [axis - rank * g.chance(0.4) for axis in g.shuffled(range(rank))[:more]]}


@recipe("Transpose")
def _transpose(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"perm": g.shuffled(range(x.rank)) if x.rank and g.chance(0.85) else None}


@recipe("Expand Tile")
def _repeat(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    wider = (*g.shape(g.between(0, 1)), *(g.size() if size == 1 else size for size in x.shape))
    repeats = g.several(x.rank, 0 if g.chance(0.1) else 1, 3)
    return {"shape": np.array(g.one(wider, g.broadcasting_to(wider)), np.int64), "repeats": repeats}


@recipe("Trilu", (2, 2, 3, 4))
@recipe("EyeLike", (2,))
def _diagonal(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"k": g.one(None, g.between(-4, 4)), "dtype": g.one(None, element_type(g.any_type()))}


@recipe("Gather", ANY_AXIS)
def gather(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    indices = _indices(g, g.shape(g.between(0, 2)), x.shape[axis := g.axis(x.rank)])
    return {"axis": axis, "indices": g.one(g.input, g.constant)(indices)}


@recipe("GatherElements Scatter ScatterElements", ANY_AXIS)
def _by_element(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    size, shape = x.shape[axis := g.axis(x.rank)], tuple(g.one(n, g.between(1, n)) for n in x.shape)
    reduction = (
        g.one(None, "add", "mul", *(["max", "min"] if (g.opset >= 18) else [])) if g.opset >= 16 else None
    )
    indices = _indices(g, shape, size)
    if op != "GatherElements" and reduction is None:  # Two updates of one place would race.
        indices = np.argsort(g.numbers(shape, 0, 1), axis) - g.one(0, size - shape[axis], size)
        indices = np.where(indices < 0, indices % size - g.one(0, size), indices)
    return {"axis": axis, "indices": indices, "updates": g.data(shape, x.dtype), "reduction": reduction}


@recipe("GatherND ScatterND", ANY_AXIS)
def _by_tuple(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    batch = g.between(0, x.rank - 1) if op == "GatherND" and g.opset >= 12 and g.chance(0.4) else 0
    depth = g.between(1, x.rank - batch)
    sizes = x.shape[batch : batch + depth]
    outer = (*x.shape[:batch], *g.shape(g.between(0, 2)))
    reduction = (
        g.one(None, "add", "mul", *(["max", "min"] if (g.opset >= 18) else [])) if g.opset >= 16 else None
    )
    indices = np.stack([_indices(g, outer, size) for size in sizes], -1).astype(np.int64)
    if op == "ScatterND" and reduction is None:
        places = g.shuffled(range(math.prod(sizes)))[: g.size()]
        indices = np.stack(np.unravel_index(np.array(places, np.intp), sizes), -1) - np.array(
            sizes
        ) * g.chance(0.3)
    updates = g.data((*indices.shape[:-1], *x.shape[depth:]), x.dtype)
    return {"indices": indices, "updates": updates, "batch_dims": batch or None, "reduction": reduction}


@recipe("ReverseSequence", (2, 3, 4))
def _reversal(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    batch = g.between(0, 1)
    lengths = g.integers((x.shape[batch],), 1, x.shape[1 - batch])
    return {"batch_axis": batch, "time_axis": 1 - batch, "sequence_lens": lengths}


@recipe("DepthToSpace", (4,), lambda g, shape: (shape[0], g.one(4, 8, 9, 36), *shape[2:]))
@recipe("SpaceToDepth", (4,), lambda g, shape: (*shape[:2], g.one(2, 6), g.one(4, 6)))
def _blocks(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    sizes = [x.shape[1]] if op == "DepthToSpace" else [size**2 for size in x.shape[2:]]
    return {"blocksize": g.one(*(block for block in (2, 3) if not any(n % block**2 for n in sizes)))}


@recipe("CenterCropPad", ANY_AXIS)
def _centred(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    axes = g.one(None, g.axes(x.rank))
    return {"axes": axes, "shape": g.shape(len(axes or x.shape))}


@recipe("Resize Upsample", (2, *IMAGES, 4, 4))
def _resize(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    kept = g.one(2, 2, 2, 2, 1, 0) if x.rank > 2 else 0
    factors = (1, 1.5, 2, 2.5, 3) if op == "Upsample" else (0.5, 0.6, 0.75, 1, 1.5, 1.7, 2, 3)
    scales = np.array([1] * kept + [g.one(*factors) for _ in x.shape[kept:]], np.float32)
    sizes = [*x.shape[:kept], *g.several(x.rank - kept, 1, 11)]
    ways = "half_pixel asymmetric align_corners pytorch_half_pixel" + " half_pixel_symmetric" * (
        g.opset >= 19
    )
    made: Arguments = {
        "mode": g.one("nearest", "linear", *(["cubic"] if (g.opset >= 11) else [])),
        "nearest_mode": g.one(None, "floor", "ceil", "round_prefer_ceil"),
        "coordinate_transformation_mode": g.one(*ways.split()),
        "cubic_coeff_a": g.one(None, -0.5),
        "scales": scales,
    } | Arguments.fromkeys(("axes", "keep_aspect_ratio_policy"))
    if made["mode"] != "cubic":
        made |= {"exclude_outside": None} | ({"antialias": None} if made["mode"] == "nearest" else {})
    if g.opset >= 11 and g.chance(0.5):
        made |= {"scales": np.zeros(0, np.float32) if g.opset < 13 else None, "sizes": sizes}
    if g.opset >= 18 and kept and g.chance(0.3):
        made |= {name: made[name][kept:] for name in ("scales", "sizes") if made.get(name) is not None}
        made["axes"] = list(range(kept - g.one(0, x.rank), x.rank))[: x.rank - kept]
        made["keep_aspect_ratio_policy"] = (
            g.one(None, "not_larger", "not_smaller") if "sizes" in made else None
        )
    elif g.opset >= 11 and g.chance(0.1):
        box = [[0] * kept + [g.one(*ends) for _ in x.shape[kept:]] for ends in ((-0.25, 0.25), (0.75, 1.25))]
        box[1][:kept] = [1] * kept
        return made | {
            "roi": np.ravel(box).astype(np.float32),
            "coordinate_transformation_mode": "tf_crop_and_resize",
        }
    return made | {"roi": np.zeros(0, np.float32) if g.opset < 13 else None}


@recipe("GridSample", (4, 4, 4, 5))
def _grid_sample(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    modes = ("linear", "nearest", "cubic") if g.opset >= 20 else ("bilinear", "nearest", "bicubic")
    places = g.numbers((x.shape[0], *g.several(x.rank - 2, 1, 3), x.rank - 2), -1.6, 1.6)
    return {"grid": g.input(places.astype(x.dtype)), "mode": g.one(*modes)}


@recipe("AffineGrid", (3,), lambda g, shape: (shape[0], *g.one((2, 3), (3, 4))))
def _affine_grid(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"size": [x.shape[0], 1, *g.several(x.shape[1], 1, 4)]}


@recipe("RoiAlign MaxRoiPool", (4,))
def _regions(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    count = g.between(1, 3)
    sides = g.several(2, 1, 3)
    corners = np.sort(g.numbers((count, 2, 2), 0, 1) * x.shape[:1:-1], 1).reshape(count, 4)
    batches = g.integers((count,), 0, x.shape[0] - 1)
    return {
        "rois": corners if op == "RoiAlign" else np.column_stack([batches, np.floor(corners)]),
        "batch_indices": batches,
        "pooled_shape": sides,
        "output_height": sides[0],
        "output_width": sides[1],
        "sampling_ratio": g.between(0, 2),
        "spatial_scale": g.one(None, 0.5),
    }


@recipe("NonMaxSuppression", (3,))
def _suppression(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    batch, classes, boxes = (min(size, 5) for size in x.shape)
    scores = g.input(g.numbers((batch, classes, boxes), 0, 1).astype(np.float32))
    corners = g.input(g.numbers((batch, boxes, 4), 0.5, 3).astype(np.float32))
    return {"operands": [corners, scores, [g.between(1, 4)], [g.one(0.1, 0.5)], g.one(None, [0.4])]}


@recipe("Col2Im", (3,))
def _columns(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    image = g.several(2, 3, 5)
    block = g.several(2, 1, 3)
    strides = g.several(2, 1, 2)
    pads = g.several(4, 0, 1)
    places = [(image[at] + pads[at] + pads[at + 2] - block[at]) // strides[at] + 1 for at in (0, 1)]
    columns = g.data((1, g.between(1, 2) * math.prod(block), math.prod(places)), x.dtype)
    return {"operands": [columns, image, block], "strides": strides, "pads": pads}


@recipe("MaxUnpool", (3, 4))
def _unpool(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    size = math.prod(x.shape)
    twos = [2] * (x.rank - 2)
    places = np.reshape(g.shuffled(range(size * math.prod(twos)))[:size], x.shape)
    return {"I": places, "kernel_shape": twos, "strides": twos}


@recipe("OneHot", (0, 1, 2, 3))
def _one_hot(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    depth = g.between(1, 5)
    indices = g.input(g.integers(x.shape, -depth - 1 if g.opset >= 11 else 0, depth))
    values = np.array(g.one((0, 1), (3, 2)), g.one("float32", "int64", "int32"))
    return {"operands": [indices, depth, values], "axis": g.axis(x.rank + 1)}


@recipe("Range", (0,))
def _range(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    steps = (0.25, 1.5, -0.75, 2) if is_float(x.dtype) else (1, 2, 3, -1, -2)
    return {"operands": [np.array(one, x.dtype) for one in (*g.several(2, -6, 9), g.one(*steps))]}


@recipe("ConstantOfShape")
def _filled(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"operands": [np.array(x.shape, np.int64)], "value": g.one(None, g.values((1,), g.any_type()))}


@recipe("BlackmanWindow HammingWindow HannWindow", (0,))
def _window_function(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"operands": [g.between(2, 9)]}


@recipe("DFT", (3, 4), lambda g, shape: (*shape[:-1], g.between(1, 2)))
@recipe("STFT", (3,), lambda g, shape: (shape[0], shape[1] + 8, 1))
def _fourier(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    if x.shape[-1] > 2:
        raise NotValidError
    length = g.between(2, 6)
    axis = g.between(1, x.rank - 2)
    window = g.one(None, g.values((length,), x.dtype))
    frames = {"frame_step": g.between(1, 3), "frame_length": length, "window": window}
    return frames | {"dft_length": g.one(None, length), "axis": g.one(axis, axis - x.rank)}
