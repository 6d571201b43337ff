"""What is particular about a model of one operator, in the words of the support table."""

from collections.abc import Iterator

import numpy as np
import onnx

from bringup.graph.schemas import schema_of
from bringup.search.failure import Failure
from bringup.sweeping.result import Outcome
from bringup.values.arrays import Feeds, flatten, is_float

_KIND = onnx.AttributeProto


def features_of(model: onnx.ModelProto, feeds: Feeds) -> tuple[str, ...]:
    node = model.graph.node[-1]
    found = set[str]()
    opset = next((entry.version for entry in model.opset_import if entry.domain == node.domain), 1)
    if len(model.graph.node) == 1 and (schema := schema_of(node.op_type, node.domain, opset)):
        found |= {f"opset {schema.since_version}", *_attributes(node, schema)}
        for at, (name, parameter) in enumerate(zip(node.input, schema.inputs, strict=False)):
            if name and parameter.option == onnx.defs.OpSchema.FormalParameterOption.Optional:
                found.add(f"{parameter.name} given")
            if name and (at or name not in feeds):
                found.add(f"{parameter.name} {'at run time' if name in feeds else 'constant'}")
        found |= {f"{len(node.output)} outputs"} if len(node.output) > 1 else set()
    first = feeds.get(node.input[0]) if node.input else None
    found |= {f"rank {first.ndim}"} if isinstance(first, np.ndarray) else set()
    for array in flatten(feeds).values():
        found |= {"an empty tensor"} if not array.size else set()
        found |= {"NaN or infinity"} if is_float(array.dtype) and not np.isfinite(array).all() else set()
    return tuple(sorted(found))


def _attributes(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> Iterator[str]:
    """Name those that are not at their defaults. Sizes and floats take too many values to tell them apart."""
    for attribute in node.attribute:
        name = attribute.name
        value = onnx.helper.get_attribute_value(attribute)
        default = schema.attributes[name].default_value if name in schema.attributes else None
        if default is not None and default.type and value == onnx.helper.get_attribute_value(default):
            continue
        if attribute.type == _KIND.STRING and name != "equation":
            yield f"{name}={value.decode(errors='replace')}"
        elif attribute.type == _KIND.INT and name == "to":
            yield f"to={onnx.TensorProto.DataType.Name(value).lower()}"
        elif attribute.type == _KIND.INT and value in (0, 1):
            yield f"{name}={value}"
        elif attribute.type in (_KIND.INT, _KIND.INTS, _KIND.FLOAT) and np.any(np.less(value, 0)):
            yield f"{name}<0"
        elif not (name in ("strides", "dilations", "pads") and set(value) == {int(name != "pads")}):
            yield f"{name} set"


def outcome_of(failure: Failure | None) -> Outcome:
    if failure is None or failure.kind == "drift":
        return "right"
    if failure.kind in ("crash", "hang"):
        return "crash"
    return "wrong" if failure.is_silent else "unsupported" if failure.kind == "unsupported" else "error"
