"""Walking a Relay function and emitting its calls. Tuples, names and inner functions leave no node."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from bringup.formats.emit import ConversionError, Emitter, Tensor, differ, dtype_named
from bringup.formats.relay import ops_layers, ops_math, ops_shapes, ops_windows, tree  # noqa: F401
from bringup.formats.relay.metadata import Metadata
from bringup.formats.relay.operators import OPERATORS
from bringup.formats.relay.tree import RelayError
from bringup.graph.origins import SOURCE_LINE, SOURCE_OP
from bringup.graph.shapes import describe
from bringup.text import count, printable, quote, shorten, suggest

MAX_CALL_DEPTH = 50
MAX_CALLS = 200_000  # Of functions. A few that each call the next twice can ask for any number.

Value: TypeAlias = "Tensor | Closure | tuple[Value, ...] | None"
Scope: TypeAlias = ChainMap[str, Value]


@dataclass(frozen=True)
class Closure:
    function: tree.Function
    scope: Scope


class Evaluator:
    def __init__(self, functions: Mapping[str, tree.Function], metadata: Metadata, emit: Emitter) -> None:
        self._metadata = metadata
        self._emit = emit
        self._depth = self._calls = 0
        self.globals: Scope = ChainMap()
        self.globals.update({name: Closure(function, self.globals) for name, function in functions.items()})

    def call(self, closure: Closure, arguments: Sequence[Value], line: int) -> Value:
        function = closure.function
        if len(arguments) != len(function.parameters):
            wanted = count(len(function.parameters), "argument")
            raise RelayError(f"the function takes {wanted}, not {len(arguments)}.", line)
        self._depth = self._depth + 1
        self._calls = self._calls + 1
        if self._depth > MAX_CALL_DEPTH or self._calls > MAX_CALLS:
            raise RelayError(
                f"functions are called over {MAX_CALL_DEPTH} deep or {MAX_CALLS:,} times, the limit. "
                "Recursion is not supported.",
                line,
            )
        scope = closure.scope.new_child()
        for parameter, argument in zip(function.parameters, arguments, strict=True):
            _bind(scope, parameter, argument)
        result = self._value(function.body, scope)
        _check_type("the function's result", result, function.returns, line)
        self._depth -= 1
        return result

    def _value(self, node: tree.Expression, scope: Scope) -> Value:
        match node:
            case tree.Name():
                return _look_up(node, scope)
            case tree.Literal():
                try:
                    return self._emit.constant(node.value, dtype_named(node.dtype))
                except (OverflowError, ConversionError):
                    raise RelayError(
                        f"{shorten(str(node.value), 40)} is no {node.dtype}.", node.line
                    ) from None
            case tree.Meta():
                return self._emit.constant(self._metadata.constant(node), None)
            case tree.Tuple():
                return tuple(self._value(item, scope) for item in node.items)
            case tree.Projection():
                return _field(self._value(node.of, scope), node.index, node.line)
            case tree.Function():
                return Closure(node, scope)
            case tree.Block():
                inner = scope.new_child()
                for parameter, expression in node.bindings:
                    value = self._value(expression, inner)
                    if parameter.name.text in inner:  # Functions defined so far keep the earlier value.
                        inner = inner.new_child() if len(inner.maps) < 64 else ChainMap(dict(inner))
                    _bind(inner, parameter, value)
                return self._value(node.result, inner)
        if isinstance(node.callee, str):
            return self._operator(node.callee, node, scope)
        callee = self._value(node.callee, scope)
        if not isinstance(callee, Closure) or node.attributes:
            raise RelayError("only a function can be called, and without attributes.", node.line)
        return self.call(callee, [self._value(item, scope) for item in node.arguments], node.line)

    def _operator(self, name: str, call: tree.RelayCall, scope: Scope) -> Value:
        if name not in OPERATORS:
            raise RelayError(
                f"the operator {quote(name)} is not supported.{suggest(name, OPERATORS)} "
                "docs/formats.md lists those that are.",
                call.line,
            )
        operator = OPERATORS[name]
        arguments = []
        given = [(attribute.name, attribute.value) for attribute in call.attributes]
        for item in call.arguments:
            if isinstance(item, tree.Meta) and item.kind.endswith("Attrs"):
                given += self._metadata.attributes(item, operator.attributes).items()
            else:
                arguments.append(self._value(item, scope))
        stem = f"{name.rpartition('.')[2]}_{call.line}"
        self._emit.begin(stem, {SOURCE_OP: name, SOURCE_LINE: str(call.line)})
        try:
            if len(dict(given)) < len(given):
                raise RelayError("an attribute is given twice. Remove one.")
            with np.errstate(all="ignore"):
                result: Value = operator.apply(self._emit, arguments, dict(given))
        except ConversionError as error:
            raise RelayError(f"{name}: {error}", call.line) from None
        except (ValueError, LookupError, ArithmeticError) as error:
            detail = shorten(printable(str(error)), 120)
            raise RelayError(
                f"{name}: its attributes do not suit its arguments ({detail}).", call.line
            ) from None
        return result


def _bind(scope: Scope, parameter: tree.Parameter, value: Value) -> None:
    _check_type(quote(parameter.name.text), value, parameter.type, parameter.name.line)
    scope[parameter.name.text] = value


def _check_type(what: str, value: Value, declared: tree.Type | None, line: int) -> None:
    if isinstance(declared, tuple):
        if not isinstance(value, tuple) or len(value) != len(declared):
            raise RelayError(f"{what} is declared as a tuple of {len(declared)}, and is not one.", line)
        for item, kind in zip(value, declared, strict=True):
            if item is not None:
                _check_type(what, item, kind, line)
    elif declared is not None and (
        not isinstance(value, Tensor)
        or (value.dtype.name, value.rank) != (declared.dtype, len(declared.dims))
        or any(map(differ, value.dims, declared.dims))
    ):
        found = value if isinstance(value, Tensor) else "no tensor"
        raise RelayError(
            f"{what} is declared as {declared.dtype}{describe(declared.dims)}, but is {found}.", line
        )


def _look_up(name: tree.Name, scope: Scope) -> Value:
    """A dot may be part of a name, as in `%layer.0.weight`, or take a field of a tuple."""
    text = name.text
    fields = list[int]()
    while text not in scope:
        text, _, field = text.rpartition(".")
        if not field.isdecimal() or len(fields) > 100:
            raise RelayError(f"{quote(name.text)} is not defined before this line.", name.line)
        fields.append(int(field[:19]))
    value = scope[text]
    for index in reversed(fields):
        value = _field(value, index, name.line)
    return value


def _field(value: Value, index: int, line: int) -> Value:
    if not isinstance(value, tuple) or index >= len(value):
        found = f"a tuple of {len(value)}" if isinstance(value, tuple) else "not a tuple"
        raise RelayError(f"field {index} is taken from a value that is {found}.", line)
    return value[index]
