"""PyTorch calls and patterns, as lines of Python. Eager PyTorch tells which of the drawn ones are valid."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bringup.fuzzing.draws import Draws, NotValidError, Shape


@dataclass(frozen=True)
class Variable:
    """A tensor of a script. It prints as its name."""

    text: str
    value: torch.Tensor

    def __str__(self) -> str:
        return self.text

    @property
    def shape(self) -> Shape:
        return tuple(self.value.shape)

    @property
    def rank(self) -> int:
        return self.value.ndim


class Script(Draws):
    def __init__(self, key: str, changed: Sequence[int] = ()) -> None:
        super().__init__(key, changed)
        self.inputs: dict[str, torch.Tensor] = {}
        self.weights: dict[str, torch.Tensor] = {}
        self.lines: list[str] = []
        self.results: list[str] = []
        self._scope: dict[str, Any] = {"torch": torch, "F": torch.nn.functional}

    def data(self, shape: Sequence[int], dtype: str = "float32") -> Variable:
        return self._held(self.inputs, f"x{len(self.inputs)}", self.values(shape, np.dtype(dtype)))

    def weight(self, *shape: int, low: float = -1) -> Variable:
        return self._held(self.weights, f"w{len(self.weights)}", np.float32(self.numbers(shape, low, 1.5)))

    def indices(self, shape: Sequence[int], size: int) -> Variable:
        return self._held(self.inputs, f"x{len(self.inputs)}", self.integers(shape, 0, size - 1))

    def like(self, x: Variable, broadcast: bool = True) -> Variable:
        shape = self.one(x.shape, self.broadcasting_to(x.shape)) if broadcast else x.shape
        return self.data(shape, str(x.value.dtype).removeprefix("torch."))

    def __call__(self, expression: str) -> Variable:
        """Add a line. It is made of the templates below and of numbers, never of a user's text."""
        try:
            value = eval(expression, self._scope)
        except Exception as error:
            raise NotValidError from error
        if not isinstance(value, torch.Tensor) or value.numel() > 1 << 14:
            raise NotValidError
        self._scope[name := f"v{len(self.lines)}"] = value
        self.lines.append(f"{name} = {expression}")
        self.results = [one for one in self.results if one not in expression] + [name]
        return Variable(name, value)

    def _held(self, place: dict[str, torch.Tensor], name: str, array: Any) -> Variable:
        place[name] = torch.from_numpy(np.array(array))
        self._scope[name] = place[name].clone()
        return Variable(name, self._scope[name])

    # Arguments, as they are written.
    def flag(self) -> bool:
        return self.chance(0.5)

    def number(self) -> Any:
        return self.one(0.25, 0.5, 1.5, 2, 3, -0.5, -2)

    def window(self, x: Variable) -> str:
        kernel = self.several(x.rank - 2, 1, 3)
        pads = [self.between(0, size // 2) for size in kernel]
        return f"{kernel}, stride={self.several(x.rank - 2, 1, 3)}, padding={pads}"


@dataclass(frozen=True)
class CallTemplate:
    write: Callable[[Script, Variable], str]
    ranks: tuple[int, ...] = (1, 2, 2, 3, 3, 4)
    dtypes: tuple[str, ...] = ("float32",)


_NUMBERS = ("float32", "float32", "float32", "int32", "int64", "uint8", "float16")
_INTEGERS, _IMAGES = ("int32", "int64", "uint8"), (3, 4, 4, 4)
_ANY = CallTemplate.ranks


def _convolution(g: Script, x: Variable, name: str = "conv") -> str:
    groups = g.one(1, 1, x.shape[1])
    kernel = g.several(x.rank - 2, 1, 3)
    ways = x.rank - 2
    maps = groups * g.between(1, 3)
    shape = (maps, x.shape[1] // groups) if name == "conv" else (x.shape[1], maps // groups)
    more = f"stride={g.several(ways, 1, 2)}, padding={g.several(ways, 0, 1)}, dilation={g.one(1, 1, 2)}"
    weights = f"{g.weight(*shape, *kernel)}, {g.one(None, g.weight(maps))}"
    return f"F.{name}{ways}d({x}, {weights}, {more}, groups={groups})"


def _interpolation(g: Script, x: Variable) -> str:
    smooth = ("linear", "bilinear")[x.rank == 4]
    mode = g.one("nearest", "nearest-exact", "area", smooth, smooth, "bicubic")
    size = g.one(
        f"size={g.several(x.rank - 2, 1, 11)}", f"scale_factor={g.one(0.5, 0.75, 1.5, 1.7, 2.0, 3.0)}"
    )
    corners = f", align_corners={g.flag()}" if mode in (smooth, "bicubic") else ""
    return f"F.interpolate({x}, {size}, mode={mode!r}{corners})"


def _batch_norm(g: Script, x: Variable) -> str:
    mean, spread, scale, shift = (g.weight(x.shape[1], low=low) for low in (-1, 0.3, -1, -1))
    return f"F.batch_norm({x}, {mean}, {spread}, {scale}, {shift}, eps={g.one(1e-5, 0.5)})"


def _addmm(g: Script, x: Variable) -> str:
    bias = g.weight(*g.broadcasting_to((x.shape[0], columns := g.size())))
    scales = f"beta={g.one(1, g.number())}, alpha={g.one(1, g.number())}"
    return f"torch.addmm({bias}, {x}, {g.weight(x.shape[1], columns)}, {scales})"


def _linear(g: Script, x: Variable) -> str:
    return f"F.linear({x}, {g.weight(size := g.size(), x.shape[-1])}, {g.one(None, g.weight(size))})"


def _along(write: Callable[[Script, Variable, int], str], dtypes: tuple[str, ...] = _NUMBERS) -> CallTemplate:
    return CallTemplate(lambda g, x: write(g, x, g.axis(x.rank)), _ANY, dtypes)


def _each(names: str, make: Callable[[str], CallTemplate]) -> dict[str, CallTemplate]:
    return {name: make(name) for name in names.split()}


CALLS: dict[str, CallTemplate] = {
    **_each(
        "acos asinh atan ceil cos erf exp expm1 floor frac log log1p reciprocal round rsqrt sigmoid sin sqrt "
        "tanh trunc",
        lambda f: CallTemplate(lambda g, x: f"torch.{f}({x})"),
    ),
    **_each("abs neg relu sign", lambda f: CallTemplate(lambda g, x: f"torch.{f}({x})", _ANY, _NUMBERS)),
    **_each(
        "hardsigmoid hardswish logsigmoid mish selu silu", lambda f: CallTemplate(lambda g, x: f"F.{f}({x})")
    ),
    **_each(
        "celu elu hardshrink leaky_relu softplus softshrink",
        lambda f: CallTemplate(lambda g, x: f"F.{f}({x}, {g.number()})"),
    ),
    **_each(
        "atan2 copysign eq ge lt maximum minimum mul",
        lambda f: CallTemplate(lambda g, x: f"torch.{f}({x}, {g.like(x)})", _ANY, _NUMBERS),
    ),
    **_each(
        "add rsub sub",
        lambda f: CallTemplate(
            lambda g, x: f"torch.{f}({x}, {g.one(g.like(x), 2)}, alpha={g.one(1, 2, 3)})", _ANY, _NUMBERS
        ),
    ),
    **_each(
        "floor_divide fmod pow remainder",
        lambda f: CallTemplate(lambda g, x: f"torch.{f}({x}, {g.one(2, 3, -2, 0.5, -1.5)})", _ANY, _NUMBERS),
    ),
    **_each(
        "bitwise_and bitwise_left_shift bitwise_right_shift bitwise_xor",
        lambda f: CallTemplate(lambda g, x: f"torch.{f}({x}, {g.between(0, 4)})", _ANY, _INTEGERS),
    ),
    **_each(
        "amax amin logsumexp mean sum",
        lambda f: CallTemplate(
            lambda g, x: f"torch.{f}({x}, {g.axes(x.rank)}, keepdim={g.flag()})", _ANY, _NUMBERS
        ),
    ),
    **_each(
        "std var",
        lambda f: CallTemplate(lambda g, x: f"torch.{f}({x}, {g.axes(x.rank)}, correction={g.one(0, 1)})"),
    ),
    **_each(
        "all any argmax argmin prod",
        lambda f: _along(lambda g, x, at: f"torch.{f}({x}, {at}, keepdim={g.flag()})"),
    ),
    **_each(
        "cumprod cumsum log_softmax softmax",
        lambda f: _along(lambda g, x, at: f"torch.{f}({x}, {at})", ("float32",)),
    ),
    **_each(
        "tril triu",
        lambda f: CallTemplate(lambda g, x: f"torch.{f}({x}, {g.between(-2, 2)})", (2, 3), _NUMBERS),
    ),
    **_each(
        "adaptive_avg_pool2d adaptive_max_pool2d",
        lambda f: CallTemplate(lambda g, x: f"F.{f}({x}, {g.several(2, 1, 5)})", (3, 4)),
    ),
    "div": CallTemplate(
        lambda g, x: f"torch.div({x}, {g.one(2, -3, 0.75)}, rounding_mode={g.one(None, 'floor', 'trunc')!r})",
        _ANY,
        _NUMBERS,
    ),
    "clamp": CallTemplate(
        lambda g, x: f"torch.clamp({x}, {g.one(None, -1, 0, 2)}, {g.one(1, 6, -0.5)})", _ANY, _NUMBERS
    ),
    "hardtanh": CallTemplate(lambda g, x: f"F.hardtanh({x}, {g.one(-2, 0, 0.5)}, {g.one(1, 6)})"),
    "gelu": CallTemplate(lambda g, x: f"F.gelu({x}, approximate={g.one('none', 'tanh')!r})"),
    "prelu": CallTemplate(lambda g, x: f"F.prelu({x}, {g.weight(g.one(1, x.shape[1]))})", (2, 3, 4)),
    "glu": _along(lambda g, x, at: f"F.glu({x}, {at})", ("float32",)),
    "to": CallTemplate(
        lambda g, x: f"{x}.abs().to(torch.{g.one('bool', 'int32', 'uint8', 'float16')}).float()"
    ),
    "where": CallTemplate(
        lambda g, x: f"torch.where({x} > 0, {g.like(x)}, {g.one(g.like(x), 2)})", _ANY, _NUMBERS
    ),
    "masked_fill": CallTemplate(lambda g, x: f"{x}.masked_fill({g.like(x)} > 0, {g.number()})"),
    "flip": CallTemplate(lambda g, x: f"torch.flip({x}, {g.axes(x.rank)})", _ANY, _NUMBERS),
    "roll": _along(lambda g, x, at: f"torch.roll({x}, {g.between(-9, 9)}, {at})"),
    "permute": CallTemplate(
        lambda g, x: f"{x}.permute({g.shuffled(range(x.rank))}).reshape(-1)", (2, 3, 4), _NUMBERS
    ),
    "repeat": CallTemplate(lambda g, x: f"{x}.repeat({g.several(x.rank + g.flag(), 1, 2)})", _ANY, _NUMBERS),
    "repeat_interleave": _along(lambda g, x, at: f"torch.repeat_interleave({x}, {g.between(1, 3)}, {at})"),
    "slice": CallTemplate(
        lambda g, x: f"{x}[..., {g.between(-4, 2)}:{g.one('', -1, 99)}:{g.between(1, 3)}] + 1"
    ),
    "cat": _along(lambda g, x, at: f"torch.cat([{x}, {g.like(x, False)}, {x}], {at})"),
    "stack": _along(lambda g, x, at: f"torch.stack([{x}, {g.like(x, False)}], {at})"),
    "chunk": _along(lambda g, x, at: f"torch.chunk({x}, {g.between(2, 3)}, {at})[-1] + 1"),
    "unfold": _along(lambda g, x, at: f"{x}.unfold({at}, {g.between(1, 3)}, {g.between(1, 2)}) + 1"),
    "sort": _along(
        lambda g, x, at: f"torch.sort({x}, dim={at}, descending={g.flag()}, stable=True)[{int(g.flag())}]"
    ),
    "topk": _along(
        lambda g, x, at: f"torch.topk({x}, {g.between(1, x.shape[at])}, {at}, largest={g.flag()})[0]"
    ),
    "gather": _along(lambda g, x, at: f"torch.gather({x}, {at}, {g.indices(x.shape, x.shape[at])})"),
    "index_select": _along(lambda g, x, at: f"torch.index_select({x}, {at}, {g.indices((3,), x.shape[at])})"),
    "scatter_add": _along(
        lambda g, x, at: f"{x}.scatter_add({at}, {g.indices(x.shape, x.shape[at])}, {g.like(x, False)})"
    ),
    "index_put": CallTemplate(
        lambda g, x: f"{x}.index_put(({g.indices((4,), x.shape[0])},), {g.data(())}, accumulate={g.flag()})"
    ),
    "pad": CallTemplate(
        lambda g, x: (
            f"F.pad({x}, {g.several(2 * (x.rank - 2), g.one(0, 0, -1), 2)}, "
            + g.one("mode='reflect')", "mode='replicate')", "mode='circular')", f"value={g.number()})")
        ),
        _IMAGES,
    ),
    "pixel_shuffle": CallTemplate(lambda g, x: f"F.pixel_shuffle({x}.repeat(1, 4, 1, 1), 2)", (4,)),
    "interpolate": CallTemplate(_interpolation, _IMAGES),
    "grid_sample": CallTemplate(
        lambda g, x: (
            f"F.grid_sample({x}, {g.data((x.shape[0], 2, 3, 2))} * 0.41, align_corners={g.flag()}, "
            f"padding_mode={g.one('zeros', 'border', 'reflection')!r})"
        ),
        (4,),
    ),
    "avg_pool": CallTemplate(
        lambda g, x: (
            f"F.avg_pool{x.rank - 2}d({x}, {g.window(x)}, ceil_mode={g.flag()}, count_include_pad={g.flag()})"
        ),
        _IMAGES,
    ),
    "max_pool": CallTemplate(
        lambda g, x: (
            f"F.max_pool{x.rank - 2}d({x}, {g.window(x)}, dilation={g.one(1, 1, 2)}, ceil_mode={g.flag()})"
        ),
        _IMAGES,
    ),
    "conv": CallTemplate(_convolution, _IMAGES),
    "conv_transpose": CallTemplate(lambda g, x: _convolution(g, x, "conv_transpose"), _IMAGES),
    "linear": CallTemplate(_linear),
    "addmm": CallTemplate(_addmm, (2,)),
    "matmul": CallTemplate(
        lambda g, x: f"{x} @ {g.data(g.one((x.shape[-1],), (*x.shape[:-2], x.shape[-1], g.size())))}"
    ),
    "batch_norm": CallTemplate(_batch_norm, (2, *_IMAGES)),
    "layer_norm": CallTemplate(
        lambda g, x: (
            f"F.layer_norm({x}, {(shape := x.shape[g.axis(x.rank) :])}, {g.one(None, g.weight(*shape))}, "
            f"eps={g.one(1e-3, 0.5)})"
        )
    ),
    "group_norm": CallTemplate(
        lambda g, x: f"F.group_norm({x}, {g.one(1, 2, x.shape[1])}, eps={g.one(1e-3, 0.5)})", _IMAGES
    ),
    "normalize": _along(lambda g, x, at: f"F.normalize({x}, p={g.one(1, 2, 3)}, dim={at})", ("float32",)),
    "scaled_dot_product_attention": CallTemplate(
        lambda g, x: (
            f"F.scaled_dot_product_attention({x}, {g.like(x, False)}, {g.like(x, False)}, "
            f"is_causal={g.flag()}, scale={g.one(None, 0.5)})"
        ),
        (3, 4),
    ),
}


def first_operand(g: Script, call: CallTemplate) -> Variable:
    shape = g.shape(g.one(*call.ranks))
    return g.data([*shape[:2], *(size + 2 for size in shape[2:])], g.one(*call.dtypes))


def _then(g: Script, x: Variable, *names: str) -> Variable:
    return g(CALLS[g.one(*names)].write(g, x))


def _convolution_and_more(g: Script) -> None:
    """Delegates keep a convolution's result with its channels last, and what follows must allow for that."""
    x = first_operand(g, CallTemplate(_convolution, (4,)))
    y = _then(g, _then(g, x, "pad") if g.chance(0.3) else x, "conv")
    y = _then(g, y, "batch_norm", "relu", "hardtanh", "add") if g.chance(0.5) else y
    _then(g, y, *(name for name, call in CALLS.items() if 4 in call.ranks))


def _product_and_more(g: Script) -> None:
    x = g.data((size := g.between(2, 5), size))
    y = _then(g, g(f"{x}.t()") if g.chance(0.4) else x, "linear", "addmm", "matmul")
    _then(
        g, g(f"{y} {g.one('+', '*', '-')} {g.weight(*g.broadcasting_to(y.shape))}"), "relu", "gelu", "softmax"
    )


def _layer_norm(g: Script) -> None:
    x = g.data(g.shape(3))
    centred = g(f"{x} - {x}.mean({g.usually(-1, 1)}, keepdim=True)")
    spread = g(f"{centred}.pow({g.usually(2, 4)}).mean({g.usually(-1, 0)}, keepdim=True)")
    g(f"{g.usually(centred, x)} * torch.rsqrt({spread} + {g.usually(1e-3, 0.5)}) * {g.weight(x.shape[-1])}")


def _gelu(g: Script) -> None:
    x = _then(g, g.data(g.shape(2)), "linear")
    gate = g(f"torch.erf({x} * {g.usually(math.sqrt(0.5), 0.5)}) + {g.usually(1, 2)}")
    g(f"{g.usually(x, g.like(x, False))} * {g.usually(0.5, 0.25)} * {gate}")


def _attention(g: Script) -> None:
    size = g.between(2, 4)  # Equal sizes let any order of axes multiply.
    q, k, v = (g.data((size,) * 4) for _ in "qkv")
    scores = g(
        f"{q} @ {k}.transpose({g.usually('-2, -1', '1, 2')}) {g.usually('/', '*')} {g.usually(2.0, -2.0)}"
    )
    scores = g(f"{scores} {g.usually('+', '-')} {g.like(scores)}") if g.chance(0.5) else scores
    g(f"{scores}.softmax({g.usually(-1, -2, 1)}) @ {v}")


def _writes_to_views(g: Script) -> None:
    x = g(f"{g.data((size := g.between(2, 6), size))}.clone()")
    view = g.one("[1:]", "[:, ::2]", ".t()", ".view(-1)", ".diagonal()", "[0]")
    source = g.one(f"{x}{view}.flip(0)", f"{x}{view}.roll(1)", f"{x}{view} * 2", f"{x}.sum()")
    g(f"{x}{view}.{g.one('add_', 'copy_', 'mul_')}({source})")
    g(f"{x} + 1")


PATTERNS: dict[str, Callable[[Script], None]] = {
    function.__name__.strip("_").replace("_", "-") + "-pattern": function
    for function in (
        _convolution_and_more,
        _product_and_more,
        _layer_norm,
        _gelu,
        _attention,
        _writes_to_views,
    )
}
