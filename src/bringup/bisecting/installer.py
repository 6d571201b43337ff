"""Listing releases, and installing them into environments of their own."""

import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from packaging.version import InvalidVersion, Version

from bringup.errors import SetupError, UsageError
from bringup.installing import WHEELS_ONLY, InstallError, run_pip, run_program
from bringup.text import quote
from bringup.user_code import find_python

_ABOUT = "import os, platform, sys; print(platform.python_version(), os.path.realpath(sys.executable))"
_SITE = "import sysconfig; print(sysconfig.get_path('purelib'))"
_NO_SUCH_RELEASE = "999999!0"
# Which of these lists the yanked releases depends on pip's version.
_VERSION_LISTS = re.compile(r"(?:Available versions|from versions|yanked versions): ([^)\n]*)")


class Installer:
    def __init__(self, python: str | None, deadline: float = math.inf) -> None:
        """Environments are made from `python`, or else from this one. `deadline` is by `time.monotonic`."""
        self._deadline = deadline
        program = sys.executable if python is None else find_python(python)
        about = ""
        with suppress(InstallError):
            about = run_program([program, "-I", "-c", _ABOUT], deadline).strip() if program else ""
        if not program or not re.match(r"3\.(9|\d\d)\.", about):
            raise UsageError(f"--python: {quote(python)} is not Python 3.9 or later. Name such a program.")
        self.identity = about
        self.python_version = about.split()[0]
        self._python = program

    def releases(self, package: str, oldest: Version, newest: Version) -> list[Version]:
        """Return the releases that are on offer for this Python, in order. They may go beyond the two."""
        is_early = oldest.is_prerelease or newest.is_prerelease
        try:
            printed = self._pip(["index", "versions", package, "--pre"])
        except InstallError as error:
            raise SetupError(
                f"The releases of {package} for Python {self.python_version} cannot be listed ({error}). "
                "Check the installer's index and the network, or give a list of builds."
            ) from None
        # That leaves yanked releases out, which are often just those with the fault. A refusal names them.
        try:
            self._pip(["download", "--no-deps", WHEELS_ONLY, f"{package}=={_NO_SUCH_RELEASE}"])
        except InstallError as refusal:
            printed += f"\n{refusal.printed}"
        found = set()
        for text in ",".join(_VERSION_LISTS.findall(printed)).split(","):
            with suppress(InvalidVersion):
                found.add(Version(text))
        return sorted(version for version in found if is_early or not version.is_prerelease)

    def create(self, folder: Path, requirements: Sequence[str]) -> None:
        """Make a virtual environment. It still works when the folder is renamed."""
        run_program([self._python, "-I", "-m", "venv", "--without-pip", str(folder)], self._deadline)
        if (python := find_python(str(folder))) is None:
            raise SetupError("Environments cannot be made on this system. Give a list of builds.")
        # pip reads the settings of the environment that it runs in, so it stays in the user's.
        site = run_program([python, "-I", "-c", _SITE], self._deadline).strip()
        self._pip(
            ["install", f"--target={site}", "--no-user", "--no-compile", WHEELS_ONLY, "--", *requirements]
        )

    def _pip(self, arguments: Sequence[str]) -> str:
        return run_pip(arguments, self._python, self._deadline)
