"""The weights that ONNX nodes keep in their attributes, as a Constant or a tree ensemble does."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from bringup.graph.external import in_memory
from bringup.graph.operators import MAX_SETTING_SIZE
from bringup.graph.walk import is_constant_node, name_of
from bringup.values.arrays import Array
from bringup.values.case import StoredArray, tensor_of

_LISTS = (ir.AttributeType.FLOATS, ir.AttributeType.STRINGS)
_CHOICES = ("nodes_modes", "activations")  # Lists of keywords.


def arrays_in_attributes(node: ir.Node) -> Iterator[StoredArray]:
    for attribute in list(node.attributes.values()):
        if (array := _contents(node, attribute)) is None:
            continue
        if is_constant_node(node):
            value = node.outputs[0]
            yield StoredArray(name_of(value), array, partial(_put, node, attribute), value)
        else:
            yield StoredArray(f"{node.op_type}.{attribute.name}", array, partial(_put, node, attribute))


def _contents(node: ir.Node, attribute: ir.Attr) -> Array | None:
    if attribute.is_ref() or attribute.name in _CHOICES:
        return None
    if attribute.type == ir.AttributeType.TENSOR:
        return in_memory(attribute.value).numpy()
    is_constant = is_constant_node(node)
    if attribute.type in _LISTS:
        # ONNX's own operators have short lists of settings. Those of ai.onnx.ml keep their weights so.
        is_data = is_constant or bool(node.domain) or len(attribute.value) > MAX_SETTING_SIZE
    else:
        is_data = is_constant
    return np.array(attribute.value) if is_data else None


def _put(node: ir.Node, attribute: ir.Attr, array: Array) -> None:
    contents = tensor_of(array) if attribute.type == ir.AttributeType.TENSOR else array.tolist()
    node.attributes[attribute.name] = ir.Attr(attribute.name, attribute.type, contents)
