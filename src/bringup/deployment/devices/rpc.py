"""Running a TVM library through TVM's own RPC server. A device is leased for one run at a time."""

import socket
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bringup.backends.abilities import Details
from bringup.backends.machines import Machine
from bringup.backends.tvm_files import LIBRARY, from_tvm, read_weights, refuse_missing_function
from bringup.deployment.devices.address import ATTEMPTS, PAUSE_SECONDS, Device, gone
from bringup.deployment.devices.shell import LostError
from bringup.errors import CrashError, DeviceError
from bringup.text import listing, printable, quote, shorten
from bringup.workers.device_wait import device_seconds, waiting_for

_GRACE_SECONDS = 5


class _CutOffError(LostError):
    """The connection ended while the model's code ran."""

    def __init__(self, seconds: float) -> None:
        super().__init__("the connection ended during the run")
        self.seconds = seconds


def _gist(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return shorten(printable(lines[-1]), 300).rstrip(".")


def _ask_tracker(device: Device) -> tuple[str, int, str]:
    """Queue for a device, and return its host, port and key. TVM's own client would wait for ever."""
    from tvm.rpc import base

    try:
        with socket.create_connection((device.host, device.port), min(device.wait, 10)) as tracker:
            tracker.sendall(magic := struct.pack("<i", base.RPC_TRACKER_MAGIC))
            if base.recvall(tracker, 4) != magic:
                raise DeviceError(f"{device.label} is not a TVM tracker. Check the port.")
            base.sendjson(tracker, [base.TrackerCode.REQUEST, device.key, "", 1])
            tracker.settimeout(device.wait)
            with suppress(TimeoutError):
                host, port, key = base.recvjson(tracker)[1]
                return host, port, key
        with socket.create_connection((device.host, device.port), _GRACE_SECONDS) as tracker:
            tracker.sendall(magic)
            base.recvall(tracker, 4)
            base.sendjson(tracker, [base.TrackerCode.SUMMARY])
            servers = base.recvjson(tracker)[1]["server_info"]
    except (OSError, ValueError) as error:
        raise LostError(f"the tracker does not answer ({_gist(error)})") from None
    keys = sorted({str(server["key"]).removeprefix("server:") for server in servers})
    if device.key in keys:
        raise DeviceError(
            f"Every device of {device.label} stayed busy for {device.wait:g} s. Try later, or add ?wait=N."
        )
    raise DeviceError(
        f"{device.label} has no device with the key {quote(device.key)}, after {device.wait:g} s: "
        f"it is gone, or the key is wrong. The tracker has {listing(map(quote, keys)) or 'none'}."
    )


@contextmanager
def lease(device: Device) -> Iterator[Any]:
    """Yield a session. Closing its connection frees the device, so a killed process frees it too."""
    import tvm.rpc

    host = device.host
    port = device.port
    key = device.key
    if device.kind == "tracker":
        with waiting_for(device.label, device.wait + 6 * _GRACE_SECONDS):
            host, port, key = _ask_tracker(device)
    busy = f"{device.label} is busy or stuck: it gave no session within {device.wait:g} s. Add ?wait=SECONDS."
    try:
        with waiting_for(device.label, device.wait, busy):
            # The server ends a session that outlives its client's patience, and so frees itself of a hang.
            session = tvm.rpc.connect(host, port, key, int(device_seconds()) + _GRACE_SECONDS)
    except Exception as error:
        wrong_key = device.kind == "rpc" and "matches key" in str(error)
        if wrong_key:
            raise DeviceError(f"{device.label} wants another key. Write it as rpc://HOST:PORT/KEY.") from None
        raise LostError(f"no connection to the server at {printable(str(host))}:{port}") from None
    try:
        with waiting_for(device.label):
            yield session
    finally:
        with suppress(Exception), waiting_for(device.label, _GRACE_SECONDS):
            session.get_function("CloseRPCConnection")()


def is_alive(session: Any) -> bool:
    try:
        session.get_function("tvm.rpc.server.workpath")("")
    except Exception:
        return False
    return True


def greet(device: Device) -> None:
    try:
        with lease(device) as session:
            if not is_alive(session):
                raise LostError("the connection was lost")
    except LostError as error:
        raise DeviceError(f"{device.label} cannot be reached: {error}. Check it and the network.") from None


def _fetched(session: Any, value: Any) -> Any:
    """An output that is a shape stays on the device, and has to be read a number at a time."""
    if isinstance(value, tuple):
        return [_fetched(session, item) for item in value]
    if type(value).__name__ != "RPCObjectRef":
        return value
    size, item = (session.get_function(f"rpc.testing.GetShape{name}") for name in ("Size", "Elem"))
    return [item(value, index) for index in range(size(value))]


class RemoteLibrary:
    """A runner."""

    def __init__(self, device: Device, machine: Machine, folder: Path, details: Details) -> None:
        self._device = device
        self._machine = machine
        self._folder = folder
        self._details = details
        self._weights = read_weights(folder, details)

    def __call__(self, feeds: Mapping[str, Any]) -> Sequence[Any]:
        device = self._device
        losses = list[LostError]()
        for attempt in range(ATTEMPTS):
            with waiting_for(device.label):
                time.sleep(PAUSE_SECONDS * bool(attempt))
            try:
                with lease(device) as session:
                    return self._run(session, [*feeds.values(), *self._weights])
            except LostError as error:
                losses.append(error)
            except DeviceError as error:
                raise DeviceError(f"{self._story(losses)} {error}".strip()) from None
        cuts = [loss.seconds for loss in losses if isinstance(loss, _CutOffError)]
        if len(cuts) == ATTEMPTS and self._lasts(max(cuts)):
            raise CrashError("The code ends the device's session every time, though the device lives on")
        raise DeviceError(f"{self._story(losses)} {gone(device, losses[-1])}".strip())

    def _story(self, losses: Sequence[LostError]) -> str:
        if not any(isinstance(loss, _CutOffError) for loss in losses):
            return ""
        return "The connection was lost during a run: the server was ended, or did not survive the code."

    def _lasts(self, seconds: float) -> bool:
        """Say whether an idle session outlives those that were cut off, as it does if the link is sound."""
        with suppress(LostError), lease(self._device) as session:
            time.sleep(2 * seconds)
            return is_alive(session)
        return False

    def _run(self, session: Any, arrays: Sequence[Any]) -> list[Any]:
        import tvm

        opened = time.monotonic()
        with self._step(
            session, f"load code built for {self._machine}; if it is another machine, set triple="
        ):
            session.upload(str(self._folder / LIBRARY))
            place = session.device(self._details["device_type"], 0)
            machine = tvm.relax.VirtualMachine(session.load_module(LIBRARY), place)
        with self._step(session, "take the inputs"):
            machine.set_input("main", *(tvm.runtime.tensor(array, place) for array in arrays))
        try:
            machine.invoke_stateful("main")
        except Exception as error:
            if "RPCSessionTimeoutError" in str(error):
                raise DeviceError(
                    f"{self._device.label} ended the session as too slow. Raise --timeout."
                ) from None
            if not is_alive(session):
                raise _CutOffError(time.monotonic() - opened) from None
            refuse_missing_function(error)
            raise
        with self._step(session, "send the outputs back"):
            return from_tvm(_fetched(session, machine.get_outputs("main")), self._details["outputs"])

    @contextmanager
    def _step(self, session: Any, task: str) -> Iterator[None]:
        """None of the model's code runs in such a step, so no failure in it is the model's."""
        try:
            yield
        except Exception as error:
            if not is_alive(session):
                raise LostError("the connection was lost") from None
            refuse_missing_function(error)
            raise DeviceError(f"{self._device.label} cannot {task}. ({_gist(error)})") from None
