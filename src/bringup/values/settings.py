"""Valid values for an input that is a setting, such as the target of a Reshape. Random ones seldom are."""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from bringup.graph.shapes import Dims, Inferred, dims_of
from bringup.graph.walk import name_of

_AXES = {("Unsqueeze", 1), ("Slice", 3), ("Pad", 3), ("CumSum", 1)}


def setting_for(value: ir.Value, length: int, inferred: Mapping[str, Inferred]) -> Sequence[int] | None:
    """Return `length` numbers that suit the first node that takes the value as a setting, if one does."""
    for node, index in value.uses():
        entry = inferred.get(name_of(node.inputs[0])) if node.inputs[0] is not None else None
        dims = (entry.dims if entry else None) or ()
        use = node.op_type, index
        if use == ("Reshape", 1):
            return _target(dims, dims_of(node.outputs[0]), length)
        if use in _AXES or (node.op_type.startswith("Reduce") and index == 1):
            return range(length)
        if use == ("Slice", 1):
            return [0] * length
        if use == ("Squeeze", 1) and len(ones := [at for at, dim in enumerate(dims) if dim == 1]) >= length:
            return ones[:length]
        axis = node.attributes.get_int("axis") or 0 if use == ("Split", 1) else None
        if axis is not None and -len(dims) <= axis < len(dims) and isinstance(size := dims[axis], int):
            return [(size + at) // length for at in range(length)]
    return None


def _target(dims: Dims, stated: Dims | None, length: int) -> list[int]:
    """Follow the shape that the model states for the result, or else factor the number of elements."""
    if stated is not None and len(stated) == length and sum(not isinstance(dim, int) for dim in stated) < 2:
        return [dim if isinstance(dim, int) else -1 for dim in stated]
    left = math.prod(dim for dim in dims if isinstance(dim, int))
    sizes = []
    for _ in range(length - 1):
        sizes.append(next((factor for factor in (3, 2, 5, 7) if left % factor == 0), 1))
        left //= sizes[-1]
    is_known = bool(dims) and all(isinstance(dim, int) for dim in dims)
    return [*sizes, left if is_known else -1][:length]
