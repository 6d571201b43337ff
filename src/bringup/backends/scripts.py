"""The source by which a reproducer loads its backend, so that it runs the very code that the search ran.

A function given here is copied as text into a script that has no bringup. So it must import what it needs
inside itself, and use no constant of its module and no function that is not given with it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from bringup.text import source_of


def script_of(*functions: Callable[..., Any], **arguments: Any) -> str:
    """Return self-contained functions as source, with `load` calling the last one.

    A reproducer then runs the very code that the search ran.
    """
    sources = map(source_of, functions)
    settings = "".join(f", {key}={value!r}" for key, value in arguments.items())
    return "\n\n\n".join([*sources, f"def load(path):\n    return {functions[-1].__name__}(path{settings})"])


def own_copy(path: Path) -> Any:
    """Return a context that gives the path of a copy of a model, for a tool that may edit or remove its file.

    The copy lies beside the model, where its external data is. In a read-only folder the model is safe.
    """
    import contextlib
    import os
    import shutil

    @contextlib.contextmanager
    def copied() -> Any:
        name = os.path.join(os.path.dirname(path), f"model-{os.getpid()}-{os.urandom(4).hex()}.onnx")
        try:
            yield (
                shutil.copyfile(path, name) if os.access(os.path.dirname(name) or ".", os.W_OK) else str(path)
            )
        finally:
            with contextlib.suppress(OSError):
                os.unlink(name)

    return copied()
