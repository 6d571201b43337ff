"""Dumps test networks, each with inputs and MegEngine's outputs: `python networks.py FOLDER`.

This runs in MegEngine's environment. scripts/test-megengine starts it.
"""

import io
import sys
from pathlib import Path

import megengine as mge
import megengine.functional as F
import megengine.module as M
import numpy as np
from megengine.core._imperative_rt.core2 import apply
from megengine.core.ops.builtin import Elemwise
from megengine.core.tensor.dtype import qint8
from megengine.jit import trace
from megengine.utils.comp_graph_tools import GraphInference

FORMS = {
    "plain": {"optimize_for_inference": False},
    "as-traced": {"optimize_for_inference": False, "no_change_graph": True},
    "optimised": {},
    "fused": {"enable_fuse_conv_bias_nonlinearity": True},
    "fused-z": {"enable_fuse_conv_bias_nonlinearity": True, "enable_fuse_conv_bias_with_z": True},
    "no-grain": {"enable_fuse_grain": False, "enable_fuse_preprocess": True},
    "old-format": {"dump_format": "FBS"},
}


class Function(M.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(M.Module):
    def __init__(self, body, shortcut=None):
        super().__init__()
        self.body, self.shortcut = M.Sequential(*body), M.Sequential(*(shortcut or [M.Identity()]))

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def conv_bn(given, made, kernel, stride=1, groups=1):
    conv = M.Conv2d(given, made, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, M.BatchNorm2d(made)]


def basic_block(given, made, stride):
    body = [*conv_bn(given, made, 3, stride), M.ReLU(), *conv_bn(made, made, 3)]
    return [Residual(body, conv_bn(given, made, 1, stride) if stride > 1 else None), M.ReLU()]


def inverted_block(given, made, stride, expansion):
    wide = given * expansion
    body = [*conv_bn(given, wide, 1), Function(F.relu6)] if expansion > 1 else []
    body += [*conv_bn(wide, wide, 3, stride, wide), Function(F.relu6), *conv_bn(wide, made, 1)]
    return [Residual(body)] if stride == 1 and given == made else body


def resnet18():
    layers = [*conv_bn(3, 64, 7, 2), M.ReLU(), M.MaxPool2d(3, 2, 1)]
    for given, made in [(64, 64), (64, 128), (128, 256), (256, 512)]:
        layers += [*basic_block(given, made, made // given), *basic_block(made, made, 1)]
    return M.Sequential(*layers, M.AvgPool2d(7), Function(lambda x: F.flatten(x, 1)), M.Linear(512, 1000))


def mobilenet_v2():
    layers, given = [*conv_bn(3, 32, 3, 2), Function(F.relu6)], 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for made, repeats, stride in stages:
        for at in range(repeats):
            layers += inverted_block(given, made, 1 if at else stride, 1 if made == 16 else 6)
            given = made
    layers += [*conv_bn(320, 1280, 1), Function(F.relu6), M.AdaptiveAvgPool2d(1)]
    return M.Sequential(*layers, Function(lambda x: F.flatten(x, 1)), M.Dropout(0.2), M.Linear(1280, 1000))


def small_cnn():
    layers = [*conv_bn(3, 4, 3), M.ReLU(), M.MaxPool2d(3, 2, 1), *basic_block(4, 4, 1)]
    layers += [*inverted_block(4, 4, 1, 2), M.AdaptiveAvgPool2d(1), Function(lambda x: F.flatten(x, 1))]
    return M.Sequential(*layers, M.Linear(4, 5))


def randomised(network):
    """Fresh BatchNorm layers do nothing, which would hide a wrong conversion of one."""
    for layer in network.modules():
        if isinstance(layer, M.BatchNorm2d):
            for tensor in (layer.weight, layer.running_var):
                tensor[...] = np.random.uniform(0.5, 1.5, tensor.shape).astype("float32")
            for tensor in (layer.bias, layer.running_mean):
                tensor[...] = normal(*tensor.shape) * 0.3
        elif isinstance(layer, (M.Conv2d, M.Linear)):
            terms = np.prod(layer.weight.shape[-3:] if layer.weight.ndim > 2 else layer.weight.shape[1])
            layer.weight[...] = normal(*layer.weight.shape) * float(1.3 / terms) ** 0.5
            if layer.bias is not None:
                layer.bias[...] = normal(*layer.bias.shape)
    network.eval()
    return network


def normal(*shape):
    return np.random.standard_normal(shape).astype("float32")


def arithmetic(a, c):
    return (a + a) * c + a


def fused(mode, *operands):
    return apply(Elemwise(mode), *operands)[0]


def elementwise(a, b):
    positive = F.abs(a) + 0.5
    return [
        *(one(a) for one in (F.sigmoid, F.tanh, F.exp, F.hswish, F.hsigmoid, F.silu, F.gelu, F.relu6)),
        *(one(a * 3) for one in (F.floor, F.ceil, F.neg, F.leaky_relu, F.square)),
        *(fused(f"FUSE_ADD_{mode}", a, b) for mode in ("RELU", "SIGMOID", "TANH", "H_SWISH")),
        *(fused("FUSE_MUL_ADD3", a, b, positive), fused("FUSE_MUL_ADD4", a, b, positive, b)),
        *(F.log(positive), F.sqrt(positive), positive**b, b / positive, a - b),
        *(F.maximum(a, b), F.minimum(a, b), (a * 4).astype("int32")),
    ]


def powers(x, n):
    """The optimiser makes each a PowC."""
    positive = F.abs(x) + 0.5
    return [n**2, x**3, (x * 0.5) ** 21, *(positive**power for power in (0.5, -2, 1 / 3, 2.5, 0.001))]


def shapes(x):
    return [
        x.transpose(0, 2, 3, 1),
        x.reshape(x.shape[0], 2, -1),
        F.concat([x, x * 2], 1),
        F.expand_dims(x, (0, 3)),
        F.squeeze(x[:, :1], 1),
        x[1, 1:, ::2, -3:-1],
        x[:, ::-1, 3:0:-2, -1],
        F.broadcast_to(x[:, :, :1], (3, 2, 4, 2, 5)),
        *(x.mean((2, 3)), x.sum(1), x.max(2, keepdims=True), x.min(), F.prod(x, 3), x.mean()),
        F.softmax(x, 1),
    ]


def layers():
    grouped = randomised(M.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2))
    other = mge.tensor(normal(5, 3))
    return lambda x: [
        *(grouped(x), F.sigmoid(grouped(x * 2)), F.hswish(grouped(x * 3))),
        F.avg_pool2d(x, (3, 2), (2, 1), (1, 0), mode="average"),
        F.avg_pool2d(x, 3, 2, 1, mode="average_count_exclude_padding"),
        F.max_pool2d(x, (2, 3), (1, 2), (0, 1)),
        *(F.adaptive_avg_pool2d(x, (4, 2)), F.adaptive_max_pool2d(x, (1, 1)), F.adaptive_max_pool2d(x, 3)),
        F.matmul(x[0, 0], other),
        F.matmul(x[0, 0], x[0, 1], transpose_a=True),
        F.matmul(x[0], x[1], transpose_b=True),
    ]


def quantised(x):
    return x.astype(qint8(0.1)).astype("float32")


def unsupported(x):
    return [F.sin(x), F.cumsum(x, 0), F.argsort(x)]


def dump(path, function, inputs, symbolic_shape=False, **options):
    traced = trace(function, symbolic=True, capture_as_const=True, symbolic_shape=symbolic_shape)
    results = traced(*map(mge.tensor, inputs.values()))
    names = [f"y{at}" for at in range(len(results))] if isinstance(results, (list, tuple)) else ["y"]
    traced.dump(str(path), arg_names=list(inputs), output_names=names, **options)
    np.savez(path.with_suffix(".npz"), **inputs)
    np.savez(
        path.with_suffix(".expected.npz"),
        **GraphInference(io.BytesIO(path.read_bytes())).run(inp_dict=inputs),
    )


def main(folder):
    np.random.seed(0)
    dump(folder / "arithmetic.mge", arithmetic, {"a": normal(2, 3), "c": normal(2, 3)})
    dump(folder / "refused-operators.mge", unsupported, {"x": normal(2, 3)})
    small = [
        ("elementwise", elementwise, {"a": normal(2, 6) * 3, "b": normal(1, 6)}),
        ("shapes", shapes, {"x": normal(2, 4, 4, 5)}),
        ("layers", layers(), {"x": normal(2, 4, 6, 5)}),
    ]
    for name, function, inputs in small:
        for form in ("plain", "as-traced", "fused", "old-format"):
            dump(folder / f"{name}-{form}.mge", function, inputs, form == "plain", **FORMS[form])
    half = randomised(
        M.Sequential(*conv_bn(3, 4, 3), M.ReLU(), Function(lambda x: x.mean((2, 3))), M.Linear(4, 2))
    )
    dump(folder / "float16.mge", half.forward, {"x": normal(2, 3, 4, 4)}, enable_io16xc32=True)
    dump(folder / "refused-int8.mge", quantised, {"x": normal(2, 3)})
    for name, build, size in [
        ("cnn", small_cnn, 8),
        ("resnet18", resnet18, 224),
        ("mobilenet", mobilenet_v2, 224),
    ]:
        network, inputs = randomised(build()), {"x": normal(2, 3, size, size)}
        for form, options in FORMS.items():
            dump(folder / f"{name}-{form}.mge", network.forward, inputs, True, **options)
    dump(
        folder / "refused-nchw88.mge",
        randomised(M.Conv2d(8, 8, 3)).forward,
        {"x": normal(1, 8, 4, 4)},
        enable_nchw88=True,
    )
    dump(folder / "powers.mge", powers, {"x": normal(2, 3), "n": np.arange(-3, 3, dtype="int32")})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
