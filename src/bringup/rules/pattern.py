"""Patterns: small graphs whose inputs are wildcards, read from ONNX text or taken from a model."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir as ir

from bringup.errors import UsageError
from bringup.graph.load import bare_code
from bringup.graph.origins import SOURCE_OP
from bringup.graph.schemas import runtime_schemas
from bringup.graph.shapes import Inferred, from_type_proto
from bringup.rules.attributes import attribute_names, history, plain
from bringup.text import printable, quote, shorten, suggest
from bringup.values.arrays import Array

MAX_STEPS = 20_000
MAX_NESTING = 50
_DOMAINS = ("com.microsoft", "ai.onnx", "ai.onnx.ml")


class PatternError(UsageError):
    """A pattern makes no sense. `word` is the text at fault, by which its line can be found."""

    def __init__(self, message: str, word: str = "") -> None:
        super().__init__(message)
        self.word = word


@dataclass(frozen=True)
class Wildcard:
    """An attribute written as `@name`, which takes any value."""

    name: str


@dataclass(frozen=True)
class Step:
    op: str
    domain: str = ""
    inputs: tuple[str, ...] = ()  # An empty name is an input that must be absent.
    outputs: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    sources: tuple[str, ...] = ()  # The Relay operators that it takes. None means any.


@dataclass(frozen=True)
class Pattern:
    name: str
    steps: tuple[Step, ...]  # The root is first. Each other shares a value with one before it.
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()  # None for a bare operator, which takes any inputs and attributes.
    constants: Mapping[str, Array] = field(default_factory=dict)
    types: Mapping[str, Inferred] = field(default_factory=dict)


def bare_operator(name: str, written: str) -> Pattern:
    if not re.fullmatch(r"([\w-]+\.)*[^\W\d]\w*", written):
        raise PatternError(f"{quote(written)} is not one operator's name, such as Conv.", written)
    domain, _, op = written.rpartition(".")
    return Pattern(name, (Step(op, _checked_domain(op, domain)),))


def parse_patterns(text: str) -> list[Pattern]:
    """Read functions in ONNX's text syntax, or one graph. The first may leave its name out."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # Text copied from a web page has them.
    code = bare_code(text, MAX_NESTING, PatternError)
    if not code.strip():
        raise PatternError("it is empty. Write a pattern such as: relu (x) => (y) { y = Relu(x) }")
    text = f"pattern {text}" if code.lstrip().startswith("(") else text
    complaints = []
    for prefix in ("m () => () {} ", ""):
        try:
            model = onnx.parser.parse_model(prefix + text)
        except Exception as error:  # Besides ParseError, C++ number conversions throw several kinds.
            detail = error.args[0] if error.args else ""
            detail = detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
            complaints.append(detail.replace(prefix, ""))
            continue
        if model.functions or not prefix:
            bodies: Iterable[Any] = model.functions if prefix else [model.graph]
            opsets = model.opset_import
            return [from_proto(body.name, body, getattr(body, "opset_import", opsets)) for body in bodies]
    detail = complaints[-1 if "ir_version" in code else 0]
    detail = re.sub(r"\[ParseError at position \(line: (\d+) column: \d+\)\]", r"line \1.", detail)
    raise PatternError(
        f"it is not valid ONNX text: {printable(' '.join(shorten(s, 160) for s in detail.splitlines()))}"
    )


def from_proto(
    name: str, body: onnx.GraphProto | onnx.FunctionProto, opsets: Iterable[onnx.OperatorSetIdProto]
) -> Pattern:
    if len(body.node) > MAX_STEPS:
        raise PatternError(f"it has over {MAX_STEPS:,} operators, which is the limit.")
    constants: dict[str, Array] = {}
    if isinstance(body, onnx.GraphProto):
        constants = {tensor.name: _array(tensor) for tensor in body.initializer}
        inputs = [info.name for info in body.input if info.name not in constants]
        outputs = [info.name for info in body.output]
        described = list(body.input)
    else:
        inputs = list(body.input)
        outputs = list(body.output)
        described = list(body.value_info)
    types = {
        info.name: kind for info in described if info.name in inputs and (kind := from_type_proto(info.type))
    }
    opset = next((entry.version for entry in opsets if not entry.domain), onnx.defs.onnx_opset_version())
    defined = {"", *inputs, *constants}
    steps = []
    for node in body.node:
        if unknown := [value for value in node.input if value not in defined]:
            raise PatternError(
                f"{quote(unknown[0])} is used before it is defined.{suggest(unknown[0], defined)}", unknown[0]
            )
        if twice := [value for value in node.output if value and value in defined]:
            raise PatternError(f"{quote(twice[0])} is defined twice. Rename one.", twice[0])
        defined.update(node.output)
        if node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1:
            constants[node.output[0]] = _array(node.attribute[0])
        else:
            steps.append(_step(node, constants, opset))
    return Pattern(name, _search_order(steps, outputs), tuple(inputs), tuple(outputs), constants, types)


def _array(source: onnx.TensorProto | onnx.AttributeProto) -> Array:
    try:
        value = source if isinstance(source, onnx.TensorProto) else onnx.helper.get_attribute_value(source)
        return ir.tensor(value).numpy()
    except Exception:  # The parser checks nothing of a tensor, so any step of this can fail.
        raise PatternError("a constant's elements do not fit its type and shape.", "Constant") from None


def _checked_domain(op: str, domain: str) -> str:
    domain = "" if domain == "ai.onnx" else domain
    known = runtime_schemas() if domain == "com.microsoft" else history()
    names = [name for home, name in known if home == domain]
    # Any other domain is taken on trust, unless it looks like a slip.
    near = [] if names else difflib.get_close_matches(domain, _DOMAINS, n=1, cutoff=0.72)
    if (near and not domain.startswith(f"{near[0]}.")) or domain == "nn":
        hint = (
            f" Did you mean {quote(near[0])}?"
            if near
            else " A pattern names ONNX's operators, and not Relay's."
        )
        raise PatternError(f"{quote(domain)} is not a known domain.{hint}", op)
    if names and op not in names:
        hint = suggest(op, names) or suggest(op.title(), names) or " Give another vendor's with its domain."
        raise PatternError(f"{quote(op)} is not an operator of {domain or 'ONNX'}.{hint}", op)
    return domain


def _step(node: onnx.NodeProto, constants: Mapping[str, Array], opset: int) -> Step:
    op = node.op_type
    domain = _checked_domain(node.op_type, node.domain)
    versions = history().get((domain, op), [])
    known = attribute_names(op, domain)
    if versions and not any(one.min_input <= len(node.input) <= one.max_input for one in versions):
        raise PatternError(f"{op} cannot have {len(node.input)} inputs.", op)
    attributes: dict[str, Any] = {}
    for entry in node.attribute:
        if versions and entry.name not in known:
            raise PatternError(
                f"{op} has no attribute {quote(entry.name)}.{suggest(entry.name, known)}", entry.name
            )
        if entry.HasField("g") or entry.graphs:
            raise PatternError(f"a pattern cannot hold the body of {op}.", op)
        if entry.ref_attr_name:
            attributes[entry.name] = Wildcard(entry.ref_attr_name)
        else:
            attributes[entry.name] = plain(
                _array(entry) if entry.HasField("t") else onnx.helper.get_attribute_value(entry)
            )
    # A constant that other opsets keep as an attribute is compared as one, so that it matches both.
    inputs = list(node.input)
    schema = next((one for one in reversed(versions) if one.since_version <= opset), None)
    formals = schema.inputs[: len(inputs)] if schema else []
    for index, formal in enumerate(formals):
        if formal.name in known and inputs[index] in constants:
            attributes[formal.name], inputs[index] = plain(constants[inputs[index]]), ""
    sources = tuple(entry.value for entry in node.metadata_props if entry.key == SOURCE_OP)
    return Step(op, domain, tuple(inputs), tuple(node.output), attributes, sources)


def _search_order(steps: Sequence[Step], outputs: Sequence[str]) -> tuple[Step, ...]:
    """Go back from the last node. Those that do not lead to it are reached through what they read."""
    maker = {name: index for index, step in enumerate(steps) for name in step.outputs if name}
    if unmade := [name for name in outputs if name not in maker] or ([] if outputs else ["its result"]):
        raise PatternError(f"no operator of the pattern computes {quote(unmade[0])}.", unmade[0])
    readers = defaultdict(list)
    for index, step in enumerate(steps):
        for name in filter(None, step.inputs):
            readers[name].append(index)
    for step in steps:
        if not any(name in readers or name in outputs for name in step.outputs if name):
            raise PatternError(f"nothing uses the result of its {step.op}. Remove it, or return it.", step.op)
    order: dict[int, None] = {}
    backward = [len(steps) - 1]
    sideways = list[int]()
    while backward or sideways:
        if (index := (backward or sideways).pop()) not in order:
            order[index] = None
            step = steps[index]
            backward += [maker[name] for name in reversed(step.inputs) if name in maker]
            sideways += [reader for name in (*step.inputs, *step.outputs) for reader in readers.pop(name, ())]
    if len(order) < len(steps):
        raise PatternError("its operators are not connected. Make a pattern of each part.")
    return tuple(steps[index] for index in order)
