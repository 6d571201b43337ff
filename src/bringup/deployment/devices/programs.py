"""Running saved code with its runtime's own program, on a device that has a shell."""

import itertools
import re
import signal
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401  # It teaches numpy the names of its types.
import numpy as np

from bringup.backends.abilities import Details, DeviceRuntime
from bringup.deployment.devices.address import ATTEMPTS, PAUSE_SECONDS, Device, gone
from bringup.deployment.devices.runtimes import find_runtime
from bringup.deployment.devices.shell import LostError, Qemu, Shell
from bringup.deployment.devices.ssh import Ssh
from bringup.errors import CrashError, DeviceError
from bringup.text import shorten
from bringup.workers.device_wait import waiting_for

# Other signals come from outside the program, as when the device shuts down.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)
_NOT_THE_MODEL = re.compile(r"INCOMPATIBLE|version mismatch|No space|parsing (input|value)|numpy_io|fwrite")

Result = TypeVar("Result")
_shells: dict[Device, Shell] = {}  # A worker keeps one connection to each device.
_stale: set[str] = set()
_numbers = itertools.count()


def shell_of(device: Device) -> Shell:
    return _retried(device, lambda shell: shell)


def install_runtime(
    device: Device, runtime: DeviceRuntime, then: Callable[[Shell], Any] = lambda _: None
) -> Any:
    """See that a backend's program is on the device and starts there, and go on to `then`."""
    folder = find_runtime(runtime, shell_of(device).machine, device.label)
    program = runtime.program

    def work(shell: Shell) -> Any:
        if program not in shell.placed:
            for file in folder.iterdir():
                shell.put(file.name, file)
            status, log = shell.run([f"./{program}", "--help"])
            if status:
                raise DeviceError(f"The runner {program} does not start on {device.label}: {_gist(log)}")
            shell.placed.add(program)
        return then(shell)

    return _retried(device, work)


def _retried(device: Device, work: Callable[[Shell], Result]) -> Result:
    silent = f"{device.label} did not answer within {device.wait:g} s. Check it, or add ?wait=SECONDS."
    for attempt in range(ATTEMPTS):
        with waiting_for(device.label):
            time.sleep(PAUSE_SECONDS * bool(attempt))
            try:
                if device not in _shells:
                    with waiting_for(device.label, device.wait + 5, silent):
                        _shells[device] = Qemu(device) if device.kind == "qemu" else Ssh(device)
                return work(_shells[device])
            except LostError as error:
                cause = str(error)
                if device in _shells:
                    _shells.pop(device).close()
    raise DeviceError(gone(device, cause))


class RemoteProgram:
    """A runner. The code is sent once, and again only after a new connection."""

    def __init__(self, device: Device, runtime: DeviceRuntime, folder: Path, details: Details) -> None:
        self._device = device
        self._runtime = runtime
        self._folder = folder
        self._details = details
        self._prefix = f"m{next(_numbers)}-"
        self._sent: list[str] = []
        weakref.finalize(self, _stale.update, self._sent)

    def __call__(self, feeds: Mapping[str, Any]) -> Sequence[Any]:
        for value in feeds.values():
            if not isinstance(value, np.ndarray) or value.dtype.kind in "OSU":
                raise DeviceError(f"{self._device.label} takes only tensors of numbers as inputs.")
        return list(install_runtime(self._device, self._runtime, lambda shell: self._attempt(shell, feeds)))

    def _attempt(self, shell: Shell, feeds: Mapping[str, Any]) -> list[Any]:
        if unused := shell.placed & _stale:
            shell.remove(sorted(unused))
            shell.placed -= unused
        for index, array in enumerate(feeds.values()):
            shell.put(f"in-{index}", array.tobytes())
        return self._runtime.run(self, self._folder, self._details, list(feeds.values()))

    def place(self, name: str, array: Any = None) -> str:
        shell = _shells[self._device]
        if (there := self._prefix + name) not in shell.placed:
            shell.put(there, self._folder / name if array is None else array.tobytes())
            shell.placed.add(there)
            self._sent.append(there)
        return there

    def fetch(self, name: str) -> bytes:
        return _shells[self._device].get(name)

    def run(self, arguments: Sequence[str]) -> None:
        program = self._runtime.program
        status, log = _shells[self._device].run([f"./{program}", *arguments])
        if -status in _CRASHES:
            raise CrashError(f"The code died of {signal.Signals(-status).name} on the device")
        if status < 0:
            raise LostError(f"{program} was killed from outside, perhaps for lack of memory")
        if status == 1 and not _NOT_THE_MODEL.search(log):
            raise RuntimeError(_gist(log))
        if status:
            raise DeviceError(f"{program} cannot do its part on {self._device.label}: {_gist(log)}")


def _gist(log: str) -> str:
    return shorten(" ".join(re.sub(r"(?m)^EXEC @.*", "", log).split()), 1000) or "no message"
