"""Loading ONNX, binary or text, from paths, bytes and file objects."""

import codecs
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from bringup.errors import ModelError
from bringup.graph.collector import collector_paused
from bringup.graph.copy import TensorMap, copy_model
from bringup.graph.external import HeldWeights, locate
from bringup.graph.protos import from_proto, to_proto
from bringup.graph.sniff import is_megengine, not_a_model
from bringup.graph.validate import isolate_malformed, validate
from bringup.graph.walk import tensors
from bringup.output import expanded
from bringup.text import printable, shorten

MAX_FILE_BYTES = 2**31 - 1  # Protobuf's limit. External data has none.
MAX_TEXT_NESTING = 200
_NOTES = "bringup.notes"
_MADE_UP = "bringup.made_up_names"

Source = str | os.PathLike[str] | bytes | IO[bytes] | IO[str] | onnx.ModelProto


def load(source: Source) -> ir.Model:
    """Read and validate a model. Its nodes come back sorted and named; external data is read on use."""
    return _load(source, _read)


def load_despite_malformed_nodes(source: Source) -> ir.Model:
    """As `load`, with a node of the domain `BROKEN` in place of each malformed one."""

    def read(source: Source) -> onnx.ModelProto:
        isolate_malformed(proto := _read(source))
        return proto

    return _load(source, read)


def _load(source: Source, read: Callable[[Source], onnx.ModelProto]) -> ir.Model:
    path = None
    if isinstance(source, str) and "=>" in source and "{" in source and not os.path.exists(source):
        raise ModelError("This is ONNX text, where a path is expected. Read it with from_text.")
    if isinstance(source, str | os.PathLike):
        source = path = expanded(Path(source))
    elif isinstance(name := getattr(source, "name", None), str) and os.path.isfile(name):
        path = Path(name)
    try:
        return _convert(read(source), lambda tensor: locate(tensor, path and path.absolute()))
    except ModelError as error:
        raise ModelError(f"{path or 'The model'}: {error}") from error.__cause__


def from_text(text: str) -> ir.Model:
    """Build a model from ONNX's text syntax. The header with the opset may be left out."""
    return load(text.encode(errors="replace"))


def notes_of(model: ir.Model) -> list[str]:
    """Return what was repaired or assumed while the model was read."""
    return list(model.meta.get(_NOTES, ()))


def made_up_names(model: ir.Model) -> frozenset[str]:
    """Return the names that nodes were given while the model was read."""
    return frozenset(model.meta.get(_MADE_UP, ()))


def add_notes(model: ir.Model, notes: list[str]) -> None:
    model.meta[_NOTES] = notes_of(model) + notes


def read_file(path: Path) -> bytes:
    try:
        if path.is_dir():
            found = [other.name for other in sorted(path.glob("*.onnx"))]
            raise ModelError(
                f"this is a folder. Name the model file{f', such as {found[0]}' if found else ''}."
            )
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ModelError("the file is over 2 GiB, protobuf's limit. Export it with external data.")
        with path.open("rb") as file:
            return file.read() if path.is_file() else file.read(MAX_FILE_BYTES)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot be read: {getattr(error, 'strerror', error)}. Check the path.") from error


def decode(data: bytes) -> str:
    """Decode text as editors save it: UTF-8 or UTF-16, with or without a BOM, with any line ending."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read(source: Source) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        return proto
    if isinstance(source, str | os.PathLike):
        return _parse(read_file(Path(source)))
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source))
    if not hasattr(source, "read"):
        raise ModelError(f"it is a {type(source).__name__}. Give a path, bytes or a file object.")
    try:
        data = source.read()
        return _parse(data.encode() if isinstance(data, str) else data)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot be read ({shorten(str(error), 100)}). Open it with mode 'rb'.") from error


def _parse(data: bytes) -> onnx.ModelProto:
    # A binary model starts with its IR version, whose tag is a control character.
    if not data.startswith(b"\x08") or is_megengine(data):
        if cause := not_a_model(data[:64]):
            raise ModelError(cause)
        if not re.search(r"[\x00-\x08\x0e-\x1f]", decode(data[:512])):
            return _parse_text(decode(data))
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        raise ModelError(
            "it is truncated or corrupt, or is not an ONNX model. Download or export it again."
        ) from error


def bare_code(text: str, most: int, error: type[Exception]) -> str:
    """Return ONNX text without strings and comments. Raise if it nests too deep for the native parser."""
    code = re.sub(r'"(?:[^"\\]|\\.)*"|#.*', "", text)
    depth = 0
    for bracket in re.findall(r"[(){}]", code):
        depth += 1 if bracket in "({" else -1
        if depth > most:
            raise error(f"its brackets nest more than {most} deep, which is the limit.")
    return code


def _parse_text(text: str) -> onnx.ModelProto:
    code = bare_code(text, MAX_TEXT_NESTING, ModelError)
    header = "" if code.lstrip().startswith("<") else '<ir_version: 10, opset_import: ["" : 21]> '
    if "\0" in text:  # The parser would stop there.
        raise ModelError("it is text with NUL bytes in it, so it is damaged. Download or export it again.")
    try:
        # onnx.save also writes protobuf's own two text forms, by the file's ending.
        if code.lstrip().startswith("{") and '"graph"' in text:
            return onnx.load_model_from_string(text, "json")
        if re.match(r"\s*ir_version\s*:", code):
            return onnx.load_model_from_string(text, "textproto")
        return onnx.parser.parse_model(header + text)
    except Exception as error:  # Besides ParseError, C++ number conversions throw several kinds.
        detail = error.args[0] if error.args else ""
        detail = detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
        detail = printable(" ".join(shorten(line, 160) for line in detail.replace(header, "").splitlines()))
        raise ModelError(f"it is text, but not valid ONNX text: {shorten(detail, 400)}") from error


@collector_paused()
def _convert(proto: onnx.ModelProto, find_data: TensorMap) -> ir.Model:
    try:
        given = {node.name for node in proto.graph.node}
        notes = validate(proto)
        model = from_proto(proto)
        if any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors(model)):
            model = copy_model(model, find_data)
    except (ModelError, MemoryError):
        raise
    except Exception as error:  # A damaged file can break the libraries in any way.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        detail = shorten(printable(str(cause)), 200)
        raise ModelError(f"it is malformed ({detail}). Download or export it again.") from error
    add_notes(model, notes)
    model.meta[_MADE_UP] = frozenset(node.name for node in proto.graph.node) - given
    return model


def revalidate(model: ir.Model) -> ir.Model:
    """Return a checked, sorted and named copy of a model in memory. It shares the large weights."""
    held = HeldWeights()
    proto = to_proto(copy_model(model, held.hold))
    try:
        checked = _convert(proto, held.restore)
    except ModelError as error:
        raise ModelError(f"The model: {error}") from error.__cause__
    checked.meta[_NOTES] = notes_of(model) + notes_of(checked)
    return checked
