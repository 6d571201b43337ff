"""Importing onnx-ir quickly.

onnx-ir imports sympy for symbolic shapes, which we never use. That would be a fifth of a small diagnosis,
so it is put off until onnx-ir really calls it.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

_NAMED_ON_IMPORT = ("Max", "Min", "Mod", "floor", "sqrt")


class _Deferred(ModuleType):
    """Stands in for sympy inside onnx-ir alone, and imports the real one on first use."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get("sympy") is self:
            if name in _NAMED_ON_IMPORT:
                return lambda *arguments: getattr(self, name)(*arguments)
            del sys.modules["sympy"]
        return getattr(importlib.import_module("sympy"), name)


def import_onnx_ir() -> None:
    if "sympy" in sys.modules or "onnx_ir" in sys.modules:
        return
    stand_in = sys.modules["sympy"] = _Deferred("sympy")
    try:
        importlib.import_module("onnx_ir")
    finally:
        if sys.modules.get("sympy") is stand_in:
            del sys.modules["sympy"]
