"""Listing and installing releases with the user's own pip or uv, so that their indexes and proxies hold."""

import importlib.util
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from packaging.version import InvalidVersion, Version

from bringup.backends.base import NO_TELEMETRY
from bringup.errors import OutOfTimeError, SetupError, UsageError
from bringup.text import printable, quote, shorten
from bringup.user_code import find_python

_MOST_SECONDS = 1800
_ABOUT = "import os, platform, sys; print(platform.python_version(), os.path.realpath(sys.executable))"
_SITE = "import sysconfig; print(sysconfig.get_path('purelib'))"
_WHEELS_ONLY = "--only-binary=:all:"  # Building from source would take hours, and run the package's code.


class InstallError(SetupError):
    """The installer refused, or could not reach its index."""


class Installer:
    def __init__(self, python: str | None, deadline: float = math.inf) -> None:
        """Environments are made from `python`, or else from this one. `deadline` is by `time.monotonic`."""
        self._deadline = deadline
        program = sys.executable if python is None else find_python(python)
        about = ""
        with suppress(InstallError):
            about = self._call([program, "-I", "-c", _ABOUT]).strip() if program else ""
        if not program or not re.match(r"3\.(9|\d\d)\.", about):
            raise UsageError(f"--python: {quote(python)} is not Python 3.9 or later. Name such a program.")
        self.identity = about
        self.python_version = about.split()[0]
        self._python = program
        # An environment that uv made has no pip, and its owner's settings are then uv's.
        self._uv = None if importlib.util.find_spec("pip") else shutil.which("uv")
        if not self._uv and not importlib.util.find_spec("pip"):
            raise SetupError("Releases are installed by pip or uv. Install one, or give a list of builds.")

    def releases(self, package: str, oldest: Version, newest: Version) -> list[Version]:
        """Return the releases that are on offer for this Python, in order. They may go beyond the two."""
        early = oldest.is_prerelease or newest.is_prerelease
        try:
            if self._uv:
                return self._resolved_by_uv(self._uv, package, oldest, newest, early)
            printed = self._call([*self._pip(), "index", "versions", package, *["--pre"] * early])
        except InstallError as error:
            raise SetupError(
                f"The releases of {package} for Python {self.python_version} cannot be listed ({error}). "
                "Check the installer's index and the network, or give a list of builds."
            ) from None
        found = set()
        for text in "".join(re.findall(r"^Available versions: (.*)", printed, re.M)).split(","):
            with suppress(InvalidVersion):
                found.add(Version(text))
        return sorted(found)

    def create(self, folder: Path, requirements: Sequence[str]) -> None:
        """Make a virtual environment. It still works when the folder is renamed."""
        self._call([self._python, "-I", "-m", "venv", "--without-pip", str(folder)])
        if (python := find_python(str(folder))) is None:
            raise SetupError("Environments cannot be made on this system. Give a list of builds.")
        if self._uv:
            install = [self._uv, "pip", "install", f"--python={python}"]
        else:  # pip reads the settings of the environment that it runs in, so it stays in the user's.
            site = self._call([python, "-I", "-c", _SITE]).strip()
            install = [*self._pip(), "install", f"--target={site}", "--no-user", "--no-compile"]
        self._call([*install, _WHEELS_ONLY, "--", *requirements])

    def _pip(self) -> list[str]:
        other = [] if self._python == sys.executable else [f"--python={self._python}"]
        return [sys.executable, "-P", "-m", "pip", *other, "--no-input", "--disable-pip-version-check"]

    def _resolved_by_uv(
        self, uv: str, package: str, oldest: Version, newest: Version, early: bool
    ) -> list[Version]:
        """uv cannot list releases, but it can name the newest one below another."""
        command = [uv, "pip", "compile", "-", "--no-deps", "--no-header", _WHEELS_ONLY]
        command += [f"--python={self._python}", *["--prerelease=allow"] * early]
        found: list[Version] = []
        while not found or found[0] > oldest:
            # `<2.0` would leave out 2.0rc1.
            wanted = ",".join([f"{package}<={newest}", *(f"!={version}" for version in found)])
            try:
                pinned = re.search(r"^[\w.-]+==(\S+)", self._call(command, wanted), re.M)
            except InstallError:
                if not found:
                    raise
                break  # The oldest is then not in the list, which the caller reports.
            if pinned is None:
                break
            found.insert(0, Version(pinned[1]))
        return found

    def _call(self, command: Sequence[str], given: str = "") -> str:
        seconds = min(self._deadline - time.monotonic(), _MOST_SECONDS)
        try:
            done = subprocess.run(
                command,
                input=given,
                capture_output=True,
                text=True,
                errors="replace",
                env=os.environ | NO_TELEMETRY,
                timeout=max(seconds, 0),
            )
        except subprocess.TimeoutExpired:
            if seconds < _MOST_SECONDS:
                raise OutOfTimeError("The budget is spent.") from None
            raise InstallError(f"no answer within {_MOST_SECONDS} s") from None
        except OSError as error:
            raise InstallError(f"{command[0]} cannot be started: {error.strerror}") from None
        if done.returncode:
            lines = done.stderr.strip().splitlines()
            errors = [line for line in lines if re.match("ERROR: (?!ResolutionImpossible)", line)]
            cause = " ".join(" ".join(errors[-1:] or lines).removeprefix("ERROR: ").split())
            # An index's address may hold a password, and this text may go into a bug report.
            cause = re.sub(r"\w+://\S+", "...", cause)
            raise InstallError(shorten(printable(cause or "no message"), 240))
        return done.stdout
