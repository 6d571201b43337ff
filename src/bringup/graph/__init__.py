"""Loading, saving, walking and editing ONNX graphs, as onnx-ir's own objects.

Every edit returns a new model that shares the weights, and leaves the original alone.
"""

from bringup.graph.authoring import build, constant, new_input, new_node, op
from bringup.graph.interface import add_inputs, add_outputs, fix_dims, remove_inputs, remove_outputs, rename
from bringup.graph.load import from_text, load
from bringup.graph.lookup import find_node, find_nodes, find_value
from bringup.graph.opsets import convert_opset, inline_functions
from bringup.graph.ordering import reorder, topological_order
from bringup.graph.origins import source_module
from bringup.graph.pieces import cut_after, extract, extract_nodes
from bringup.graph.replace import replace_nodes, replace_values
from bringup.graph.save import save, to_bytes, to_text
from bringup.graph.traversal import (
    Use,
    ancestors,
    consumers,
    descendants,
    neighbourhood,
    operator_sequence,
    producers,
)

__all__ = [
    "Use",
    "add_inputs",
    "add_outputs",
    "ancestors",
    "build",
    "constant",
    "consumers",
    "convert_opset",
    "cut_after",
    "descendants",
    "extract",
    "extract_nodes",
    "find_node",
    "find_nodes",
    "find_value",
    "fix_dims",
    "from_text",
    "inline_functions",
    "load",
    "neighbourhood",
    "new_input",
    "new_node",
    "op",
    "operator_sequence",
    "producers",
    "remove_inputs",
    "remove_outputs",
    "rename",
    "reorder",
    "replace_nodes",
    "replace_values",
    "save",
    "source_module",
    "to_bytes",
    "to_text",
    "topological_order",
]
