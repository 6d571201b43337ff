"""A backend that compiles here and runs on a device."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bringup.backends.abilities import (
    CompilesInStages,
    Details,
    DeviceRuntime,
    HasOwnForm,
    NamesFailingPass,
    RunsOnDevice,
    Saves,
    Switches,
    machine_for,
)
from bringup.backends.base import Backend, Runner
from bringup.backends.composite import Wrapper
from bringup.backends.machines import Machine, machine_of, this_machine
from bringup.backends.registry import names_with
from bringup.backends.reopening import moved_to_device, opening_of
from bringup.deployment.devices.address import Device
from bringup.deployment.devices.runtimes import find_runtime
from bringup.deployment.devices.shell import emulator
from bringup.errors import BackendError, SetupError


class OnDevice(Wrapper):
    forwards = (Switches, CompilesInStages, NamesFailingPass, HasOwnForm)

    def __init__(self, backend: Backend, device: Device) -> None:
        super().__init__(backend)
        self.device = device
        if not self._runtime.speaks_rpc and device.is_rpc:
            raise BackendError(
                f"{device.label} speaks TVM's protocol. For {backend.name}, use ssh:// or qemu:aarch64."
            )
        if "triple" in backend.options:
            self.require(machine_of(backend.options["triple"]))

    @property
    def _runtime(self) -> DeviceRuntime:
        if not self.backend.can(RunsOnDevice):
            raise BackendError(
                f"Only {' and '.join(names_with(RunsOnDevice))} run on a device, and {self.backend.label} "
                "does not. Choose one with -b."
            )
        return self.backend.ability(RunsOnDevice).device_runtime

    @property
    def label(self) -> str:
        return f"{self.backend.label}@{self.device.label}"

    def opening(self, variable: str) -> list[str]:
        return [*opening_of(self.backend, variable), moved_to_device(variable, self.device.label)]

    def preload(self) -> None:
        super().preload()
        import bringup.deployment.devices.programs  # noqa: F401

    def prepare(self) -> None:
        if self.device.kind == "qemu":
            emulator(self.device)
            find_runtime(self._runtime, Machine(self.device.host, "linux"), self.device.label)
        (self.backend if self.device.kind == "ssh" else self.builder()).prepare()

    def builder(self) -> Backend:
        """Return the backend with the device's triple, unless it has one. An RPC server tells none."""
        if "triple" in self.backend.options or self.device.is_rpc:
            return self.backend
        machine = self._machine()
        return (
            self.backend
            if machine.is_like(this_machine())
            else self.backend.with_options({"triple": machine.triple})
        )

    def compile(self, path: Path) -> Runner:
        builder = self.builder()
        folder = tempfile.TemporaryDirectory()
        runner = self.start(
            Path(folder.name),
            builder.ability(Saves).save(path, Path(folder.name), False),
            machine_for(builder),
        )

        def run(feeds: Mapping[str, Any], _: object = folder) -> Sequence[Any]:  # It keeps the folder.
            return runner(feeds)

        return run

    def start(self, folder: Path, details: Details, built_for: Machine) -> Runner:
        """Return a runner for saved code."""
        from bringup.deployment.devices.programs import RemoteProgram
        from bringup.deployment.devices.rpc import RemoteLibrary

        if self.device.is_rpc:
            return RemoteLibrary(self.device, built_for, folder, details)
        self._require(built_for, self._machine())
        return RemoteProgram(self.device, self._runtime, folder, details)

    def require(self, built_for: Machine) -> None:
        """Refuse code that the device cannot run, where that is known without connecting."""
        if self.device.kind == "qemu":
            self._require(built_for, self._machine())

    def _machine(self) -> Machine:
        if self.device.kind == "qemu":
            return Machine(self.device.host, "linux", None)
        from bringup.deployment.devices.programs import shell_of

        return shell_of(self.device).machine

    def _require(self, built_for: Machine, found: Machine) -> None:
        if obstacle := built_for.obstacle(found):
            raise SetupError(
                f"The code cannot run on {self.device.label}: {obstacle}. "
                f"Compile it with {self.name}:triple={found.triple}."
            )
