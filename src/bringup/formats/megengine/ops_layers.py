"""Convolution, pooling and batch normalisation, in NCHW."""

from bringup.formats.emit import Tensor
from bringup.formats.megengine.call import Converters, MgeCall, known
from bringup.formats.megengine.ops_math import activated

# With the attributes that say whether padding counts towards an average.
_POOLS: dict[str, tuple[str, dict[str, int]]] = {
    "MAX": ("MaxPool", {}),
    "AVERAGE": ("AveragePool", {"count_include_pad": 1}),
    "AVERAGE_COUNT_EXCLUDE_PADDING": ("AveragePool", {}),
}


def _convolution(call: MgeCall, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    call.require("format", "NCHW")
    call.require("mode", "CROSS_CORRELATION")
    call.require("compute_mode", "DEFAULT", "FLOAT32")
    groups = 1
    if call.choose("sparse", {"DENSE": False, "GROUP": True}):  # The weight has an axis for the groups.
        groups = w.size(0)
        w = call.reshaped(w, (w.size(0) * w.size(1), *w.dims[2:]))
    window = {"strides": call.pair("stride"), "pads": call.pair("pad") * 2, "dilations": call.pair("dilate")}
    return call.emit("Conv", x, w, *([bias] if bias else []), group=groups, **window)


def _conv_bias(call: MgeCall, x: Tensor, w: Tensor, *terms: Tensor) -> Tensor:
    """activation(conv(x, w) + bias + z), where the bias may be a whole tensor, such as a shortcut."""
    channels = call.result.dims[1]
    bias = None
    if terms and terms[0].dims == (1, channels, 1, 1):
        bias = call.reshaped(terms[0], (channels,))
        terms = terms[1:]
    y = _convolution(call, x, w, bias)
    for term in terms:
        y = call.emit("Add", y, term)
    return activated(call, y)


def _pooling(call: MgeCall, x: Tensor) -> Tensor:
    call.require("format", "NCHW")
    op, counting = call.choose("mode", _POOLS)
    window = {
        "kernel_shape": call.pair("window"),
        "strides": call.pair("stride"),
        "pads": call.pair("pad") * 2,
    }
    return call.emit(op, x, **window, **counting)


def _adaptive_pooling(call: MgeCall, x: Tensor, target: Tensor) -> Tensor:
    """Unlike PyTorch's, all its windows have one size: the largest that fits at a whole stride."""
    call.require("format", "NCHW")
    op, _ = call.choose("mode", _POOLS)
    known(target, "size")
    sizes = [(x.size(axis), call.result.size(axis)) for axis in (2, 3)]
    if all(made == 1 for _, made in sizes):
        return call.emit(f"Global{op}", x)
    window = [given - (made - 1) * (given // made) for given, made in sizes]
    return call.emit(op, x, kernel_shape=window, strides=[given // made for given, made in sizes])


def _batch_norm(call: MgeCall, x: Tensor, *statistics: Tensor) -> Tensor:
    call.require("fwd_mode", "INFERENCE")
    call.require("param_dim", "DIM_1C11")
    call.require("scale", 1)
    call.require("bias", 0)
    call.ignore("avg_factor")  # Only training uses it.
    vectors = [call.reshaped(one, (x.dims[1],)) for one in statistics]
    return call.emit("BatchNormalization", x, *vectors, epsilon=float(call.take("epsilon")))


CONVERTERS: Converters = {
    "ConvolutionForward": _convolution,
    "ConvBiasForward": _conv_bias,
    "PoolingForward": _pooling,
    "AdaptivePoolingForward": _adaptive_pooling,
    "BatchNormForward": _batch_norm,
}
