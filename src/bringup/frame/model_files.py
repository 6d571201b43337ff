"""The one model file that a job writes."""

import os
from collections.abc import Sequence
from pathlib import Path

from bringup.errors import UsageError
from bringup.graph.save import data_path_of
from bringup.output import output_file, refuse_overwrite

_OTHER_FORMATS = (
    ".relay .mge .pt .pt2 .pth .pb .tflite .mlir .ort .npz .npy .json .safetensors .py .toml".split()
)


def model_path(output: str | os.PathLike[str], inputs: Sequence[Path]) -> Path:
    """Refuse, before any work is done, a place where a model cannot or must not be written."""
    path = output_file(output, inputs)
    if path.suffix.lower() in _OTHER_FORMATS:
        raise UsageError(f"Cannot write {path.suffix} files. Name it .onnx, or .onnxtxt for ONNX text.")
    refuse_overwrite(data_path_of(path), inputs)
    return path
