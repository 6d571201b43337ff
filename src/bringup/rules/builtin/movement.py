"""Slicing and moving data, with other operators than the model used."""

import itertools

import numpy as np
import onnx_ir as ir

from bringup.graph.run_time_sizes import DISPUTED_SLICE_ENDS
from bringup.graph.shapes import is_static
from bringup.graph.walk import is_constant_node, subgraphs
from bringup.rules.builder import Builder
from bringup.rules.draft import RuleDeclinedError
from bringup.rules.match import Match
from bringup.rules.rule import rule

_MOST_COPIES = 64
_MOST_ELEMENTS = 2**22  # Of a constant that a rule makes.


def _size(m: Match, value: ir.Value, axis: int) -> int:
    if not isinstance(size := m.dims(value)[axis], int):
        raise RuleDeclinedError(f"the size of its axis {axis} is not fixed")
    return size


@rule("*", when=lambda m: len(m.node.outputs) == 1 and not is_constant_node(m.node))
def empty_to_constant(m: Match, op: Builder) -> ir.Value | None:
    """A result with no elements, or a sum or a matrix product of none, becomes a constant."""
    y = m.node.outputs[0]
    size = m.facts.size(y)
    sums = m.node.op_type in ("MatMul", "ReduceSum") and m.facts.size(m.inputs[0]) == 0
    if size is None or size > _MOST_ELEMENTS or (size and not sums) or any(True for _ in subgraphs(m.node)):
        return None
    if not isinstance(m.facts.known[y].type, ir.TensorType) or m.dtype(y) == ir.DataType.STRING:
        return None
    return op.constant(np.zeros(m.shape(y)), m.dtype(y))


@rule("Slice")
def slice_to_gather(m: Match, op: Builder) -> ir.Value:
    """A Slice becomes a Gather on each axis."""
    x = m["data"]
    starts = m.attribute("starts")
    axes = m.attribute("axes") or range(len(starts))
    steps = m.attribute("steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, m.attribute("ends"), steps, strict=True):
        size = _size(m, m["data"], axis)
        if step < 0 and end in DISPUTED_SLICE_ENDS:
            raise RuleDeclinedError("runtimes disagree on a backward slice that ends at the largest integer")
        # Unlike Python's, a backward slice that starts before the first element still takes it.
        places = range(size)[max(start, -size) : end : step]
        if places != range(size):
            x = op.Gather(x, np.array(places, np.int64), axis=axis % m.rank("data"))
    return x


@rule("Split")
def split_to_slices(m: Match, op: Builder) -> list[ir.Value | None]:
    """A Split becomes a Slice for each output."""
    x = m["input"]
    axis = m.attribute("axis") % m.rank("input")
    parts = len(m.node.outputs)
    if not (lengths := m.attribute("split")):
        lengths = [-(-(size := _size(m, x, axis)) // parts)] * parts
        if size % parts and (m.opset < 18 or sum(lengths[1:]) >= size):
            raise RuleDeclinedError(f"an axis of {size} does not split into {parts} parts")
    ends = list(itertools.accumulate(lengths))
    return [op.slice(x, axis, start, end) for start, end in zip([0, *ends], ends, strict=False)]


@rule("DepthToSpace", "SpaceToDepth", when=lambda m: m.rank("input") == 4)
def blocks_to_transpose(m: Match, op: Builder) -> ir.Value:
    """DepthToSpace and SpaceToDepth become Reshape, Transpose and Reshape."""
    x = m["input"]
    block = m.attribute("blocksize")
    crd = m.attribute("mode") == "CRD"
    if 0 in m.dims(x)[1:]:
        raise RuleDeclinedError("one of its sizes is 0")
    # To Reshape a 0 means "as in the input", which is right only for the batch. An open size may be 0 too.
    allow_zero = 1 if m.opset >= 14 and not is_static(m.dims(x)[1:]) else None
    n, c, h, w = (
        op.constant([size], ir.DataType.INT64)
        if isinstance(size, int)
        else op.slice(op.Shape(x), 0, at, at + 1)
        for at, size in enumerate(m.dims(x) if allow_zero else (0, *m.dims(x)[1:]))
    )
    b = op.constant([block], ir.DataType.INT64)
    if m.node.op_type == "DepthToSpace":
        c = op.Div(c, block * block)
        apart, order = ([c, b, b, h, w], [0, 1, 4, 2, 5, 3]) if crd else ([b, b, c, h, w], [0, 3, 4, 1, 5, 2])
        joined = [c, op.Mul(h, block), op.Mul(w, block)]
    else:
        h = op.Div(h, block)
        w = op.Div(w, block)
        apart = [c, h, b, w, b]
        order = [0, 1, 3, 5, 2, 4] if crd else [0, 3, 5, 1, 2, 4]
        joined = [op.Mul(c, block * block), h, w]
    first, second = (op.folded(op.Concat(n, *sizes, axis=0)) for sizes in (apart, joined))
    moved = op.Transpose(op.Reshape(x, first, allowzero=allow_zero), perm=order)
    return op.Reshape(moved, second, allowzero=allow_zero)


@rule("Flatten", "Squeeze", "Unsqueeze")
def reshape_by_sizes(m: Match, op: Builder) -> ir.Value:
    """Flatten, Squeeze and Unsqueeze become a Reshape, if at most one size is open."""
    sizes = [dim if isinstance(dim, int) else -1 for dim in m.dims(m.node.outputs[0])]
    if sizes.count(-1) > 1 or 0 in sizes:
        raise RuleDeclinedError("several of its sizes are open, or one is 0")
    return op.Reshape(m.inputs[0], sizes)


@rule("Tile")
def tile_to_concat(m: Match, op: Builder) -> ir.Value:
    """A Tile becomes a Concat on each axis."""
    x = m["input"]
    repeats = m.attribute("repeats")
    if not all(0 < times <= _MOST_COPIES for times in repeats):
        raise RuleDeclinedError("it makes no copy, or too many")
    for axis, times in enumerate(repeats):
        x = op.Concat(*[x] * times, axis=axis) if times > 1 else x
    return x


@rule("OneHot")
def one_hot_to_where(m: Match, op: Builder) -> ir.Value:
    """OneHot becomes Equal and Where."""
    depth = int(m.constant("depth").item())
    rank = m.rank("indices") + 1
    axis = m.attribute("axis") % rank
    indices = op.Unsqueeze(op.cast(m["indices"], ir.DataType.INT64), axes=[axis])
    classes = np.arange(depth).reshape([-1] + [1] * (rank - axis - 1))
    off, on = (op.folded(op.slice(m["values"], 0, at, at + 1)) for at in (0, 1))
    return op.Where(op.Or(op.Equal(indices, classes), op.Equal(indices, classes - depth)), on, off)


@rule("Trilu")
def trilu_to_where(m: Match, op: Builder) -> ir.Value:
    """Trilu becomes a Where with a constant mask, or an And for booleans."""
    x = m["input"]
    if m.dtype(x) == ir.DataType.STRING:
        raise RuleDeclinedError("strings have no zero")
    rows = _size(m, x, -2)
    columns = _size(m, x, -1)
    if rows * columns > _MOST_ELEMENTS:
        raise RuleDeclinedError("its mask would be too large")
    k = 0 if m.get("k") is None else int(m.constant("k").item())
    diagonals = np.arange(columns) - np.arange(rows)[:, None]
    kept = diagonals >= k if m.attribute("upper") else diagonals <= k
    if m.dtype(x) == ir.DataType.BOOL:  # ONNX Runtime has no Where for them.
        return op.And(x, kept)
    return op.Where(op.constant(~kept), 0, x)  # Its Where keeps the sign of a zero only in the last input.


@rule("Gather", "GatherElements", "ScatterElements")
def count_indices_from_the_front(m: Match, op: Builder) -> ir.Value | None:
    """Negative indices have the size of their axis added."""
    indices = m["indices"]
    maker = m["indices"].producer()
    if maker is not None and maker.op_type == "Where":  # As this rule and exporters leave them.
        return None
    if m.is_constant(indices) and not (m.constant(indices) < 0).any():
        return None
    size = _size(m, m["data"], m.attribute("axis"))
    wrapped = op.folded(op.Where(op.Less(indices, 0), op.Add(indices, size), indices))
    return op.like(m.node, m["data"], wrapped, *m.inputs[2:])
