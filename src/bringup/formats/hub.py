"""Models on the Hugging Face Hub: `hf:OWNER/REPO/PATH`, or `hf:OWNER/REPO@REVISION/PATH`."""

import os
import posixpath
from pathlib import Path

from bringup.errors import ModelError
from bringup.graph.external import data_locations
from bringup.text import printable, shorten

_FORM = "Write it as hf:OWNER/REPO/PATH, such as hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx."


def download(spec: str) -> Path:
    """Fetch a model and its external data into the Hugging Face cache, and return its path there."""
    parts = spec.removeprefix("hf:").lstrip("/").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{spec} does not name a file. {_FORM}")
    name, _, revision = parts[1].partition("@")
    path = _fetch(spec, f"{parts[0]}/{name}", parts[2], revision or None)
    commit = path.parents[len(Path(parts[2]).parts) - 1].name
    for location in data_locations(path):
        _fetch(spec, f"{parts[0]}/{name}", posixpath.join(posixpath.dirname(parts[2]), location), commit)
    return path


def _fetch(spec: str, repository: str, file: str, revision: str | None) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        cause = shorten(printable((str(error).strip().splitlines() or [type(error).__name__])[0]), 200)
        raise ModelError(
            f"{spec}: cannot download {printable(file)} from {repository} ({cause}). Check the name and the "
            "network; for a private model, run hf auth login."
        ) from error
