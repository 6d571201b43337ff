"""Every error that bringup raises on purpose. Each message gives the cause and the way out."""

from typing import Any, Literal

# The ways in which a backend can fail.
Kind = Literal["wrong-value", "wrong-shape", "unsupported", "compile-error", "runtime-error", "crash", "hang"]


class BringupError(Exception):
    """Bad input or usage. The command prints the message and exits with status 2."""


class ModelError(BringupError):
    """A model cannot be read, or the reference cannot run it."""


class InputError(BringupError):
    """Input tensors cannot be read or do not suit the model."""


class BackendError(BringupError):
    """A backend is unknown, is not installed, or is configured wrongly."""


class UsageError(BringupError):
    """An argument makes no sense."""


class KeywordError(UsageError, TypeError):
    """A function has no such keyword."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended a job. `result` is what had been found by then."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.result = result


class UndecidedError(Exception):
    """No verdict can be given; the message says why. The command exits with status 3."""


class OutOfTimeError(UndecidedError):
    """The budget for the whole job is spent."""


class SetupError(BackendError):
    """Something other than the model is wrong. Raised in a worker, it is raised again by the job."""


class DeviceError(SetupError, UndecidedError):
    """A device is busy, slow or gone. That says nothing of the model, so a diagnosis ends undecided."""


class ArtifactError(SetupError):
    """An artifact is damaged, or does not suit this machine, this runtime or this model."""


class CrashError(Exception):
    """A process that ran the model's code for a worker has died."""


class RunError(Exception):
    """The backend could not compile or run the model. `kind` says how it failed."""

    def __init__(self, message: str, kind: Kind = "runtime-error") -> None:
        super().__init__(message)
        self.kind = kind
