"""What the main process and its workers say to each other, and how arrays travel."""

import mmap
import os
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from bringup.backends.base import Backend
from bringup.errors import Kind, RunError
from bringup.results.timing import Timing
from bringup.text import printable, shorten
from bringup.workers.timing import Repeats

if TYPE_CHECKING:
    from bringup.workers.steps import StepPlan

_PIPE_BYTES = 1 << 20
_ALIGNMENT = 64
OUT_OF_MEMORY = "memory"
COMPILE = "compile"  # The stage that every backend has.


@dataclass(frozen=True)
class Run:
    """Compile a model once, and run it on each set of feeds."""

    path: Path
    feeds: Sequence[Mapping[str, Any]]
    variant: Backend | None = None  # A backend to use in place of the pool's own.
    fill_byte: int = 0  # If not 0, fresh memory is filled from this byte while the model runs.
    stop_after: str = ""  # One of the backend's stages, or COMPILE.
    keep: bool = False  # Keep the compiled model for the next request with this path.
    forget: bool = False  # Only drop what `keep` kept.
    reuse: bool = False  # If the last request had this too, and an equal model, do not compile it again.
    again: bool = False  # If runs are quick, run other inputs, and then the last feeds once more.
    repeats: Repeats | None = None  # How to time further runs of the last feeds.
    steps: "StepPlan | None" = None  # Run these from the only feeds. The one result is then a StepsRun.


@dataclass(frozen=True)
class Call:
    """Call `function(backend, *arguments)`; in a pool that has no backend, `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    variant: Backend | None = None


Request = Run | Call


@dataclass(frozen=True)
class DeviceWait:
    """A worker now waits for a device. If it is not back in time, that is the device's doing."""

    device: str  # Empty when the worker is back.
    seconds: float = 0.0
    complaint: str = ""


@dataclass(frozen=True)
class RunFailure:
    """Why a request gave no result. The fields between are those of the backend's `Explanation`."""

    kind: Kind
    message: str
    site: str = ""
    culprit: str = ""
    stage: str = ""
    detail: str = ""  # The whole error, or the end of a dead worker's log.


@dataclass(frozen=True)
class Reply:
    results: list[Any] = field(default_factory=list)  # One for each run that ended well.
    failure: RunFailure | None = None
    compile_seconds: float | None = None  # None if compiling did not end.
    run_seconds: float | None = None  # Of the last run.
    seconds: float = 0.0  # Of the whole request, without starting a worker; for a hang, the wait.
    again: list[Any] | None = None  # The outputs of the run that `Run.again` asks for.
    timing: Timing | None = None  # Of the runs that `Run.repeats` asks for.


def send(connection: Connection, message: object, folder: Path) -> None:
    """Send a message. Large arrays go through a file, which the receiver maps instead of copying."""
    buffers: list[pickle.PickleBuffer] = []
    data = cloudpickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    views = [buffer.raw() for buffer in buffers]
    if sum(view.nbytes for view in views) < _PIPE_BYTES:
        connection.send((data, None, [bytearray(view) for view in views]))
        return
    spans = []
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        for view in views:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            spans.append(slice(file.tell(), file.tell() + view.nbytes))
            file.write(view)
    connection.send((data, file.name, spans))


def receive(connection: Connection) -> Any:
    data, name, parts = connection.recv()
    if name is not None:
        with open(name, "rb") as file:
            # Windows cannot remove a file that is mapped.
            whole = (
                bytearray(file.read())
                if os.name == "nt"
                else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            )
            mapped = memoryview(whole)
        os.unlink(name)
        parts = [mapped[span] for span in parts]
    return pickle.loads(data, buffers=parts)


def answer_of(reply: Reply, backend: str) -> Any:
    if reply.failure:
        kind = reply.failure.kind
        why = shorten(printable(reply.failure.message), 600)
        raise RunError(f"The backend {backend} failed ({kind}): {why}", kind)
    return reply.results[0]
