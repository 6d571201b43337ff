"""The operators whose sizes at run time are not always those that ONNX infers.

A size is corrected where runtimes agree with each other, and made unknown where they may not.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

Changes = Mapping[int, int | None]  # The size of some axes of a result. None is unknown.
ConstantLookup = Callable[[str], Any]  # A value's array by its name, or None.
# As the end of a backward Slice, these give nothing by the specification, and everything in ONNX Runtime.
DISPUTED_SLICE_ENDS = (2**31 - 1, 2**63 - 1)


def scaled_size(size: int, scale: float | np.float32) -> int:
    """Runtimes multiply in float32, where 10 * 0.7 is 7. Inference does so in float64, and gets 6."""
    return int(np.float32(size) * np.float32(scale))


def keep_ratio(policy: str, sizes: Sequence[int], wanted: Sequence[int]) -> tuple[np.float32, list[int]]:
    """Return the one scale of a Resize that keeps its aspect ratio, and the sizes that it gives."""
    ratios = [np.float32(new) / np.float32(old) for old, new in zip(sizes, wanted, strict=True)]
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return ratio, [math.floor(float(ratio * np.float32(old)) + 0.5) for old in sizes]


@dataclass(frozen=True)
class _Call:
    node: onnx.NodeProto
    types: Mapping[str, onnx.TypeProto]
    constants: ConstantLookup

    def attribute(self, name: str, default: Any = None) -> Any:
        for entry in self.node.attribute:
            if entry.name == name:
                value = onnx.helper.get_attribute_value(entry)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def constant(self, place: int) -> list[Any]:
        """Return an input's elements, or none if it is omitted or not constant."""
        array = self.constants(self.node.input[place]) if place < len(self.node.input) else None
        return [] if array is None else list(np.ravel(array).tolist())

    @property
    def given(self) -> list[int | None]:
        return _sizes(self.types.get(self.node.input[0]))

    @property
    def inferred(self) -> list[int | None]:
        return _sizes(self.types.get(self.node.output[0]))


def _sizes(kind: onnx.TypeProto | None) -> list[int | None]:
    dims = () if kind is None else kind.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]


def _pool(call: _Call) -> Changes:
    is_same = call.attribute("auto_pad", "").startswith("SAME")
    if is_same and max(call.attribute("dilations", [1])) > 1:  # ONNX Runtime pads as if it had none.
        return dict.fromkeys(range(2, len(call.inferred)))
    if not call.attribute("ceil_mode"):
        return {}
    given = call.given
    changes = {}
    strides = call.attribute("strides", [1] * len(given))
    pads = call.attribute("pads", [0] * len(given))
    for axis, (size, windows) in enumerate(zip(given[2:], call.inferred[2:], strict=False)):
        if size is not None and windows is not None:
            # Runtimes drop a window that starts in the right padding. Inference does so only from opset 22.
            changes[axis + 2] = min(windows, -(-(size + pads[axis]) // strides[axis]))
    return changes


def _conv_transpose(call: _Call) -> Changes:
    given = call.given[2:]
    if shape := call.attribute("output_shape"):  # Inference ends the shape at a size below the input's.
        return dict(enumerate(shape, 2)) if len(shape) == len(given) else {}
    if not call.attribute("auto_pad", "").startswith("SAME"):
        return {}
    # Inference adds output_padding to a size that the specification fixes at the input's times the stride.
    axes = zip(given, call.inferred[2:], call.attribute("strides", [1] * len(given)), strict=False)
    return {axis: min(new, old * stride) for axis, (old, new, stride) in enumerate(axes, 2) if old and new}


def _resize(call: _Call) -> Changes:
    given = call.given
    axes = call.attribute("axes", range(len(given)))
    policy = call.attribute("keep_aspect_ratio_policy")
    if scales := call.attribute("scales") or call.constant(1 if len(call.node.input) == 2 else 2):
        pairs = zip(axes, scales, strict=True)
        return {a % len(given): scaled_size(size, s) for a, s in pairs if s != 1 and (size := given[a])}
    if policy in (None, "stretch"):
        return {}
    sizes, wanted = [size for axis in axes if (size := given[axis])], call.constant(3)
    if min(axes) < 0 or not len(sizes) == len(wanted) == len(axes):  # ONNX Runtime skips a negative axis.
        return dict.fromkeys(axis % len(given) for axis in axes)
    return dict(zip(axes, keep_ratio(policy, sizes, wanted)[1], strict=True))


def _range(call: _Call) -> Changes:
    """Inference subtracts floats in their own type and ONNX Runtime in float64, so a count can be one off."""
    (start,), (limit,), (delta,) = map(call.constant, range(3))
    is_agreed = isinstance(delta, int) or call.inferred == [max(0, math.ceil((limit - start) / delta))]
    return {} if is_agreed else {0: None}


def _slice(call: _Call) -> Changes:
    if min(steps := call.constant(4), default=1) > 0:
        return {}
    axes = call.constant(3) or range(len(steps))
    return {
        axis % len(call.given): None
        for axis, end, step in zip(axes, call.constant(2), steps, strict=True)
        if step < 0 and end in DISPUTED_SLICE_ENDS
    }


_CHANGES: dict[str, Callable[[_Call], Changes]] = {
    "AveragePool": _pool,
    "LpPool": _pool,
    "MaxPool": _pool,
    "ConvTranspose": _conv_transpose,
    "Resize": _resize,
    "Upsample": _resize,
    "Range": _range,
    "Slice": _slice,
}
SUSPECT_OPERATORS = frozenset(_CHANGES)


def corrected_types(
    node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto], constants: ConstantLookup
) -> dict[str, onnx.TypeProto]:
    """Return the types of a node's outputs if `types` has a wrong size for them, and otherwise nothing."""
    if node.op_type not in _CHANGES or node.domain or not node.output:
        return {}
    call = _Call(node, types, constants)
    sizes = call.inferred
    changes = dict[int, int | None]()
    # With a setting that is not constant, or not valid, inference has found no size to correct.
    with (
        suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
        np.errstate(all="raise"),
    ):
        changes = {
            axis: size for axis, size in _CHANGES[node.op_type](call).items() if sizes[axis:][:1] != [size]
        }
    if not sizes or not changes or any(abs(size or 0) >= 2**63 for size in changes.values()):
        return {}
    found = {}
    for name in filter(types.__contains__, node.output):
        found[name] = kind = onnx.TypeProto()
        kind.CopyFrom(types[name])
        dims = kind.tensor_type.shape.dim
        for axis, size in sorted(changes.items()):
            while len(dims) <= axis:
                dims.add()
            dims[axis].Clear()
            if size is not None:
                dims[axis].dim_value = size
    return found
