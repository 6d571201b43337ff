"""Telling the main process when a worker waits for a device, so that the wait is not taken for a hang."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from bringup.workers.messages import DeviceWait

_SLOWER = 10  # A board or an emulator gets this many times a probe's limit.
_MOST_SECONDS = 4 * 3600.0


@dataclass
class _Waits:
    tell: Callable[[DeviceWait], None] = lambda _: None
    timeout: float = _MOST_SECONDS
    waits: list[DeviceWait] = field(default_factory=lambda: [DeviceWait("")])


_current = _Waits()


def start_request(tell: Callable[[DeviceWait], None], timeout: float) -> None:
    """Start on a request that has `timeout` seconds."""
    _current.tell = tell
    _current.timeout = timeout


def device_seconds() -> float:
    """Return the seconds that a device has for one run, with its transfers."""
    return min(_SLOWER * _current.timeout, _MOST_SECONDS)


@contextmanager
def waiting_for(device: str, seconds: float | None = None, complaint: str = "") -> Iterator[None]:
    """Mark a wait for a device. After `seconds`, the job ends with `complaint`."""
    seconds = seconds or device_seconds()
    complaint = complaint or (
        f"{device} gave no result within {seconds:.0f} s. It is slow or gone, or the code hangs there; "
        "these cannot be told apart. Check the device, or raise --timeout."
    )
    _current.waits.append(DeviceWait(device, seconds, complaint))
    _current.tell(_current.waits[-1])
    try:
        yield
    finally:
        _current.waits.pop()
        _current.tell(_current.waits[-1])
