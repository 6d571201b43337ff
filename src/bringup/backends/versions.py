"""The versions of installed packages, without importing them."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
from contextlib import suppress
from pathlib import Path


def installed_version(package: str) -> str | None:
    if package == "onnxruntime" and (version := _module_version(package)):
        return version
    if package == "cv2":  # OpenCV comes as four distributions of this one module.
        builds = (f"opencv-{part}python{end}" for part in ("", "contrib-") for end in ("", "-headless"))
        return next(filter(None, map(installed_version, builds)), None)
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _module_version(name: str) -> str | None:
    """Read the version of the module that an import would give, without the cost of importing it.

    ONNX Runtime's builds are distributions of different names that overwrite one module, so their
    metadata does not say which of them is there.
    """
    spec = importlib.util.find_spec(name)
    with suppress(OSError):
        source = Path(spec.origin).read_text(errors="replace") if spec and spec.origin else ""
        if found := re.search(r"""^__version__ = ["'](.+?)["']""", source, re.M):
            return found[1]
    return None
