"""Element-wise operators, reductions and matrix products."""

import math
from collections.abc import Callable
from functools import partial

from bringup.formats.emit import Emitter, Tensor
from bringup.formats.megengine.call import Converters, MgeCall, known

Formula = Callable[..., Tensor]  # It takes the Emitter, and then the operands.
_EVERY_AXIS = 2**31 - 1


def _node(op: str) -> Formula:
    return lambda emit, *operands: emit(op, *operands)


def _gelu(emit: Emitter, x: Tensor) -> Tensor:
    """x * (1 + erf(x / sqrt(2))) / 2"""
    erf = emit("Erf", emit("Div", x, emit.constant(math.sqrt(2), x.dtype)))
    return emit(
        "Mul", emit("Mul", x, emit("Add", erf, emit.constant(1, x.dtype))), emit.constant(0.5, x.dtype)
    )


def _after_add(op: str) -> Formula:
    return lambda emit, a, b: emit(op, emit("Add", a, b))


_ACTIVATIONS = {"RELU": "Relu", "SIGMOID": "Sigmoid", "TANH": "Tanh", "H_SWISH": "HardSwish"}
_SAME_NAMES = "Abs Add Ceil Exp Floor Log Max Min Mul Pow Sqrt Sub".split()
MODES: dict[str, Formula] = {
    **{op.upper(): _node(op) for op in _SAME_NAMES},
    **{mode: _node(op) for mode, op in _ACTIVATIONS.items()},
    **{f"FUSE_ADD_{mode}": _after_add(op) for mode, op in _ACTIVATIONS.items()},
    "NEGATE": _node("Neg"),
    "TRUE_DIV": _node("Div"),
    "RELU6": lambda emit, x: emit("Clip", x, emit.constant(0, x.dtype), emit.constant(6, x.dtype)),
    "HSIGMOID": lambda emit, x: emit("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "PRELU": _node("PRelu"),
    "SQUARE": lambda emit, x: emit("Mul", x, x),
    "GELU": _gelu,
    "SILU": lambda emit, x: emit("Mul", x, emit("Sigmoid", x)),
    "FUSE_MUL_ADD3": lambda emit, a, b, c: emit("Add", emit("Mul", a, b), c),
    "FUSE_MUL_ADD4": lambda emit, a, b, c, d: emit("Add", emit("Mul", a, b), emit("Mul", c, d)),
}


def activated(call: MgeCall, x: Tensor) -> Tensor:
    op = call.choose("nonlineMode", {"IDENTITY": None, **_ACTIVATIONS})
    return call.emit(op, x) if op else x


def _elemwise(call: MgeCall, *operands: Tensor) -> Tensor:
    return call.choose("mode", MODES)(call.emit, *operands)


def _reduce(call: MgeCall, x: Tensor, target: Tensor | None = None) -> Tensor:
    kinds = {"SUM": "Sum", "PRODUCT": "Prod", "MIN": "Min", "MAX": "Max", "MEAN": "Mean"}
    op = "Reduce" + call.choose("mode", kinds)
    call.require("data_type", "DEFAULT", "FLOAT_O16xC32")  # The latter sums in float32, and gives float16.
    if target is None:
        axes = [x.axis(call.take("axis"))]
    else:  # It reduces to a shape. That of one element stands for any rank.
        call.require("axis", _EVERY_AXIS)
        sizes = known(target, "shape")
        axes = [axis for axis in range(x.rank) if sizes == [1] or sizes[axis] == 1]
    y = call.emit(op, x, call.emit.constant(axes)) if axes else x
    return call.reshaped(call.emit.cast(y, call.result.dtype), call.result.dims)


def _matrix_product(call: MgeCall, a: Tensor, b: Tensor, *, batched: bool) -> Tensor:
    call.require("format", "DEFAULT")
    call.require("compute_mode", "DEFAULT", "FLOAT32")
    flip_a = call.take("transposeA")
    flip_b = call.take("transposeB")
    if not batched:
        return call.emit("Gemm", a, b, transA=int(flip_a), transB=int(flip_b))
    a, b = (call.emit.transpose(x, [0, 2, 1]) if flip else x for x, flip in ((a, flip_a), (b, flip_b)))
    return call.emit("MatMul", a, b)


CONVERTERS: Converters = {
    "Elemwise": _elemwise,
    "PowC": lambda call, x: call.emit("Pow", x, call.emit.constant(call.take("exp"), x.dtype)),
    "Reduce": _reduce,
    "MatrixMul": partial(_matrix_product, batched=False),
    "BatchedMatrixMul": partial(_matrix_product, batched=True),
    "SoftmaxForward": lambda call, x: call.emit("Softmax", x, axis=call.take("axis")),
    "TypeCvt": lambda call, x: call.emit.cast(x, call.result.dtype),
}
