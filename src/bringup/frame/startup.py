"""Starting a job quickly: the workers import their backends while this process imports onnx-ir.

onnx-ir imports sympy for symbolic shapes, which we never use. That would be a fifth of a small diagnosis,
so it is put off until onnx-ir really calls it.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from bringup.backends.registry import BackendSpec, is_built_in
from bringup.formats.sources import ModelSource
from bringup.frame.options import Settings
from bringup.frame.wiring import model_and_backend, open_backend, reference_for
from bringup.workers.forking import fork_permit
from bringup.workers.workspace import Workspace

if TYPE_CHECKING:
    from bringup.frame.context import JobContext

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


@contextmanager
def start_job(source: ModelSource, backend: BackendSpec | None, settings: Settings) -> Iterator[JobContext]:
    source, spec = model_and_backend(source, backend)
    tested = open_backend(spec, settings.device)
    trusted = reference_for(tested, source, settings.reference)
    with Workspace(settings.budget, settings.memory_limit) as workspace:
        with fork_permit() as is_permitted:
            # To open any other backend, code of the user's may have run here.
            may_fork = is_permitted and all(is_built_in(one) and one.is_stock for one in (tested, trusted))
            pools = (
                workspace.start(tested, may_fork=may_fork),
                workspace.start(trusted, limited=False, may_fork=may_fork),
            )
        import_onnx_ir()
        from bringup.frame.context import JobContext

        yield JobContext(source, settings, (tested, trusted), pools, workspace)
