"""Conditions that relate operands and attributes, in a small part of Python's syntax.

A target file is data: its expressions are walked here, and never given to `eval`.
"""

import ast
import math
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from bringup.rules.attributes import plain
from bringup.rules.facts import SMALL, Facts
from bringup.text import quote, suggest

MAX_LENGTH = 500
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "len": len,
    "min": min,
    "max": max,
    "sum": sum,
    "prod": math.prod,
}
_FIELDS = ("shape", "rank", "size", "dtype", "value", "constant")
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
}
_OTHER_SYNTAX = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.List, ast.Tuple, ast.Call),
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.BinOp, ast.Compare, ast.Load),
)


@dataclass(frozen=True)
class _Size:
    """A size that is not fixed. It equals itself, and any other question about it has no answer."""

    symbol: object

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _Size) and self.symbol == other.symbol:
            return True
        raise TypeError


class Condition:
    def __init__(self, need: str, text: str, operands: Collection[str], attributes: Collection[str]) -> None:
        """Raise ValueError if `text` is not a condition on those names."""
        self.need = need
        self._attributes = attributes
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is over {MAX_LENGTH} characters long. Make several conditions of it.")
        try:
            self._tree = ast.parse(" ".join(text.split()), mode="eval").body
        except (SyntaxError, RecursionError, MemoryError):
            raise ValueError("it is not an expression, such as x.shape[0] == 1.") from None
        names = [*operands, *attributes, *_FUNCTIONS]
        for node in ast.walk(self._tree):
            if not isinstance(node, (*_OTHER_SYNTAX, *_ARITHMETIC, *_COMPARISONS)):
                raise ValueError(f"a condition cannot use {type(node).__name__}.")
            if isinstance(node, ast.Name) and node.id not in names:
                raise ValueError(f"{quote(node.id)} is no operand or attribute.{suggest(node.id, names)}")
            if isinstance(node, ast.Attribute) and (
                node.attr not in _FIELDS or getattr(node.value, "id", "") not in operands
            ):
                raise ValueError(f"only an operand has fields, and they are: {', '.join(_FIELDS)}.")
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") not in _FUNCTIONS:
                raise ValueError(f"the only functions are: {', '.join(_FUNCTIONS)}.")

    def complaint(
        self, facts: Facts, operand: Callable[[str], Any], attribute: Callable[[str], Any]
    ) -> str | None:
        def look_up(name: str, as_operand: bool) -> Any:
            # Where opsets disagree on which of the two a name is, it is an operand only before a dot.
            if as_operand or name not in self._attributes:
                return operand(name)
            if isinstance(found := attribute(name), ir.Value):
                raise TypeError
            return found

        try:
            return None if _evaluate(self._tree, facts, look_up) else f"needs {self.need}"
        except (TypeError, ValueError, LookupError, ArithmeticError):
            return f"needs {self.need}, which cannot be shown"


def _evaluate(tree: ast.expr, facts: Facts, look_up: Callable[[str, bool], Any]) -> Any:
    def value(node: ast.expr | None) -> Any:
        match node:
            case None:
                return None
            case ast.Constant():
                return node.value
            case ast.Name():
                return look_up(node.id, False)
            case ast.Attribute(value=ast.Name(id=name)):
                return _field(facts, look_up(name, True), node.attr)
            case ast.List() | ast.Tuple():
                return [value(item) for item in node.elts]
            case ast.Slice():
                return slice(value(node.lower), value(node.upper), value(node.step))
            case ast.Subscript():
                return value(node.value)[value(node.slice)]
            case ast.Call(func=ast.Name(id=name)):
                arguments = [value(item) for item in node.args]
                return _FUNCTIONS[name](*(map(_numbers, arguments) if name == "prod" else arguments))
            case ast.BoolOp():
                return (all if isinstance(node.op, ast.And) else any)(value(item) for item in node.values)
            case ast.UnaryOp():
                return not value(node.operand) if isinstance(node.op, ast.Not) else -value(node.operand)
            case ast.BinOp():
                return _ARITHMETIC[type(node.op)](*_numbers([value(node.left), value(node.right)]))
            case ast.Compare():
                sides = [value(item) for item in (node.left, *node.comparators)]
                return all(_COMPARISONS[type(op)](*sides[at : at + 2]) for at, op in enumerate(node.ops))
        raise TypeError

    return value(tree)


def _numbers(items: Any) -> Any:
    """Arithmetic is on numbers only: a list or a string times a number could fill the memory."""
    if not all(isinstance(item, int | float) for item in items):
        raise TypeError
    return items


def _field(facts: Facts, value: object, name: str) -> Any:
    if not isinstance(value, ir.Value):
        raise TypeError
    if name == "constant":
        return value in facts.fixed
    found: Any
    if name == "value":
        found = plain(facts.constant(value)) if (facts.size(value) or 0) <= SMALL else None
    elif name == "dtype":
        found = (dtype := facts.dtype(value)) and dtype.numpy().name
    elif name == "size":
        found = facts.size(value)
    elif (found := facts.dims(value)) is not None:
        sizes = [dim if isinstance(dim, int) else _Size(dim or (value, at)) for at, dim in enumerate(found)]
        found = len(sizes) if name == "rank" else sizes
    if found is None:
        raise TypeError
    return found
