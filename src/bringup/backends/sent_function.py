"""A caller's function on its way to workers and reproducers, with the state that the caller gave it."""

import base64
import functools
import hashlib
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bringup.backends.base import NO_TELEMETRY
from bringup.backends.module_state import ModuleState, Setting, digest_of, type_of
from bringup.errors import BackendError
from bringup.text import source_of
from bringup.user_code import files_behind
from bringup.user_code.siblings import home_of, is_installed

_IMPORT_SECONDS = 120
_LIST_CHANGES = f"""import pickle, sys
sys.path[:], sent, file = pickle.load(sys.stdin.buffer)
from {__name__} import write_changes
write_changes(pickle.loads(sent), file)
"""


def unpickle_function(pickled: str, folders: Sequence[str] = (), settings: Sequence[Any] = ()) -> Any:
    """Unpickle a function, and give its modules the state that they had."""
    import base64
    import pickle
    import sys

    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    restore_settings(settings)
    return pickle.loads(base64.b64decode(pickled))


def restore_settings(settings: Sequence[Any]) -> None:
    import base64
    import importlib
    import pickle

    for module, (*steps, last), text in settings:
        holder: Any = importlib.import_module(module)
        for step in steps:
            owner = holder
            holder = getattr(holder, step) if isinstance(step, str) else holder[step[0]]
        value = pickle.loads(base64.b64decode(text))
        if isinstance(last, str):
            setattr(holder, last, value)
        elif steps[-1] == "__defaults__":
            owner.__defaults__ = (*holder[: last[0]], value, *holder[last[0] + 1 :])
        else:
            holder[last[0]] = value


UNPICKLING: tuple[Callable[..., Any], ...] = (restore_settings, unpickle_function)  # For a reproducer.


class SentFunction:
    """It stays pickled until a worker needs it, so the fork server imports none of it.

    A backend object serves as the function too, for the state that its methods read.
    """

    def __init__(self, function: Any, name: str) -> None:
        self._name = name
        try:
            state = ModuleState(function)
        except Exception as error:
            raise self._refusal(f"({error})") from error
        self.pickled = _as_text(state.pickled)
        self._settings = state.settings
        homes = filter(None, map(home_of, state.modules))
        self._folders = [home for home in dict.fromkeys(homes) if not is_installed(home)]
        files = [getattr(getattr(function, "__code__", None), "co_filename", "")]
        files += [getattr(sys.modules[module], "__file__", None) or "" for module in state.modules]
        self._files = [Path(file) for file in files if os.path.isfile(file)]

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.pickled, self.state)).encode()).hexdigest()

    @property
    def state(self) -> list[tuple[str, str]]:
        return [(setting.name, setting.digest) for setting in self._settings]

    def sources(self) -> list[Path]:
        return list(dict.fromkeys(found for file in self._files for found in files_behind(file)))

    def load(self) -> Any:
        """Return the function, in a worker."""
        unpickle_function(self.pickled, self._folders)
        self.restore_state()
        return unpickle_function(self.pickled)

    def restore_state(self) -> None:
        changes = self.changes_here()
        if lost := next((setting for setting in changes if setting.pickled is None), None):
            raise self._refusal(f"with {lost.name}, which was set after the import and cannot be pickled")
        restore_settings(_as_literals(changes))

    def changes_here(self) -> list[Setting]:
        """Return the settings that this process lacks. To set the rest too would part them from aliases."""
        changes = [setting for setting in self._settings if not _holds(setting)]
        # A handle that the code makes on demand is made again here, and so are the flags that go with it.
        remade = {one.module for one in changes if one.is_assigned and one.pickled is None}
        skipped = [one for one in changes if one.is_assigned and one.module in remade]
        return [one for one in changes if not any(one.is_within(other) for other in skipped)]

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """Those of `unpickle_function`, for a reproducer.

        It gets only what an import does not give. The rest may be secret, and would undo a fix to the source.
        """
        return {"pickled": self.pickled, "folders": self._folders, "settings": self._changes_since_import()}

    def opening(self, variable: str) -> list[str]:
        """Return lines of a reproducer that put this in a variable, as a backend."""
        return [
            *(line for function in UNPICKLING for line in source_of(function).splitlines()),
            f"{variable} = bringup.open_backend(unpickle_function(**{self.arguments!r}))",
        ]

    def _changes_since_import(self) -> list[Any]:
        if not self._settings:
            return []
        with tempfile.TemporaryDirectory(prefix="bringup-") as folder:
            file = Path(folder, "changes")
            try:
                subprocess.run(
                    [sys.executable, "-c", _LIST_CHANGES],
                    input=pickle.dumps((sys.path, pickle.dumps(self), file)),
                    env={**os.environ, **NO_TELEMETRY},
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    timeout=_IMPORT_SECONDS,
                )
                return list(pickle.loads(file.read_bytes()))
            except (OSError, subprocess.TimeoutExpired):  # A reproducer is run before it is reported.
                return []

    def _refusal(self, why: str) -> BackendError:
        return BackendError(
            f"{self._name} cannot be sent to a worker process {why}. Make what it holds inside it."
        )


def write_changes(sent: SentFunction, file: Path) -> None:
    file.write_bytes(pickle.dumps(_as_literals(sent.changes_here())))
    os._exit(0)  # The user's modules may have started threads.


def _holds(setting: Setting) -> bool:
    value: Any = importlib.import_module(setting.module)
    try:
        for step in setting.steps:
            value = getattr(value, step) if isinstance(step, str) else value[step[0]]
    except (AttributeError, LookupError, TypeError):
        return False
    return setting.digest == (type_of(value) if setting.pickled is None else digest_of(value))


def _as_literals(settings: Sequence[Setting]) -> list[Any]:
    return [(one.module, one.steps, _as_text(one.pickled)) for one in settings if one.pickled is not None]


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()
