"""From a dump to a model: each operator in turn, held to the type that MegEngine gives its result."""

import re
from dataclasses import dataclass

import onnx_ir as ir

from bringup.formats.build import build_model
from bringup.formats.emit import ConversionError, Emitter, Tensor, dtype_named
from bringup.formats.megengine import ops_layers, ops_math, ops_shapes
from bringup.formats.megengine.call import MgeCall
from bringup.formats.megengine.dump import MgeDump, MgeOperator, MgeVariable
from bringup.text import listing, printable, quote, shorten

CONVERTERS = ops_layers.CONVERTERS | ops_math.CONVERTERS | ops_shapes.CONVERTERS


@dataclass(frozen=True)
class ConvertedDump:
    """The maps give the variable of the dump that each name of the model stands for."""

    model: ir.Model
    inputs: dict[str, int]
    outputs: dict[str, int]
    inner: dict[str, int]


def convert_dump(dump: MgeDump, name: str) -> ConvertedDump:
    """Raise one ConversionError for all that is not supported, so that the user meets it all at once."""
    emit = Emitter()
    inputs = {emit.unique(dump.variables[number].name or "input"): number for number in dump.inputs}
    outputs = {emit.unique(dump.variables[number].name or "output"): number for number in dump.outputs}
    tensors = {number: _declared(dump.variables[number], name) for name, number in inputs.items()}
    taken = {*inputs, *outputs}
    inner = dict[str, int]()
    refusals = dict[str, None]()

    def tensor_of(number: int) -> Tensor:
        if number in tensors:
            return tensors[number]
        declared = _declared(dump.variables[number], "refused")
        if number in dump.constants:
            tensors[number] = emit.constant(dump.constants[number], declared.dtype)
        elif not refusals:
            raise ConversionError(
                f"only an operator's main result can be read, not {quote(dump.variables[number].name)}"
            )
        return tensors.get(number, declared)

    for at, operator in enumerate(dump.operators):
        number = operator.outputs[-1]  # BatchNorm's statistics come before its result.
        variable = dump.variables[number]
        emit.begin(_stem(operator, variable, at, taken), {})
        try:
            if operator.type not in CONVERTERS:
                raise ConversionError("unknown operator")
            call = MgeCall(emit, operator.parameters, _declared(variable, ""))
            tensors[number] = _result(operator, call, list(map(tensor_of, operator.inputs)))
            inner[tensors[number].name] = number
        except ConversionError as error:
            refusals[f"{quote(operator.type.removesuffix('Forward'))} ({str(error).rstrip('.')})"] = None
    if refusals:
        raise ConversionError(
            f"it has operators that cannot be converted: {listing(refusals, 20)}. "
            "docs/formats.md lists what can."
        )
    results = {name: tensor_of(number) for name, number in outputs.items()}
    model = build_model(emit, name, [tensors[number] for number in dump.inputs], results)
    return ConvertedDump(model, inputs, outputs, inner)


def _result(operator: MgeOperator, call: MgeCall, operands: list[Tensor]) -> Tensor:
    try:
        result = CONVERTERS[operator.type](call, *operands)
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise ConversionError(f"an unknown form: {shorten(printable(str(error)), 120)}") from None
    call.refuse_unread()
    if (result.dtype, result.dims) != (call.result.dtype, call.result.dims):
        raise ConversionError(f"MegEngine gives {call.result}, and its conversion {result}")
    return result


def _declared(variable: MgeVariable, name: str) -> Tensor:
    if variable.shape is None:
        raise ConversionError(f"the shape of {quote(variable.name)} is known only in a run.")
    return Tensor(name, dtype_named(variable.dtype), tuple(variable.shape))


def _stem(operator: MgeOperator, variable: MgeVariable, at: int, taken: set[str]) -> str:
    """Keep a name with a module's path, such as `layer1.0.conv1.Convolution`, but not a generated formula."""
    if variable.name and variable.name not in taken and not re.search(r"[(\[]", variable.name):
        return re.sub(r":o\d+$", "", variable.name)
    return f"{operator.type.removesuffix('Forward')}_{at}"
