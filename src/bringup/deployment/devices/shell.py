"""A scratch folder in which programs can be run, and qemu's."""

import os
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from bringup.backends.machines import Machine, this_machine
from bringup.deployment.devices.address import Device
from bringup.errors import SetupError


class LostError(Exception):
    """The connection to a device failed. Another attempt may work."""


class Shell(ABC):
    """File names are ours, never a model's, and hold only letters, digits, dots and dashes."""

    machine: Machine

    def __init__(self) -> None:
        self.placed: set[str] = set()  # The files that need not be sent again.

    @abstractmethod
    def put(self, name: str, data: bytes | Path) -> None: ...

    @abstractmethod
    def get(self, name: str) -> bytes: ...

    @abstractmethod
    def remove(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    def run(self, words: Sequence[str]) -> tuple[int, str]:
        """Run a program in the folder. Return its status, or minus its signal, and what it printed."""

    @abstractmethod
    def close(self) -> None: ...


def emulator(device: Device) -> list[str]:
    """Return the words that go before a program of another architecture."""
    machine = Machine(device.host, "linux")
    qemu = shutil.which(f"qemu-{device.host}") or shutil.which(f"qemu-{device.host}-static")
    if qemu is None:
        raise SetupError(
            f"{device.label} needs qemu-{device.host}. On Debian and Ubuntu: apt install qemu-user"
        )
    root = os.environ.get("QEMU_LD_PREFIX") or (
        "/" if machine.is_like(this_machine()) else f"/usr/{machine.triple}"
    )
    if not any(Path(root).glob(f"lib*/ld-linux-{device.host}.so.1")):
        raise SetupError(
            f"{device.label} needs the C and C++ libraries for {machine} in {root}. Set QEMU_LD_PREFIX, "
            f"or on Debian and Ubuntu: apt install g++-{machine.triple}"
        )
    return [qemu, "-L", root]


class Qemu(Shell):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self.machine = Machine(device.host, "linux", None)
        self._emulator = emulator(device)
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)

    def put(self, name: str, data: bytes | Path) -> None:
        self.remove([name])
        try:
            if isinstance(data, Path):
                (self._folder / name).symlink_to(data.absolute())
            else:
                (self._folder / name).write_bytes(data)
        except OSError as error:
            raise SetupError(
                f"Cannot write temporary files ({error}). Free some space, or set TMPDIR."
            ) from error

    def get(self, name: str) -> bytes:
        return (self._folder / name).read_bytes()

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            (self._folder / name).unlink(missing_ok=True)

    def run(self, words: Sequence[str]) -> tuple[int, str]:
        done = subprocess.run(
            [*self._emulator, *words],
            cwd=self._folder,
            input=b"",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        return done.returncode, done.stdout.decode(errors="replace")

    def close(self) -> None:
        self._scratch.cleanup()
