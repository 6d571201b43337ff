"""Finding the Python that has MegEngine, and running script.py in it."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bringup.errors import ModelError, UsageError
from bringup.formats.megengine.dump import MgeDump, read_dump
from bringup.text import printable, quote, shorten
from bringup.user_code import find_python

VARIABLE = "BRINGUP_MEGENGINE_PYTHON"
_SECONDS = 900
_HOW = (
    "Make an environment with Python 3.10: python3.10 -m venv mge && "
    f"mge/bin/pip install megengine==1.13.0 'numpy<1.24' 'setuptools<80' && export {VARIABLE}=$PWD/mge"
)
_DAMAGED = "It is damaged, or is not a graph from MegEngine's trace.dump. Download or dump it again."


def dump_of(path: Path, *, inner: bool = False) -> MgeDump:
    """Have MegEngine load and run a file. With `inner`, the dump has the values between operators too."""
    python, env = _interpreter()
    with tempfile.TemporaryDirectory(prefix="bringup-") as folder:
        target = Path(folder, "dump.npz")
        script = Path(__file__).with_name("script.py")
        command = [python, str(script), str(path.absolute()), str(target), *["inner"] * inner]
        try:
            done = subprocess.run(command, capture_output=True, input=b"", env=env, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise ModelError(f"MegEngine did not load and run it in {_SECONDS} s. {_DAMAGED}") from None
        except OSError as error:
            raise UsageError(f"{python} cannot be started: {error.strerror}. {_HOW}") from None
        if done.returncode < 0:
            raise ModelError(f"MegEngine crashed on it, with signal {-done.returncode}. {_DAMAGED}")
        if done.returncode or not target.exists():
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it gave no answer"
            raise UsageError(f"{python} cannot run MegEngine ({in_one_line(last)}). {_HOW}")
        dump = read_dump(target)
    if dump.failed_stage == "import":
        raise UsageError(f"{python} cannot import MegEngine ({in_one_line(dump.failure)}). {_HOW}")
    if dump.failed_stage == "load":
        raise ModelError(f"MegEngine cannot load it ({in_one_line(dump.failure)}). {_DAMAGED}")
    return dump


def in_one_line(message: str) -> str:
    return shorten(printable(" ".join(message.split())), 240)


def _interpreter() -> tuple[str, dict[str, str]]:
    """Return a Python, and the variables to start it with."""
    if given := os.environ.get(VARIABLE):
        if (python := find_python(given)) is None:
            raise UsageError(f"{VARIABLE} is {quote(given)}, which is not a Python or its folder. {_HOW}")
        return python, {
            key: text for key, text in os.environ.items() if key not in ("PYTHONPATH", "PYTHONHOME")
        }
    if importlib.util.find_spec("megengine") is None:
        raise UsageError(f"A .mge file is read by MegEngine, in the Python that {VARIABLE} names. {_HOW}")
    return sys.executable, dict(os.environ)
