"""What optimisers fuse or remove, and near misses of that.

`g.usually(a, b, c)` marks a place where a pattern expects `a`. Each case changes one or two such places.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bringup.fuzzing.graph_builder import RandomGraphBuilder, Sketched, element_type
from bringup.fuzzing.operators import apply, first_operand
from bringup.fuzzing.recipes_layers import grid, roomy

Pattern = Callable[[RandomGraphBuilder], object]
PATTERNS: dict[str, Pattern] = {}
_ACTIVATIONS = "Relu Clip LeakyRelu Sigmoid Tanh HardSigmoid HardSwish Elu Softplus PRelu".split()
_MOVERS = (
    "Reshape Transpose Squeeze Unsqueeze Slice Gather Flatten MaxPool Pad Resize Expand Tile Split".split()
)


def pattern(function: Pattern) -> Pattern:
    PATTERNS[function.__name__.replace("_", "-")] = function
    return function


def _data(g: RandomGraphBuilder, *ranks: int) -> Sketched:
    return g.data(g.shape(g.one(*ranks)), g.usually("float32", "float16", "float64"))


def _image(g: RandomGraphBuilder) -> Sketched:
    shape = roomy(g, g.shape(g.usually(4, 3, 5)))
    return g.data((shape[0], g.one(shape[1], 8, 16), *shape[2:]))  # Blocked layouts want whole vectors.


def _number(g: RandomGraphBuilder, x: Sketched, value: float, *others: float) -> Any:
    """Return a pattern's constant: a scalar of that value, unless it is changed."""
    value = g.usually(value, *others, value * 1.01 + 0.01, -value)
    shape = g.usually((), (1,), (1,) * (x.rank + 1), x.shape[-1:])
    array = np.full(shape, value)
    array.reshape(-1)[1:] += 1
    return array.astype(x.dtype)


def _bias(g: RandomGraphBuilder, x: Sketched, axis: int = -1) -> Any:
    """Return a constant with a value for each place along an axis, unless it is changed."""

    def along(axis: int) -> tuple[int, ...]:
        return (x.shape[axis], *[1] * (x.rank - 1 - axis % x.rank)) if x.rank else ()

    others = along(g.axis(max(1, x.rank))), (), g.broadcasting_to(x.shape), x.shape, (1,) * (x.rank + 1)
    return g.values(g.usually(along(axis), *others, (2, *x.shape)), x.dtype)


def _either_way(g: RandomGraphBuilder, op: str, first: Any, second: Any) -> Sketched:
    return g(op, *g.usually((first, second), (second, first)))


def _inner(g: RandomGraphBuilder, x: Sketched) -> Sketched:
    """A value inside a pattern, which a fusion must not remove if something else needs it."""
    if g.usually(False, True):
        g.expose(x)
    return x


def _like(g: RandomGraphBuilder, x: Sketched) -> Sketched:
    """A pattern reads `x` a second time here."""
    other = g.data(x.shape, x.dtype)
    return other if g.usually(False, True) else x


def _mean(g: RandomGraphBuilder, x: Sketched, axes: list[int]) -> Sketched:
    op = g.usually("ReduceMean", "ReduceSum")
    return g(op, x, axes=g.usually(axes, g.axes(x.rank), None), keepdims=g.usually(1, 0))


def _normalised(g: RandomGraphBuilder, x: Sketched, axes: list[int]) -> Sketched:
    square = g("Pow", x, _number(g, x, 2, 4)) if g.chance(0.7) else g("Mul", x, _like(g, x))
    spread = g("Add", _mean(g, square, axes), _number(g, x, 1e-5, 0.5))
    root = _inner(g, g("Sqrt", spread))
    if g.chance(0.3):
        return g("Mul", _like(g, x), g("Reciprocal", root) if g.chance(0.5) else g("Div", 1.0, root))
    return _either_way(g, "Div", _like(g, x), root)


def _last_axes(g: RandomGraphBuilder, x: Sketched) -> list[int]:
    return list(g.usually([g.one(-1, x.rank - 1)], [-2, -1], [g.axis(x.rank)], g.axes(x.rank)))


@pattern
def layer_norm(g: RandomGraphBuilder) -> Sketched:
    axes = _last_axes(g, x := _data(g, 2, 3, 3, 4))
    y = _normalised(g, _inner(g, _either_way(g, "Sub", _like(g, x), _mean(g, x, axes))), axes)
    return g("Add", g("Mul", y, _bias(g, y)), _bias(g, y)) if g.chance(0.8) else y


@pattern
def rms_norm(g: RandomGraphBuilder) -> Sketched:
    y = _normalised(g, x := _data(g, 2, 3, 3, 4), _last_axes(g, x))
    return _either_way(g, "Mul", y, _bias(g, y))


@pattern
def l2_norm(g: RandomGraphBuilder) -> Sketched:
    x = _data(g, 2, 3, 4)
    length = g("ReduceL2", x, axes=_last_axes(g, x), keepdims=g.usually(1, 0))
    floor = g.one("Add", "Max")
    return _either_way(g, "Div", _like(g, x), g(floor, length, _number(g, x, 1e-6, 2)))


@pattern
def group_norm(g: RandomGraphBuilder) -> Sketched:
    groups = g.between(1, 3)
    (batch, _, *sides) = g.shape(4)
    x = g.data((batch, groups * g.between(1, 3), *sides))
    grouped = g("Reshape", x, g.usually([0, groups, -1], [1, groups, -1], [-1, groups, sides[-1]]))
    scale, shift = (g.usually(np.full(groups, value), g.numbers((groups,), 1, 2)) for value in (1.0, 0.0))
    y = g("Reshape", g("InstanceNormalization", grouped, scale, shift), x.shape)
    return g("Add", g("Mul", y, _bias(g, y, 1)), _bias(g, y, 1))


@pattern
def skip_layer_norm(g: RandomGraphBuilder) -> Sketched:
    x = _data(g, 3, 3, 2)
    skip = g.data(g.usually(x.shape, g.broadcasting_to(x.shape), (2, *x.shape)), x.dtype)
    total = _inner(g, _either_way(g, "Add", g("Add", x, _bias(g, x)) if g.chance(0.5) else x, skip))
    axis = g.usually(-1, g.axis(total.rank))
    scale, shift = (g.values(g.usually(total.shape[axis:], (1,), total.shape[-1:]), x.dtype) for _ in "sb")
    return g("LayerNormalization", total, scale, g.usually(shift, None), axis=axis, epsilon=g.one(None, 0.25))


@pattern
def gelu(g: RandomGraphBuilder) -> Sketched:
    x = _data(g, 1, 2, 3)
    x = g("Add", x, _bias(g, x)) if g.chance(0.4) else x
    if g.chance(0.5):
        op, factor = g.one(("Div", math.sqrt(2)), ("Mul", math.sqrt(0.5)))
        curve = g("Erf", _either_way(g, op, x, _number(g, x, factor, 1.5)))
    else:
        cube = g("Mul", g("Pow", x, _number(g, x, 3, 2)), _number(g, x, 0.044715, 0.05))
        curve = g("Tanh", g("Mul", g("Add", _like(g, x), cube), _number(g, x, math.sqrt(2 / math.pi), 0.8)))
    gate = g(g.usually("Add", "Sub"), _inner(g, curve), _number(g, x, 1, 2))
    first, second, third = g.shuffled([_like(g, x), gate, _number(g, x, 0.5, 0.25)])
    return g("Mul", g("Mul", first, second), third)


@pattern
def gated_activation(g: RandomGraphBuilder) -> Sketched:
    x = _data(g, 1, 2, 4)
    kind = g.one("swish", "hard", "mish")
    if kind == "swish":
        gate = g("Sigmoid", g("Mul", x, _number(g, x, 1.702, 1)) if g.chance(0.6) else x)
    elif kind == "mish":
        gate = g(
            "Tanh", g("Softplus", x) if g.chance(0.5) else g("Log", g("Add", g("Exp", x), _number(g, x, 1)))
        )
    elif g.chance(0.5):
        gate = g("HardSigmoid", x, alpha=g.usually(1 / 6, 0.2), beta=g.usually(0.5, 0.25))
    else:
        clipped = g("Clip", g("Add", x, _number(g, x, 3)), min=g.usually(0, 1), max=g.usually(6, 4, None))
        gate = _either_way(g, "Div", clipped, _number(g, x, 6))
    return _either_way(g, g.usually("Mul", "Div", "Add"), _like(g, x), _inner(g, gate))


@pattern
def attention(g: RandomGraphBuilder) -> Sketched:
    batch, heads, length, width = g.shape(4)
    q, k, v = (g.data((batch, g.usually(heads, 1), length, width)) for _ in "qkv")
    keys = g("Transpose", k, perm=g.usually([0, 1, 3, 2], g.shuffled(range(4))))
    scores = g("MatMul", q, keys)
    scores = _inner(g, _either_way(g, g.one("Mul", "Div"), scores, _number(g, scores, 2, 0.5)))
    mask = g.usually((batch, 1, 1, length), g.broadcasting_to(scores.shape))
    if g.chance(0.5):
        scores = g(g.usually("Add", "Sub", "Mul"), scores, g.data(mask))
    elif g.chance(0.5):
        scores = g("Where", g.data(mask, bool), *g.usually((scores, -1e4), (-1e4, scores), (scores, 1.0)))
    weights = g(g.usually("Softmax", "LogSoftmax"), scores, axis=g.usually(-1, None, g.axis(4)))
    return _either_way(g, "MatMul", _inner(g, weights), v)


@pattern
def softmax(g: RandomGraphBuilder) -> Sketched:
    x = _data(g, 2, 3, 4)
    axes = [g.axis(x.rank)]
    top = g("ReduceMax", x, axes=g.usually(axes, g.axes(x.rank)), keepdims=g.usually(1, 0))
    powers = g("Exp", _either_way(g, "Sub", _like(g, x), top))
    total = g("ReduceSum", _inner(g, powers), axes=g.usually(axes, g.axes(x.rank)), keepdims=g.usually(1, 0))
    y = _either_way(g, "Div", powers, total)
    return g("Log", y) if g.chance(0.3) else y


@pattern
def pad_then_window(g: RandomGraphBuilder) -> Sketched:
    x = _image(g)
    sides = [g.several(x.rank - 2, 0, 2) for _ in "be"]
    pads = [*g.usually([0, 0], [0, 1], [1, 0]), *sides[0], 0, 0, *sides[1]]
    pads[-1] = g.usually(pads[-1], -1)
    value = g.usually(g.one(None, 0), 1, -2)
    mode = g.usually(None, "reflect", "edge")
    padded = _inner(g, g("Pad", x, pads=pads, mode=mode, constant_value=value, value=value))
    return apply(g, g.one("Conv", "Conv", "MaxPool", "AveragePool", "ConvTranspose"), padded)


def _epilogue(g: RandomGraphBuilder, y: Sketched, axis: int) -> Sketched:
    for _ in range(g.between(1, 3)):
        step = g.one("Add", "Mul", "norm", "residual", "activation", "activation")
        y = _inner(g, y)
        if step == "norm":
            y = apply(g, "BatchNormalization", y)
        elif step == "activation":
            y = apply(g, g.one(*_ACTIVATIONS), y)
        elif step == "residual":
            other = g.data(g.usually(y.shape, g.broadcasting_to(y.shape), (2, *y.shape)), y.dtype)
            y = _either_way(g, g.one("Add", "Sum"), y, other)
        else:
            y = _either_way(g, g.usually(step, "Sub" if step == "Add" else "Div"), y, _bias(g, y, axis))
    return y


@pattern
def convolution_and_more(g: RandomGraphBuilder) -> Sketched:
    x = _image(g)
    x = g(g.one("Mul", "Add"), x, _bias(g, x, 1)) if g.chance(0.2) else x
    return _epilogue(g, apply(g, g.usually("Conv", "ConvTranspose"), x), 1)


@pattern
def product_and_more(g: RandomGraphBuilder) -> Sketched:
    op = g.one("MatMul", "Gemm")
    x = g.data(
        g.shape(g.usually(2, 1, 3, 4) if op == "MatMul" else 2), g.usually("float32", "int32", "float64")
    )
    return _epilogue(g, apply(g, op, x), -1)


@pattern
def transposed_product(g: RandomGraphBuilder) -> Sketched:
    rank, size = g.one(2, 2, 3, 4), g.between(2, 4)  # Equal sizes let any order of axes multiply.
    op = g.one("MatMul", "Gemm") if rank == 2 else "MatMul"

    def operand() -> Sketched:
        own = g.usually(rank, 1, 2, 3)
        x = g.data((size,) * own) if g.chance(0.8) else g.constant(g.values((size,) * own, np.dtype("f4")))
        swapped = [*range(own - 2), own - 1, own - 2] if own > 1 else [0]
        x = g("Transpose", x, perm=g.usually(swapped, None, g.shuffled(range(own)))) if g.chance(0.7) else x
        return _either_way(g, g.one("Mul", "Div"), x, _number(g, x, 2, 0.5)) if g.chance(0.3) else x

    y = _inner(g, g(op, operand(), operand(), transA=g.one(None, 1), transB=g.one(None, 1)))
    if g.chance(0.3):
        y = apply(g, "Transpose", y)
    return _either_way(g, g.one("Mul", "Div"), y, _number(g, y, 4, 0.5)) if g.chance(0.4) else y


@pattern
def between_transposes(g: RandomGraphBuilder) -> Sketched:
    """Optimisers push a Transpose through an operator, which must then get other axes."""
    x = g.data(g.shape(g.one(3, 4, 4)))
    order = g.shuffled(range(x.rank))
    op = g.one(
        *_MOVERS,
        *"Softmax LogSoftmax Hardmax ArgMax ArgMin ReduceSum ReduceMean ReduceMax Concat Add Where "
        "PRelu Shape QuantizeLinear CumSum TopK".split(),
    )
    y = apply(g, op, _inner(g, g("Transpose", x, perm=order)))
    back = list(np.argsort(order)) if y.rank == x.rank else g.shuffled(range(y.rank))
    return g("Transpose", y, perm=g.usually(back, g.shuffled(range(y.rank))) or None)


@pattern
def twice(g: RandomGraphBuilder) -> Sketched:
    """Two alike nodes in a row are merged into one, and side by side one is dropped."""
    op = g.one(
        *_MOVERS,
        *"Clip Cast Cast Concat ReduceSum ReduceMean ReduceMax LeakyRelu Add Sub Mul Div Pow".split(),
    )
    x = first_operand(g, op)
    y = apply(g, op, x)
    return apply(g, op, _inner(g, y) if g.chance(0.75) else x)


@pattern
def cast_round_trip(g: RandomGraphBuilder) -> Sketched:
    x = g.data(g.shape(2), g.one("float32", g.any_type()))
    y = g(
        "Cast", g("Mul", x, g.one(1, 1.37, 37)) if x.dtype.kind == "f" else x, to=element_type(g.any_type())
    )
    y = apply(g, g.one("Abs", "Transpose", "Reshape"), y) if g.chance(0.3) else y
    return g("Cast", _inner(g, y), to=element_type(g.usually(x.dtype, g.any_type())))


@pattern
def no_operation(g: RandomGraphBuilder) -> Sketched:
    x = g.data(g.shape(g.between(1, 3)), g.one("float32", "float32", "int32", "int64"))
    x = g("Neg", x)  # What reads an input of the graph, or writes an output, is seldom removed.
    op, neutral = g.one(("Add", 0), ("Sub", 0), ("Mul", 1), ("Div", 1), ("Pow", 1), ("Mul", 0), ("Mul", -1))
    if g.chance(0.25):
        y = apply(g, g.one("Expand", "Slice", "Tile", "Pad", "Dropout", "ReduceSum", "Concat", "Gather"), x)
    else:
        shape = g.usually((), (1,) * (x.rank + 1), x.shape, (2, *x.shape))
        y = _either_way(g, op, x, np.full(shape, g.usually(neutral, neutral + 1e-3, 2)))
    return g("Abs", y)


@pattern
def algebra(g: RandomGraphBuilder) -> Sketched:
    """Rules of the real numbers, which do not all hold for integers, negative numbers or broadcasts."""
    x = g.data(g.shape(g.between(1, 3)), g.one("float32", "float32", "int32", "int64"))
    for _ in range(g.between(2, 3)):
        op = g.one(
            *"Div Div Mul Mul Sub Add Pow Max Min Neg Abs Sqrt Reciprocal Exp Log Relu Clip Floor".split()
        )
        if op in ("Div", "Mul", "Sub", "Add", "Pow", "Max", "Min"):
            number = _number(g, x, g.one(1, 1, 2, 0.5 if x.dtype.kind == "f" else 3), 3)
            other = g.one(number, number, g.input(np.abs(g.values(x.shape, x.dtype)) + x.dtype.type(1)), x)
            x = g(op, *g.shuffled([x, other]))
        else:
            x = apply(g, op, x)
    return x


@pattern
def selection(g: RandomGraphBuilder) -> Sketched:
    x = _data(g, 1, 2, 3)
    test = g(g.one("Greater", "Less", "Equal", "GreaterOrEqual"), x, _number(g, x, 0, 1))
    test = _inner(g, g("Not", test)) if g.chance(0.5) else test
    other = g.one(g("Mul", x, _number(g, x, 0.25, 2)), _number(g, x, 0, 1))
    return g("Where", test, *g.usually((_like(g, x), other), (other, x)))


@pattern
def parts_of_one(g: RandomGraphBuilder) -> None:
    """Gathers or slices that cover an axis become one Split."""
    x = g.data(g.shape(g.between(2, 4)))
    axis = g.axis(x.rank)
    is_gather = g.chance(0.5)
    parts = []
    for at in range(min(4, size := x.shape[axis])):
        own = g.usually(axis, g.axis(x.rank))
        place = g.usually(at, at - size, 0)
        if is_gather:
            parts.append(g("Gather", x, g.usually(place, [place]), axis=own))
        else:
            steps = g.usually(None, [2])
            parts.append(
                g("Slice", x, starts=[place], ends=[g.usually(at + 1, size)], axes=[own], steps=steps)
            )
    if g.chance(0.5):
        g("Concat", *g.usually(parts, parts[::-1]), axis=g.usually(axis, 0))


@pattern
def computed_shape(g: RandomGraphBuilder) -> Sketched:
    x = g.data(g.shape(g.between(2, 4)))
    measured = g("Shape", g.usually(x, g("Transpose", x)), start=g.usually(None, 1))
    sizes = [g("Gather", measured, [g.usually(at, -1, 0)]) for at in range(g.between(1, x.rank - 1))]
    return g("Reshape", x, g("Concat", *g.usually([*sizes, [-1]], [[-1], *sizes]), axis=0))


@pattern
def shuffled_blocks(g: RandomGraphBuilder) -> Sketched:
    """Reshape, Transpose and Reshape become a channel shuffle, a DepthToSpace or a SpaceToDepth."""
    rank = g.one(5, 6)
    inner = [1, *g.several(rank - 1, 2, 3)]
    order = [0, 2, 1, 3, 4] if rank == 5 else [0, 1, 4, 2, 5, 3]
    x = g.data((1, math.prod(inner[1:-2]), *inner[-2:]))
    y = g("Transpose", g("Reshape", x, inner), perm=g.usually(order, [0, *g.shuffled(range(1, rank))]))
    _, a, b, c, *rest = y.shape
    return g("Reshape", y, g.usually([1, a * b, c, -1] if rank == 5 else [1, a, b * c, -1], [1, -1, *rest]))


def _through_grid(
    g: RandomGraphBuilder, x: Sketched, scale: Any, zero: Any, axis: int | None = None
) -> Sketched:
    narrow = _inner(g, g("QuantizeLinear", x, scale, zero, axis=axis))
    return g("DequantizeLinear", narrow, g.usually(scale, scale * 2), g.usually(zero, zero + 3), axis=axis)


@pattern
def quantised_operator(g: RandomGraphBuilder) -> Sketched:
    op = g.one(
        *_MOVERS, *_ACTIVATIONS, *"Add Mul Concat Softmax AveragePool GlobalAveragePool Identity".split()
    )
    x = first_operand(g, op, np.dtype("float32"))
    dtype = np.dtype(g.one("uint8", "int8"))
    first = grid(g, dtype)
    x = _through_grid(g, x, *first) if g.chance(0.8) else x
    if op in ("Add", "Mul", "Concat"):
        y = g(op, x, _through_grid(g, g.data(x.shape), *grid(g, dtype)), axis=g.axis(max(1, x.rank)))
    else:
        y = apply(g, op, x, outputs=1) if op != "Identity" else x
    other = np.dtype(g.usually(dtype, "uint8", "int8"))
    return _through_grid(g, y, *(first if g.chance(0.4) else grid(g, other)))


@pattern
def quantised_product(g: RandomGraphBuilder) -> Sketched:
    op = g.one("MatMul", "Gemm", "Conv")
    dtype = np.dtype(g.one("uint8", "int8"))
    size = g.between(2, 5)
    rank = 4 if op == "Conv" else 2
    x = _through_grid(g, g.data((size,) * rank), *(first := grid(g, dtype)))
    flipped = op == "Conv" or (op == "Gemm" and g.chance(0.5))
    axis = g.usually(0 if flipped else 1, 1 if flipped else 0)
    scale, zero = grid(g, narrow := np.dtype(g.one(dtype, "int8")), *g.one((), (size,)))
    weights = g.integers((size, size, 2, 2)[:rank], 0, 40).astype(narrow)
    operands = [x, g("DequantizeLinear", g.constant(weights), scale, g.usually(zero * 0, zero), axis=axis)]
    if op != "MatMul" and g.chance(0.6):
        bias = g.integers((size,), -999, 999).astype(np.int32)
        steps = scale * first[0]
        dequantised = g("DequantizeLinear", g.constant(bias), g.usually(steps, steps * 4), axis=0)
        operands.append(g.usually(dequantised, g.constant(g.values((size,), x.dtype))))
    y = g(op, *operands, transB=int(flipped), alpha=g.usually(None, 2), beta=g.usually(None, 0.5))
    y = apply(g, g.one("Relu", "Clip"), y) if g.chance(0.3) else y
    scale, zero = grid(g, dtype)
    return _through_grid(g, y, scale * 4, zero) if g.chance(0.8) else y
