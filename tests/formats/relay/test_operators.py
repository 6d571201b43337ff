"""Each Relay operator against numpy or torch."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bringup.formats.relay.operators import OPERATORS
from tests.formats.relay.support import module, read, run

pytestmark = pytest.mark.toolchain

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


ARRAYS = {
    "x": normal(2, 3, 4),
    "y": normal(3, 1),
    "pos": np.abs(normal(2, 3, 4)) + 0.1,
    "ints": np.array([[-7, 7, 2], [9, -1, 0]], np.int32),
    "p": normal(2, 3) > 0,
    "q": normal(3) > 0,
    "g3": normal(3),
    "b3": normal(3),
    "v3": np.abs(normal(3)),
    "g4": normal(4),
    "b4": normal(4),
    "v4": np.abs(normal(4)),
    "m": normal(5, 4),
    "n": normal(2, 4),
    "batch": normal(2, 5, 4),
    "line": normal(2, 4, 9),
    "image": normal(2, 4, 8, 7),
    "cube": normal(1, 2, 4, 6, 4),
    "w1": normal(6, 2, 3),
    "w2": normal(6, 4, 3, 2),
    "w3": normal(3, 2, 2, 3, 1),
    "deep": normal(4, 2, 3, 3),
    "bytes": RANDOM.integers(-128, 127, (3, 4)).astype(np.int8),
}
ARRAYS |= {
    "nhwc": ARRAYS["image"].transpose(0, 2, 3, 1).copy(),
    "hwio": ARRAYS["w2"].transpose(2, 3, 1, 0).copy(),
    "hwoi": ARRAYS["deep"].transpose(2, 3, 0, 1).copy(),
}


def last(tensor):
    return tensor.permute(0, 2, 3, 1)


def adaptive(kind, array, size):
    return getattr(F, f"adaptive_{kind}_pool{len(size)}d")(torch.tensor(array), size)


def batch_norm(x, g, b, mean, var, axis, eps):
    return F.batch_norm(x.movedim(axis, 1), mean, var, g, b, eps=eps).movedim(1, axis)


# The parameters of each function are the arrays that it takes, as torch tensors.
CASES = {
    **{
        f"{name}(%x)": lambda x, name=name: getattr(torch, name)(x)
        for name in "abs ceil floor exp erf sigmoid tanh sign sin cos negative zeros_like ones_like".split()
    },
    **{
        f"{name}(%pos)": lambda pos, name=name: getattr(torch, name)(pos) for name in ("log", "sqrt", "rsqrt")
    },
    **{
        f"{name}(%x, %y)": lambda x, y, name=name: getattr(torch, name)(x, y)
        for name in "add subtract multiply divide maximum minimum less greater".split()
    },
    **{
        f"{name}(%ints, 2)": lambda ints, name=name: getattr(np, name)(ints.numpy(), 2)
        for name in "equal not_equal less_equal greater_equal".split()
    },
    **{
        f"{name}(%x, axis=[0, -1], keepdims=True)": lambda x, name=name: getattr(np, name)(
            x.numpy(), (0, 2), keepdims=True
        )
        for name in "sum mean max min prod".split()
    },
    "divide(%ints, 2)": lambda ints: torch.div(ints, 2, rounding_mode="trunc"),
    "power(%pos, %y)": lambda pos, y: pos**y,
    "logical_and(%p, %q)": lambda p, q: p & q,
    "logical_or(%p, %q)": lambda p, q: p | q,
    "logical_not(%p)": lambda p: ~p,
    "where(%p, %ints, -1)": lambda p, ints: torch.where(p, ints, -1),
    "copy(%x)": lambda x: x,
    "annotation.stop_fusion(%x)": lambda x: x,
    "nn.relu(%x)": lambda x: x.relu(),
    "nn.leaky_relu(%x, alpha=0.2f)": lambda x: F.leaky_relu(x, 0.2),
    "nn.prelu(%x, %g3)": lambda x, g3: F.prelu(x, g3),
    "nn.dropout(%x, rate=0.9f).0": lambda x: x,
    "clip(%x, a_min=-0.5f, a_max=inff)": lambda x: x.clamp(min=-0.5),
    "clip(%ints, a_min=-3.4e+38f, a_max=3f)": lambda ints: ints.clamp(max=3),
    'cast(multiply(%x, 3f), dtype="int64")': lambda x: (x * 3).long(),
    "cast_like(%ints, %x)": lambda ints: ints.float(),
    "mean(%x)": lambda x: x.mean(),
    "mean(%x, axis=[1], exclude=True)": lambda x: x.mean((0, 2)),
    "variance(%x, mean(%x, axis=[1], keepdims=True), axis=[1], unbiased=True)": lambda x: x.var(1),
    "argmax(%x, axis=[1])": lambda x: x.argmax(1).int(),
    "argmin(%x)": lambda x: x.argmin().int(),
    "argmax(%x, axis=[0, 2], keepdims=True)": lambda x: (
        x.transpose(0, 1).flatten(1).argmax(1).view(1, 3, 1).int()
    ),
    "nn.softmax(%x)": lambda x: x.softmax(-1),
    "nn.softmax(%x, axis=1)": lambda x: x.softmax(1),
    "nn.log_softmax(%x, axis=0)": lambda x: x.log_softmax(0),
    "nn.dense(%n, %m, units=5)": lambda n, m: F.linear(n, m),
    "nn.dense(%x, %m, units=None)": lambda x, m: F.linear(x, m),
    'nn.dense(%bytes, %bytes, out_dtype="int32")': lambda bytes: bytes.int() @ bytes.int().T,
    "nn.matmul(%m, %m, transpose_a=True)": lambda m: m.T @ m,
    "nn.batch_matmul(%x, %batch)": lambda x, batch: x @ batch.mT,
    "nn.batch_matmul(%x, %x, transpose_a=True, transpose_b=False)": lambda x: x.mT @ x,
    "nn.bias_add(%x, %b3)": lambda x, b3: x + b3[:, None],
    "nn.bias_add(%x, %b4, axis=-1)": lambda x, b4: x + b4,
    "nn.batch_norm(%x, %g3, %b3, %b3, %v3).0": lambda x, g3, b3, v3: batch_norm(x, g3, b3, b3, v3, 1, 1e-5),
    "nn.batch_norm(%nhwc, %g4, %b4, %g4, %v4, axis=3, epsilon=0.5f, scale=False).0": (
        lambda nhwc, g4, b4, v4: batch_norm(nhwc, None, b4, g4, v4, 3, 0.5)
    ),
    "nn.layer_norm(%x, %g4, %b4)": lambda x, g4, b4: F.layer_norm(x, [4], g4, b4),
    "nn.layer_norm(%x, %g3, %b3, axis=1, center=False)": lambda x, g3: F.layer_norm(x.mT, [3], g3).mT,
    "nn.instance_norm(%image, %g4, %b4)": lambda image, g4, b4: F.instance_norm(image, weight=g4, bias=b4),
    "nn.lrn(%image, size=3, alpha=0.5f)": lambda image: F.local_response_norm(image, 3, 0.5, 0.75, 2),
    "nn.conv1d(%line, %w1, groups=2, strides=[2], padding=[1, 2])": (
        lambda line, w1: F.conv1d(F.pad(line, (1, 2)), w1, stride=2, groups=2)
    ),
    "nn.conv2d(%image, %w2, strides=[2, 1], padding=[1, 0, 2, 3], dilation=[1, 2], channels=6)": (
        lambda image, w2: F.conv2d(F.pad(image, (0, 3, 1, 2)), w2, stride=(2, 1), dilation=(1, 2))
    ),
    'nn.conv2d(%nhwc, %hwio, padding=[2, 1], data_layout="NHWC", kernel_layout="HWIO")': (
        lambda image, w2: last(F.conv2d(image, w2, padding=(2, 1)))
    ),
    'nn.conv2d(%nhwc, %hwoi, groups=4, channels=8, data_layout="NHWC", kernel_layout="HWOI")': (
        lambda image, deep: last(F.conv2d(image, deep.reshape(8, 1, 3, 3), groups=4))
    ),
    "nn.conv3d(%cube, %w3, padding=[1])": lambda cube, w3: F.conv3d(cube, w3, padding=1),
    "nn.conv2d_transpose(%image, %deep, strides=[2, 2], padding=[1, 1], output_padding=[1, 0])": (
        lambda image, deep: F.conv_transpose2d(image, deep, stride=2, padding=1, output_padding=(1, 0))
    ),
    "nn.max_pool1d(%line, pool_size=[2], strides=[2], ceil_mode=True)": lambda line: F.max_pool1d(
        line, 2, ceil_mode=True
    ),
    'nn.max_pool2d(%nhwc, pool_size=[3, 3], strides=[2, 2], padding=[0, 0, 1, 1], layout="NHWC")': (
        lambda image: last(F.max_pool2d(F.pad(image, (0, 1, 0, 1), value=-np.inf), 3, 2))
    ),
    "nn.max_pool3d(%cube, pool_size=[2, 2, 2])": lambda cube: F.max_pool3d(cube, 2, 1),
    "nn.avg_pool1d(%line, pool_size=[3])": lambda line: F.avg_pool1d(line, 3, 1),
    "nn.avg_pool2d(%image, pool_size=[3, 3], padding=[1, 1])": (
        lambda image: F.avg_pool2d(image, 3, 1, 1, count_include_pad=False)
    ),
    "nn.avg_pool2d(%image, pool_size=[3], strides=[2], padding=[1], ceil_mode=True, count_include_pad=1)": (
        lambda image: F.avg_pool2d(image, 3, 2, 1, ceil_mode=True)
    ),
    "nn.avg_pool3d(%cube, pool_size=[2, 3, 2], strides=[2])": lambda cube: F.avg_pool3d(cube, (2, 3, 2), 2),
    "nn.global_avg_pool2d(%image)": lambda image: image.mean((2, 3), keepdim=True),
    'nn.global_max_pool2d(%nhwc, layout="NHWC")': lambda nhwc: nhwc.amax((1, 2), keepdim=True),
    **{
        f"nn.adaptive_{kind}_pool{len(size)}d(%{name}, output_size={size})": (
            lambda kind=kind, name=name, size=size: adaptive(kind, ARRAYS[name], size)
        )
        for kind in ("avg", "max")
        for name, size in (("line", [4]), ("image", [1, 1]), ("image", [3, 5]), ("cube", [2, 2, 1]))
    },
    "nn.upsampling(%image, scale_h=2f, scale_w=3f)": lambda image: F.interpolate(image, scale_factor=(2, 3)),
    'nn.upsampling(%image, scale_h=2f, scale_w=2f, method="bilinear", align_corners=True)': (
        lambda image: F.interpolate(image, scale_factor=2, mode="bilinear", align_corners=True)
    ),
    "reshape(%x, newshape=[0, -1, 2])": lambda x: x.reshape(2, 6, 2),
    "reshape(%x, newshape=[-3, 0])": lambda x: x.reshape(6, 4),
    "reshape(%x, newshape=[-4, 1, -1, -2])": lambda x: x.reshape(1, 2, 3, 4),
    "reshape_like(%w2, %batch, lhs_begin=1, lhs_end=2, rhs_begin=2)": lambda w2: w2,
    "reshape_like(%n, transpose(%n))": lambda n: n.reshape(4, 2),
    "nn.batch_flatten(%x)": lambda x: x.flatten(1),
    "transpose(%x)": lambda x: x.permute(2, 1, 0),
    "transpose(%x, axes=[1, -1, 0])": lambda x: x.permute(1, 2, 0),
    'layout_transform(%image, src_layout="NCHW", dst_layout="NHWC")': lambda nhwc: nhwc,
    "squeeze(%y)": lambda y: y[:, 0],
    "squeeze(%cube, axis=[0])": lambda cube: cube[0],
    "expand_dims(%x, axis=-2, num_newaxis=2)": lambda x: x[:, :, None, None],
    "concatenate((%x, %batch), axis=1)": lambda x, batch: torch.cat([x, batch], 1),
    "stack((%x, %pos), axis=-1)": lambda x, pos: torch.stack([x, pos], -1),
    "split(%x, indices_or_sections=2, axis=-1)": lambda x: x.chunk(2, -1),
    "split(%line, indices_or_sections=[2, 3], axis=2)": lambda line: line.tensor_split([2, 3], 2),
    "strided_slice(%x, begin=[1, 0], end=[2147483647, -1], strides=[1])": lambda x: x[1:, :-1],
    "strided_slice(%x, begin=[-1], end=[-9], strides=[-2], axes=[2])": lambda x: x.numpy()[..., ::-2],
    'strided_slice(%x, begin=[0, 1, -2], end=[-1, 1, 2], strides=[2], slice_mode="size")': lambda x: x[
        :, 1:2, -2:
    ],
    "take(%m, %ints, axis=0)": lambda m, ints: np.take(m.numpy(), ints, 0, mode="clip"),
    'take(%m, %ints, mode="wrap")': lambda m, ints: np.take(m.numpy(), ints, mode="wrap"),
    'take(%x, 2, axis=1, mode="fast")': lambda x: x[:, 2],
    "nn.pad(%n, 3, pad_width=[[0, 1], [2, 0]])": lambda n: F.pad(n, (2, 0, 0, 1), value=3),
    "nn.pad(%n, pad_width=[[0, 1], [2, 0]], pad_value=0.5f)": lambda n: F.pad(n, (2, 0, 0, 1), value=0.5),
    'nn.pad(%m, 0f, pad_width=[[1, 1], [2, 0]], pad_mode="reflect")': lambda m: np.pad(
        m, [(1, 1), (2, 0)], "reflect"
    ),
    "tile(%y, reps=[2, 1, 3])": lambda y: y.tile(2, 1, 3),
    "tile(%x, reps=[2])": lambda x: x.tile(2),
    "broadcast_to(%y, shape=[2, 3, 4])": lambda y: y.expand(2, 3, 4),
    'full(2, shape=[2, 3], dtype="float64")': lambda: np.full((2, 3), 2.0),
    'zeros(shape=[2], dtype="int64")': lambda: np.zeros(2, np.int64),
    'ones(shape=[2, 1], dtype="float32")': lambda: np.ones((2, 1), np.float32),
}


@pytest.mark.parametrize("call", CASES)
def test_operator(call, tmp_path):
    function = CASES[call]
    names = function.__code__.co_varnames[: function.__code__.co_argcount - len(function.__defaults__ or ())]
    expected = function(*(torch.tensor(ARRAYS[name]) for name in names))
    feeds = {name: ARRAYS[name] for name in re.findall(r"%(\w+)", call)}
    actual = run(read(tmp_path, module(call, feeds)), feeds)
    for got, want in zip(actual, expected if isinstance(expected, tuple) else [expected], strict=True):
        np.testing.assert_allclose(got, np.asarray(want), rtol=1e-4, atol=1e-5, strict=True)


def test_every_operator_has_a_case():
    assert set(OPERATORS) == {call.partition("(")[0] for call in CASES}
