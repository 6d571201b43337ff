"""`device prepare`: fetch what a device needs, and see that it answers."""

from bringup.backends.abilities import RunsOnDevice
from bringup.backends.registry import BUILT_IN, built_in_backends
from bringup.deployment.devices.address import parse_device
from bringup.deployment.devices.prepare import prepare_runtimes
from bringup.deployment.result import PreparedDevice
from bringup.errors import BackendError
from bringup.workers.messages import Call
from bringup.workers.workspace import Workspace

_SECONDS = 3600  # Enough to download the wheels on a slow line.


def prepare_device(device: str) -> PreparedDevice:
    """Fetch into the user's cache the runtimes of the installed TVM and IREE, for the device's architecture.

    An RPC server has its own runtime, so it is only leased once and released.
    """
    place = parse_device(device)
    runtimes = []
    notes = []
    for backend in built_in_backends():
        if not backend.can(RunsOnDevice):
            continue
        runtime = backend.ability(RunsOnDevice).device_runtime
        if place.is_rpc and not runtime.speaks_rpc:
            continue
        if None in backend.versions().values():
            command = BUILT_IN[backend.name].install_command
            notes.append(f"{backend.name} is not installed. For it, run: {command}")
        else:
            runtimes.append(runtime)
    if not runtimes:
        raise BackendError(f"{place.label} needs a backend to run, and {notes[0]}")
    # A worker does it, so that waits are bounded and Ctrl-C leaves neither pip nor ssh behind.
    with Workspace() as workspace:
        reply = workspace.start(None, limited=False).call(Call(prepare_runtimes, (place, runtimes)), _SECONDS)
    if reply.failure:
        raise BackendError(f"{place.label} could not be prepared: {reply.failure.message}")
    machine, prepared = reply.results[0]
    return PreparedDevice(place.label, machine and str(machine), prepared, tuple(notes))
