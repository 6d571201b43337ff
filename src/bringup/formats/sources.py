"""What a caller can give as MODEL, and which format it is in. Importing this is cheap."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir
    from torch.export import ExportedProgram

# A tuple is a PyTorch model with its example inputs.
ModelSource: TypeAlias = (
    "str | os.PathLike[str] | bytes | IO[bytes] | ir.Model | onnx.ModelProto"
    " | tuple[Any, ...] | ExportedProgram"
)
SUFFIXES = {".onnx": "onnx", ".onnxtxt": "onnx", ".relay": "relay", ".mge": "megengine", ".pt2": "pytorch"}


def format_of(source: object) -> str:
    """Name a model's format. Whatever is no other is ONNX, whose loader can say what else it may be."""
    if isinstance(source, str | os.PathLike):
        is_python = re.fullmatch(r".+\.py(:\w*)?", os.fspath(source), re.IGNORECASE)
        return "pytorch" if is_python else SUFFIXES.get(Path(source).suffix.lower(), "onnx")
    torch = sys.modules.get("torch")
    exported = torch is not None and isinstance(source, torch.export.ExportedProgram)
    return "pytorch" if exported or isinstance(source, tuple) or callable(source) else "onnx"
