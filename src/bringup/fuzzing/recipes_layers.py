"""Recipes for products, windows, normalisations, recurrences and quantisers."""

import math

import numpy as np

from bringup.fuzzing.draws import NotValidError, Shape
from bringup.fuzzing.graph_builder import RandomGraphBuilder, Sketched
from bringup.fuzzing.recipes import ANY_AXIS, IMAGES, Arguments, recipe
from bringup.values.arrays import Array


def roomy(g: RandomGraphBuilder, shape: Shape) -> Shape:
    """Give windows room to move."""
    sides = (size + g.between(0, 3 if len(shape) < 5 else 1) for size in shape[2:])
    return (min(shape[0], 2), shape[1], *sides)


def window(g: RandomGraphBuilder, x: Sketched) -> Arguments:
    rank = x.rank - 2
    made = Arguments.fromkeys(("auto_pad", "pads", "strides", "dilations"))
    made["kernel_shape"] = kernel = [g.between(1, min(4, size + 1)) for size in x.shape[2:]]
    if g.chance(0.6):
        made["strides"] = g.several(rank, 1, 3)
    if g.chance(0.3):
        made["dilations"] = g.several(rank, 1, 2)
    if g.chance(0.25):
        made["auto_pad"] = g.one("SAME_UPPER", "SAME_LOWER", "VALID")
    elif g.chance(0.7):
        pads = [g.between(0, size - 1) for size in kernel * 2]
        made["pads"] = pads if g.chance(0.6) else pads[:rank] * 2
    return made


def _divisor(g: RandomGraphBuilder, number: int) -> int:
    return int(g.one(*(one for one in range(1, number + 1) if number % one == 0)))


def _positive(g: RandomGraphBuilder, *shape: int) -> Array:
    return g.numbers(shape, 0.25, 2).astype(np.float32)


def _maybe(g: RandomGraphBuilder, x: Sketched, *shape: int) -> Array | None:
    return g.values(shape, x.dtype) if g.chance(0.6) else None


@recipe("AveragePool LpPool MaxPool", IMAGES, roomy)
def _pool(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    made = window(g, x) | {"p": g.one(None, 1, 3)}
    if op == "MaxPool" and g.chance(0.2):  # Among equal elements, any index would be right.
        distinct = np.reshape(g.shuffled(range(math.prod(x.shape))), x.shape).astype(x.dtype)
        made |= {"operands": [g.input(distinct)], "outputs": 2} if distinct.size < 128 else {}
    return made


@recipe("GlobalAveragePool GlobalMaxPool GlobalLpPool LRN", IMAGES)
def _over_channels(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {
        "p": g.one(None, 1, 3),
        "size": g.between(1, 5),
        "alpha": g.one(None, 0.5),
        "bias": g.one(None, 2),
    }


@recipe("Conv", IMAGES, roomy)
def convolution(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    made = window(g, x)
    group = g.one(1, _divisor(g, x.shape[1]))
    maps = group * g.between(1, 4)
    weight = g.values((maps, x.shape[1] // group, *made["kernel_shape"]), x.dtype)
    made["kernel_shape"] = g.one(None, made["kernel_shape"])
    return made | {"W": weight, "B": _maybe(g, x, maps), "group": group}


@recipe("ConvTranspose", IMAGES, lambda _, shape: (min(shape[0], 2), *(min(n, 5) for n in shape[1:])))
def _transposed_convolution(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    made = window(g, x)
    group = g.one(1, _divisor(g, x.shape[1]))
    maps = g.between(1, 3)
    kernel = made["kernel_shape"]
    strides = made["strides"] or [1] * (x.rank - 2)
    if g.chance(0.4):
        made["output_padding"] = [g.between(0, stride - 1) for stride in strides]
    elif g.chance(0.3):
        sizes = zip(x.shape[2:], strides, kernel, strict=True)
        made |= {"output_shape": [(n - 1) * s + g.between(1, k) for n, s, k in sizes], "pads": None}
    weight = g.values((x.shape[1], maps, *kernel), x.dtype)
    return made | {"W": weight, "B": _maybe(g, x, maps * group), "group": group}


@recipe("DeformConv", (4,), roomy)
def _deformed_convolution(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    kernel = [g.between(1, min(3, size)) for size in x.shape[2:]]
    places = [size - one + 1 for size, one in zip(x.shape[2:], kernel, strict=True)]
    return {
        "W": g.values((2, x.shape[1], *kernel), x.dtype),
        "offset": g.numbers((x.shape[0], 2 * math.prod(kernel), *places), -1.5, 1.5),
        "B": _maybe(g, x, 2),
        "mask": _maybe(g, x, x.shape[0], math.prod(kernel), *places),
        "group": None,
        "offset_group": None,
    }


def _right_operand(g: RandomGraphBuilder, x: Sketched) -> Shape:
    if g.chance(0.15):
        return x.shape[-1:]
    batch = g.one((), g.broadcasting_to(x.shape[:-2]), (g.size(), *x.shape[:-2]))
    return (*batch, x.shape[-1], g.size())


@recipe("MatMul", ANY_AXIS)
def _product(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"B": g.one(g.values, g.data)(_right_operand(g, x), x.dtype)}


@recipe("Gemm", (2,))
def gemm(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    flips = g.several(2, 0, 1)
    columns = g.size()
    rows, inner = x.shape[:: -1 if flips[0] else 1]
    weight = g.values((columns, inner) if flips[1] else (inner, columns), x.dtype)
    bias = _maybe(g, x, *g.broadcasting_to((rows, columns)))
    return {"B": weight, "C": bias, "transA": flips[0], "transB": flips[1]}


@recipe("Einsum", (1, 2, 2, 3, 3, 4))
def _einsum(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    letters = g.shuffled("abcijK")
    sizes = dict(zip(letters, [*x.shape, *g.shape(6 - x.rank)], strict=True))
    terms = [letters[: x.rank]] + [
        g.shuffled(letters[:5])[: g.between(1, 3)] for _ in range(g.one(0, 1, 1, 2))
    ]
    if x.rank > 1 and x.shape[-1] == x.shape[-2] and g.chance(0.5):
        terms[0][-1] = terms[0][-2]
    used = sorted({letter for term in terms for letter in term})
    result = "".join(g.shuffled(used)[: g.between(0, len(used))])
    equation = ",".join(map("".join, terms)) + (f"->{result}" if g.chance(0.75) else "")
    others = [g.data([sizes[letter] for letter in term], x.dtype) for term in terms[1:]]
    return {
        "equation": g.one(equation, equation, equation.replace(letters[0], "...")),
        "operands": [x, *others],
    }


@recipe("Det", (2, 3, 4), lambda _, shape: (*shape[:-2], *[min(shape[-1], 4)] * 2))
def _square(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {}


@recipe("BatchNormalization InstanceNormalization GroupNormalization", (2, *IMAGES))
def channel_norm(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    channels = x.shape[1]
    groups = _divisor(g, x.shape[1])
    operands = [x, *(g.values((channels,), x.dtype) for _ in "sb")]
    if op == "BatchNormalization":
        operands += [g.values((channels,), x.dtype), _positive(g, channels).astype(x.dtype)]
    return {"operands": operands, "num_groups": groups, "training_mode": None, "spatial": None}


@recipe("LayerNormalization RMSNormalization", ANY_AXIS)
def _layer_norm(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    axis = g.one(-1, g.axis(x.rank))
    shape = g.one(x.shape[axis:], x.shape[axis:], g.broadcasting_to(x.shape[axis:]))
    outputs = g.one(1, 1, 1, 3) if op == "LayerNormalization" else 1
    return {
        "operands": [x, g.values(shape, x.dtype)],
        "B": _maybe(g, x, *shape),
        "axis": axis,
        "outputs": outputs,
    }


@recipe("LpNormalization MeanVarianceNormalization", ANY_AXIS)
def _other_norm(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    return {"p": g.one(None, 1), "axes": None if x.rank == 4 and g.chance(0.3) else g.axes(x.rank)}


@recipe("RNN GRU LSTM", (3,), lambda _, shape: tuple(min(size, 4) for size in shape))
def _recurrence(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    hidden = g.between(1, 3)
    direction = g.one("forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    (length, batch, width) = x.shape
    functions = [g.one("Relu", "Tanh", "Sigmoid") for _ in range(ways * max(1, gates - 1))]
    return {
        "W": g.numbers((ways, gates * hidden, width), -1, 1),
        "R": g.numbers((ways, gates * hidden, hidden), -1, 1),
        "B": _maybe(g, x, ways, 2 * gates * hidden),
        "sequence_lens": g.one(None, None, g.integers((batch,), 1, length)),
        "initial_h": _maybe(g, x, ways, batch, hidden),
        "initial_c": _maybe(g, x, ways, batch, hidden),
        "P": g.one(None, None, _maybe(g, x, ways, 3 * hidden)),
        "activations": g.one(None, None, None, functions),
        "clip": g.one(None, None, None, 0.5),
        "hidden_size": hidden,
        "direction": direction,
        "layout": None,
        "outputs": g.between(1, 3 if op == "LSTM" else 2),
    }


@recipe("Attention", (4,))
def _attention(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    batch, heads, rows, width = x.shape
    shared = _divisor(g, heads)
    keys = g.size()
    mask = g.one(None, g.values((rows, keys), x.dtype), np.tri(rows, keys, g.between(0, 2), bool))
    left_alone = "softmax_precision qk_matmul_output_mode q_num_heads kv_num_heads"
    return Arguments.fromkeys(left_alone.split()) | {
        "K": g.data((batch, shared, keys, width), x.dtype),
        "V": g.data((batch, shared, keys, g.size()), x.dtype),
        "attn_mask": mask,
        "scale": g.one(None, 0.5, 2),
        "softcap": g.one(None, None, 2),
    }


@recipe("RotaryEmbedding", (4,), lambda _, shape: (*shape[:3], 2 * shape[3]))
def _rotary(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    batch, _, length, width = x.shape
    turned = g.one(width, 2 * g.between(1, max(1, width // 2)))
    places = g.one(None, g.integers((batch, length), 0, 8))
    angles = g.numbers((batch, length, turned // 2) if places is None else (9, turned // 2), -3, 3)
    return {
        "cos_cache": np.cos(angles),
        "sin_cache": np.sin(angles),
        "position_ids": places,
        "rotary_embedding_dim": None if turned == width else turned,
        "num_heads": None,
    }


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", (2, 2, 3, 4))
def _loss(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    classes = x.shape[1]
    labels = g.input(g.integers((x.shape[0], *x.shape[2:]), 0, classes - 1))
    weights = g.one(None, _positive(g, classes))
    return {"operands": [x, labels, weights], "ignore_index": g.one(None, 0, classes - 1)}


def grid(g: RandomGraphBuilder, dtype: np.dtype[np.generic], *shape: int) -> tuple[Array, Array]:
    """Return a quantiser's scale and zero point."""
    scale = _positive(g, *shape) / g.one(4, 16, 50) if g.chance(0.7) else np.full(shape, g.one(0.5, 0.0625))
    middle = 128 if dtype == np.uint8 else 0
    zero = g.integers(shape, middle - 20, middle + 20) if g.chance(0.7) else np.zeros(shape)
    return np.asarray(scale, np.float32), np.asarray(np.abs(zero) if dtype.kind == "u" else zero, dtype)


@recipe("QuantizeLinear DequantizeLinear", ANY_AXIS)
def _quantiser(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    is_in = op == "QuantizeLinear"
    axis = g.axis(x.rank)
    narrow = (
        np.dtype(g.one("uint8", "int8", *(["int16", "uint16"] if (g.opset >= 21) else [])))
        if is_in
        else x.dtype
    )
    block = g.one(0, 0, 2) if g.opset >= 21 else 0
    blocks = [-(-size // 2) if at == axis % x.rank else size for at, size in enumerate(x.shape)]
    scale, zero = grid(
        g, narrow, *(blocks if block else g.one((), (x.shape[axis],)) if g.opset >= 13 else ())
    )
    if x.dtype == np.int32 or g.chance(0.2):
        return {"operands": [x, scale], "axis": axis, "block_size": block or None}
    return {"operands": [x, scale, zero], "axis": axis, "block_size": block or None}


@recipe("MatMulInteger QLinearMatMul", (2, 2, 3, 4))
@recipe("ConvInteger QLinearConv", (3, 4, 4), roomy)
def _integer_kernel(g: RandomGraphBuilder, op: str, x: Sketched) -> Arguments:
    if x.dtype.itemsize != 1 or x.dtype.kind == "b":
        raise NotValidError
    narrow = np.dtype(g.one("int8", "uint8"))
    made = convolution(g, op, x) if "Conv" in op else {"W": np.empty(_right_operand(g, x))}
    weight = g.values(made.pop("W").shape, narrow)
    per_map = (len(weight),) if op == "QLinearConv" and g.chance(0.4) else ()
    first = grid(g, x.dtype)
    second = grid(g, narrow, *per_map)
    if op.endswith("Integer"):
        return made | {"operands": [x, weight, g.one(None, first[1]), g.one(None, second[1])]}
    bias = g.one(None, g.integers((len(weight),), -99, 99))
    return made | {"operands": [x, *first, weight, *second, *grid(g, x.dtype)], "B": bias}
