"""A user's own backend, as a command: `cmd:TOOL {model} {inputs} {outputs}`. No shell is involved."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bringup.backends.base import Backend, Explanation, Runner
from bringup.backends.scripts import script_of
from bringup.errors import BackendError
from bringup.text import quote


def call_command(path: Path, words: list[str], folder: str) -> Runner:
    import os
    import re
    import subprocess
    import tempfile
    import zipfile

    import numpy as np
    import onnx

    names = [info.name for info in onnx.load(path, load_external_data=False).graph.output]

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        with tempfile.TemporaryDirectory() as scratch:
            files = {
                "model": str(path),
                "inputs": f"{scratch}/inputs.npz",
                "outputs": f"{scratch}/outputs.npz",
            }
            with zipfile.ZipFile(files["inputs"], "w") as archive:
                for name, array in feeds.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array.astype(str) if array.dtype.hasobject else array)
            command = [re.sub(r"\{(model|inputs|outputs)\}", lambda m: files[m[1]], word) for word in words]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            if not os.path.exists(files["outputs"]):
                raise RuntimeError("The command succeeded, but wrote no outputs file")
            with np.load(files["outputs"]) as saved:
                return [saved[name if name in saved else f"arr_{i}"] for i, name in enumerate(names)]

    return run


class Command(Backend):
    def __init__(self, line: str) -> None:
        try:
            self._words = shlex.split(line)
        except ValueError as error:
            raise BackendError(f"cmd: the command cannot be split into words: {error}.") from error
        if not all(any(mark in word for word in self._words) for mark in ("{model}", "{outputs}")):
            raise BackendError("cmd: needs its placeholders, as in 'cmd:TOOL {model} {inputs} {outputs}'.")
        if not shutil.which(self._words[0]):
            raise BackendError(
                f"cmd: {quote(self._words[0])} is not a program that can be run. Check its path."
            )
        self.name = f"cmd:{Path(self._words[0]).name}"
        super().__init__()
        self._folder = os.getcwd()

    @property
    def identity(self) -> str:
        return f"cmd:{shlex.join(self._words)} in {self._folder}"

    def sources(self) -> list[Path]:
        words = [shutil.which(self._words[0]) or "", *(word.rpartition("=")[2] for word in self._words[1:])]
        return [
            Path(self._folder, word) for word in words if os.path.isfile(os.path.join(self._folder, word))
        ]

    def preload(self) -> None:
        import onnx  # noqa: F401

    def compile(self, path: Path) -> Runner:
        return call_command(path, self._words, self._folder)

    def script(self) -> str:
        return script_of(call_command, words=self._words, folder=self._folder)

    def explain(self, error: BaseException) -> Explanation:
        if not isinstance(error, subprocess.CalledProcessError):
            return super().explain(error)
        # A wrapper script passes a signal on as 128 plus its number.
        number = -error.returncode if error.returncode < 0 else error.returncode - 128
        if number in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE) or error.returncode < 0:
            return Explanation(f"The command died of {signal.Signals(number).name}", "crash")
        lines = [line for line in error.output.decode(errors="replace").splitlines() if line.strip()]
        errors = [line for line in lines if re.search("error|fatal|exception", line, re.I)]
        text = (errors or lines or ["no output"])[-1]
        kind = super().explain(Exception(text)).kind or (
            "compile-error" if "compil" in text.lower() else None
        )
        return Explanation(f"Exit status {error.returncode}: {text}", kind, str(error.returncode))
