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
    for name in distributions_of(package):
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None


def distributions_of(package: str) -> list[str]:
    """Return the names that pip may know a package by, the one to install first."""
    if package == "cv2":  # OpenCV comes as four distributions of this one module.
        return [f"opencv-{part}python{end}" for part in ("", "contrib-") for end in ("-headless", "")]
    return [package]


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
