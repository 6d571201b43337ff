"""Fetching what a device needs, and seeing that it answers. This runs in a worker."""

from collections.abc import Sequence

from bringup.backends.abilities import DeviceRuntime
from bringup.backends.machines import Machine
from bringup.backends.tvm import Tvm
from bringup.deployment.devices.address import Device
from bringup.deployment.devices.programs import install_runtime, shell_of
from bringup.deployment.devices.rpc import greet
from bringup.deployment.devices.runtimes import is_prepared, prepare_runtime, runtime_folder, runtime_versions
from bringup.deployment.result import PreparedRuntime


def prepare_runtimes(
    device: Device, runtimes: Sequence[DeviceRuntime]
) -> tuple[Machine | None, tuple[PreparedRuntime, ...]]:
    if device.is_rpc:  # The server has its own runtime, and does not tell its machine.
        Tvm().preload()
        greet(device)
        return None, ()
    machine = shell_of(device).machine
    prepared = []
    for runtime in runtimes:
        if fetched := not is_prepared(runtime, machine):
            prepare_runtime(runtime, machine)
        install_runtime(device, runtime)
        folder = runtime_folder(runtime, machine)
        prepared.append(PreparedRuntime(runtime.name, runtime_versions(runtime), folder, fetched))
    return machine, tuple(prepared)
