"""From Relay text to a syntax tree."""

import functools
import re
from typing import Any

import lark
from lark import Token

from bringup.formats.relay import tree
from bringup.formats.relay.tree import RelayError
from bringup.text import quote

MAX_NESTING = 100

_GRAMMAR = r"""
module: definition+ | free* block
definition: "def" GLOBAL function
free: "free_var" parameter ";"?
function: "(" _list{formal} ")" ["->" type] "{" block "}"
?formal: parameter | attribute
parameter: LOCAL ["{" _list{attribute} "}"] [":" type]
?type: "Tensor" "[" "(" _list{dim} ")" "," WORD "]" -> tensor_type
     | WORD -> scalar_type
     | "(" _list{type} ")" -> sequence
dim: NUMBER | "?" | "Any" | meta

block: binding* expression
binding: "let" parameter "=" expression ";" | LOCAL "=" expression ";"
?expression: sum | sum COMPARE sum -> infix
?sum: product | sum (PLUS | MINUS) product -> infix
?product: signed | product TIMES signed -> infix
?signed: postfix | MINUS signed -> negated
?postfix: atom | postfix FIELD -> projection
        | (WORD | postfix) OPEN _list{argument} ")" -> call
?argument: expression | attribute
?atom: (LOCAL | GLOBAL) -> name
     | (NUMBER | BOOL) -> literal
     | meta
     | "fn" function
     | "(" block ")"
     | "{" block "}"
     | "(" (expression "," _list{expression})? ")" -> group
meta: "meta" "[" WORD "]" "[" NUMBER "]"
attribute: WORD "=" setting
?setting: [MINUS] (NUMBER | BOOL) -> number
        | STRING -> string
        | ("None" | "nullptr") -> nothing
        | "[" _list{setting} "]" -> sequence
        | "(" _list{setting} ")" -> sequence
        | WORD "(" _list{attribute} ")" -> record
        | meta
_list{item}: (item ("," item)* ","?)?

OPEN: "("
PLUS: "+"
MINUS: "-"
TIMES: "*" | /\/(?![*\/])/
COMPARE: "==" | "!=" | "<=" | ">=" | "<" | ">"
BOOL.2: /(True|False)\b/
NUMBER.2: /(\d+(\.\d*)?([eE][-+]?\d+)?|inf|nan)([fiu](8|16|32|64)?)?(?![\w.])/
FIELD: /\.\d+/
WORD: /[A-Za-z_]\w*(\.[A-Za-z_]\w*)*/
LOCAL: /%\w+(([.\/]|::|:(?=\d))\w+)*/
GLOBAL: /@\w+/
STRING: /"(\\.|[^"\\\n])*"/
%ignore /\s+/
"""
_INFIX = dict(
    zip(
        "+ - * / == != < <= > >=".split(),
        "add subtract multiply divide equal not_equal less less_equal greater greater_equal".split(),
        strict=True,
    )
)
_NOT_CODE = re.compile(
    r'("(?:\\.|[^"\\\n])*"?)|/\*(?s:.*?)(?:\*/|\Z)|//.*|#\[ *version[^\]\n]*\]|^v0\.0\.\d+'
)
_UNSUPPORTED = re.compile(r'"[^"\n]*"|(?<![\w%@.])(if|match\??|ref|ref_read|ref_write)\s*\(')


def parse(text: str) -> dict[str, tree.Function]:
    """Return `@main` and the functions that it may call, by name."""
    code = _reachable(_NOT_CODE.sub(lambda found: found[1] or _blank(found[0]), text))
    if not code.strip():
        raise RelayError("it has no function. A Relay module defines @main.")
    for found in _UNSUPPORTED.finditer(code):
        if found[1]:
            message = f"{quote(found[1])} is not supported: only models without control flow can be read."
            raise RelayError(message, _line_at(code, found.start()))
    try:
        functions: Any = _parser().parse(code)
    except lark.UnexpectedCharacters as error:
        raise RelayError(f"{quote(error.char)} cannot stand here. Check the syntax.", error.line) from None
    except lark.UnexpectedToken as error:
        if error.token.type == "$END":
            raise RelayError("the file ends too soon. Copy the whole of it.", error.line) from None
        message = f"{quote(error.token)} cannot stand here. Check the syntax before it."
        raise RelayError(message, error.line) from None
    return dict(functions)


def _blank(text: str) -> str:
    return " " + "\n" * text.count("\n")


def _line_at(code: str, offset: int) -> int:
    return code.count("\n", 0, offset) + 1


def _reachable(code: str) -> str:
    """Blank out type definitions and unused functions. TVM prints its whole prelude with a model."""
    depth = 0
    starts = [0]
    for found in re.finditer(r'"(?:\\.|[^"\\\n])*"?|[(\[{]|[)\]}]|\b(?:def\s*@|(?:extern\s+)?type\s)', code):
        if found[0] in "([{":
            depth += 1
            if depth > MAX_NESTING:
                message = f"brackets nest more than {MAX_NESTING} deep, which is the limit. Name the parts."
                raise RelayError(message, _line_at(code, found.start()))
        elif found[0] in ")]}":
            depth -= 1
        elif depth == 0 and found[0][0] != '"' and code[found.start() - 1 : found.start()] not in ("%", "."):
            starts.append(found.start())
    first, *parts = (code[start:end] for start, end in zip(starts, [*starts[1:], len(code)], strict=True))
    names = [head[1] if (head := re.match(r"def\s*(@\w*)", part)) else None for part in parts]
    calls = {name: re.findall(r"@\w+", part) for name, part in zip(names, parts, strict=True) if name}
    pending = ["@main"] if "@main" in calls else list(calls)
    used: set[str] = set()
    while pending:
        if (name := pending.pop()) not in used:
            used.add(name)
            pending += calls.get(name, [])
    # A type that is never closed has swallowed what follows it, and the parser should say so.
    kept = [
        name in used or part.count("{") != part.count("}") for name, part in zip(names, parts, strict=True)
    ]
    return first + "".join(part if keep else _blank(part) for part, keep in zip(parts, kept, strict=True))


def _literal(token: Token) -> tree.Literal:
    line = token.line or 0
    if token.type == "BOOL":
        return tree.Literal(token == "True", "bool", line)
    parts = re.fullmatch(r"(inf|nan|.+?)(?:([fiu])(\d*))?", token)
    assert parts is not None
    digits, kind, bits = parts.groups()
    kind = kind or ("i" if digits.isdigit() else "f")
    if len(digits) > 400 or (kind != "f" and not digits.isdigit()):
        raise RelayError(f"{quote(token)} is not a number that Relay can hold.", line)
    dtype = {"f": "float", "i": "int", "u": "uint"}[kind] + (bits or "32")
    return tree.Literal(float(digits) if kind == "f" else int(digits), dtype, line)


def _whole(token: Token) -> int:
    value = _literal(token).value
    if not isinstance(value, int) or value >= 2**63:
        raise RelayError(f"{quote(token)} must be a whole number under 2**63.", token.line)
    return value


@lark.v_args(inline=True)
class _Builder(lark.Transformer[Token, Any]):
    """Each method builds the tree for the grammar's rule of the same name."""

    def module(self, *items: Any) -> dict[str, tree.Function]:
        if isinstance(items[-1], tree.Block):
            return {"@main": tree.Function(items[:-1], None, items[-1])}
        functions: dict[str, tree.Function] = {}
        for name, function in items:
            if functions.setdefault(str(name), function) is not function:
                raise RelayError(f"{quote(name)} is defined twice. Remove one.", name.line)
        return functions

    def definition(self, name: Token, function: tree.Function) -> tuple[Token, tree.Function]:
        return name, function

    def free(self, parameter: tree.Parameter) -> tree.Parameter:
        return parameter

    def function(self, *items: Any) -> tree.Function:
        # A function's attributes (Primitive, Compiler, hash) direct TVM's passes, and change no value.
        return tree.Function(tuple(p for p in items[:-2] if isinstance(p, tree.Parameter)), *items[-2:])

    def parameter(self, name: Token, *rest: Any) -> tree.Parameter:
        return tree.Parameter(self.name(name), rest[-1])

    def tensor_type(self, *items: Any) -> tree.TensorType:
        return tree.TensorType(items[:-1], str(items[-1]))

    def scalar_type(self, dtype: Token) -> tree.TensorType:
        return tree.TensorType((), str(dtype))

    def dim(self, size: object = None) -> int | None:
        return _whole(size) if isinstance(size, Token) else None

    def block(self, *items: Any) -> tree.Block:
        return tree.Block(items[:-1], items[-1])

    def binding(self, name: Token | tree.Parameter, value: tree.Expression) -> tuple[tree.Parameter, Any]:
        return (tree.Parameter(self.name(name), None) if isinstance(name, Token) else name), value

    def infix(self, left: tree.Expression, sign: Token, right: tree.Expression) -> tree.RelayCall:
        return tree.RelayCall(_INFIX[sign], (left, right), (), sign.line or 0)

    def negated(self, sign: Token, value: tree.Expression) -> tree.Expression:
        if isinstance(value, tree.Literal) and value.dtype != "bool":
            return tree.Literal(-value.value, value.dtype, value.line)
        return tree.RelayCall("negative", (value,), (), sign.line or 0)

    def projection(self, of: tree.Expression, field: Token) -> tree.Projection:
        return tree.Projection(of, int(field[1:20]), field.line or 0)

    def call(self, callee: Any, bracket: Token, *items: Any) -> tree.RelayCall:
        arguments = tuple(item for item in items if not isinstance(item, tree.Attribute))
        attributes = tuple(item for item in items if isinstance(item, tree.Attribute))
        return tree.RelayCall(
            str(callee) if isinstance(callee, Token) else callee, arguments, attributes, bracket.line or 0
        )

    def name(self, token: Token) -> tree.Name:
        return tree.Name(str(token), token.line or 0)

    def literal(self, token: Token) -> tree.Literal:
        return _literal(token)

    def group(self, *items: tree.Expression) -> tree.Tuple:
        return tree.Tuple(items)

    def meta(self, kind: Token, index: Token) -> tree.Meta:
        return tree.Meta(str(kind), _whole(index), kind.line or 0)

    def attribute(self, name: Token, value: object) -> tree.Attribute:
        return tree.Attribute(str(name), value)

    def number(self, sign: Token | None, token: Token) -> float:
        return -_literal(token).value if sign else _literal(token).value

    def string(self, token: Token) -> str:
        return str(token[1:-1])

    def nothing(self) -> None:
        return None

    def sequence(self, *items: object) -> tuple[object, ...]:
        return items

    def record(self, kind: Token, *fields: tree.Attribute) -> tree.Attribute:
        return tree.Attribute(str(kind), fields)


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr", start="module", transformer=_Builder())
