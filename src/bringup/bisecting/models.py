"""The models that old builds are given: the user's under older headers, and a trivial one."""

import onnx
import onnx_ir as ir

from bringup.diagnosis.controls import control_case
from bringup.formats.onnx.dialect import ONNX
from bringup.graph.copy import copy_model
from bringup.graph.walk import nested_nodes
from bringup.values.case import Case

PLAIN_HEADER = 7, 13  # An IR version and an opset that every backend has long had.


def forms_of(model: ir.Model) -> list[ir.Model]:
    """Return the model, and then copies that differ only in an ever older header.

    Runtimes refuse an IR version or an opset that is newer than they are, though the model uses none of it.
    """
    forms = [model]
    for opset in (header_of(model)[1], _oldest_opset(model)):
        header = min(model.ir_version, _oldest_ir_version(model, opset)), opset
        if header != header_of(forms[-1]):
            forms.append(made := copy_model(model))
            made.ir_version, made.opset_imports[""] = header
    return forms


def _oldest_opset(model: ir.Model) -> int:
    """Return the oldest in which each operator has the very definition that it has in the model's."""
    opset = header_of(model)[1]
    if model.functions:  # Each has imports of its own, which must match the model's.
        return opset
    try:
        ops = {node.op_type for node in nested_nodes(model.graph) if not node.domain}
        since = [onnx.defs.get_schema(op, opset).since_version for op in ops]
    except onnx.defs.SchemaError:
        return opset
    return min(opset, max([PLAIN_HEADER[1], *since]))


def _oldest_ir_version(model: ir.Model, opset: int) -> int:
    imports = [onnx.helper.make_opsetid(*entry) for entry in {**model.opset_imports, "": opset}.items()]
    try:
        needed = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    except ValueError:
        return model.ir_version
    for function in model.functions.values():
        needed = max(needed, 10 if function.overload else 9 if function.attributes else 8)
    return max(needed, 4)  # Before that, every weight had to be an input.


def header_of(model: ir.Model) -> tuple[int, int]:
    return model.ir_version, model.opset_imports.get("", PLAIN_HEADER[1])


def trivial_case(ir_version: int, opset: int) -> Case:
    case = control_case(ONNX, "Add")
    case.model.ir_version = ir_version
    case.model.opset_imports[""] = opset
    return case
