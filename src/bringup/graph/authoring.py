"""Making inputs, constants and operators, for a model built from nothing or for a replacement."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from bringup.errors import UsageError
from bringup.graph.assembly import Assembly
from bringup.graph.cut import initializer
from bringup.graph.refine import describe_values, set_description
from bringup.graph.schemas import operand_types, same_typed_inputs
from bringup.graph.shapes import Dim, contradiction
from bringup.graph.walk import name_of
from bringup.text import quote


def new_input(
    name: str, dtype: DTypeLike | ir.DataType = "float32", shape: Sequence[Dim] | None = None
) -> ir.Value:
    """Return a new input. A dimension is a size, a name or None; without `shape` the rank is unknown."""
    if not name:
        raise UsageError("An input needs a name.")
    kind = ir.TensorType(_data_type(dtype))
    return ir.Value(name=name, type=kind, shape=None if shape is None else ir.Shape(shape))


def constant(
    data: ArrayLike, dtype: DTypeLike | ir.DataType | None = None, name: str | None = None
) -> ir.Value:
    """Return a new constant. An array keeps its dtype; Python's numbers become float32 or int64."""
    try:
        array = np.array(data)
        if dtype is None:
            plain_floats = array.dtype == np.float64 and not hasattr(data, "dtype")
            dtype = np.float32 if plain_floats else array.dtype
        kind = _data_type(dtype)
        if kind == ir.DataType.STRING:
            return initializer(
                name, ir.serde.TensorProtoTensor(onnx.numpy_helper.from_array(array.astype(object)))
            )
        with np.errstate(all="ignore"):
            converted = array.astype(kind.numpy())
        exact = kind.is_integer() or kind == ir.DataType.BOOL
        if np.any(converted != array if exact else np.isfinite(converted) != np.isfinite(array)):
            raise UsageError(f"The constant {array} does not fit {converted.dtype}. Give it another dtype.")
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UsageError(f"A {type(data).__name__} cannot be a constant ({error}). Give an array.") from error
    return initializer(name, ir.Tensor(converted, kind))


def op(op_type: str, /, *inputs: ir.Value | ArrayLike | None, **attributes: Any) -> ir.Value:
    """Return the output of a new node; see `new_node`."""
    return new_node(op_type, *inputs, **attributes).outputs[0]


def new_node(
    op_type: str,
    /,
    *inputs: ir.Value | ArrayLike | None,
    outputs: int = 1,
    name: str | None = None,
    domain: str = "",
    **attributes: Any,
) -> ir.Node:
    """Return a node that is in no model yet. Other keywords are its attributes.

    Arrays become constants. So do Python's numbers and lists, in the type of the operands beside them.
    """
    known = [_element_type(given) if isinstance(given, ir.Value) else None for given in inputs]
    values = [
        given
        if given is None or isinstance(given, ir.Value)
        else constant(given, None if hasattr(given, "dtype") else dtype)
        for given, dtype in zip(inputs, operand_types(domain, op_type, known), strict=True)
    ]
    try:
        given = {key: ir.tensor(v) if isinstance(v, np.ndarray) else v for key, v in attributes.items()}
        return ir.node(op_type, values, given, domain=domain, num_outputs=outputs, name=name)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The attributes of the new {quote(op_type)} are not valid: {error}") from error


def build(
    outputs: ir.Value | Iterable[ir.Value] | Mapping[str, ir.Value],
    inputs: Iterable[ir.Value] = (),
    *,
    opset: int = 21,
) -> ir.Model:
    """Return the model that computes `outputs`; a mapping names them.

    Its inputs are `inputs` in that order, then any others in the order of their first use.
    """
    if not 7 <= opset <= onnx.defs.onnx_opset_version():
        raise UsageError(f"The opset must be from 7 to {onnx.defs.onnx_opset_version()}, not {opset}.")
    names: dict[ir.Value, str] = {}
    if isinstance(outputs, Mapping):
        for name, value in outputs.items():
            is_free = value.producer() is not None and value not in names
            names[value if is_free else op("Identity", value)] = name
    values = list(names or ([outputs] if isinstance(outputs, ir.Value) else outputs))
    version = max(4, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    empty = ir.Graph([], [], nodes=[], name="main", opset_imports={"": opset})
    model = Assembly(ir.Model(empty, ir_version=version)).finish(inputs, values, names=names)  # type: ignore[arg-type]
    if complaint := contradiction(model):
        raise UsageError(f"The graph has a type mismatch: {complaint}")
    known = describe_values(model)
    for value in model.graph.outputs:
        set_description(value, known.get(name_of(value)))
    return model


def _data_type(dtype: DTypeLike | ir.DataType) -> ir.DataType:
    if isinstance(dtype, ir.DataType):
        return dtype
    try:
        found = np.dtype(str if dtype == "string" else dtype)
        return ir.DataType.STRING if found.kind in "OSU" else ir.DataType.from_numpy(found)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{quote(str(dtype))} is not a dtype of ONNX. Write it like float32.") from error


def _element_type(value: ir.Value) -> ir.DataType | None:
    """Follow a value back through operators that keep its type, to one that states it."""
    while value.dtype is None and (node := value.producer()) is not None:
        if node.op_type == "Cast" and (to := node.attributes.get_int("to")) in set(ir.DataType):
            return ir.DataType(to)
        if not (tied := same_typed_inputs(value)):
            return None
        value = next((other for other in tied if other.dtype is not None), tied[0])
    return value.dtype
