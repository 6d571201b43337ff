"""Calling pip with the user's own configuration, so that their indexes and proxies hold."""

import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from bringup.errors import OutOfTimeError, SetupError
from bringup.text import printable, shorten

_MOST_SECONDS = 1800
WHEELS_ONLY = "--only-binary=:all:"  # Building from source would take hours, and run the package's code.


class InstallError(SetupError):
    """A program refused, or could not reach its index. `printed` is all that it said."""

    def __init__(self, message: str, printed: str = "") -> None:
        super().__init__(message)
        self.printed = printed


def run_pip(arguments: Sequence[str], python: str = sys.executable, deadline: float = math.inf) -> str:
    """Return what pip prints, when it works for `python`. `deadline` is by `time.monotonic`."""
    other = [] if python == sys.executable else [f"--python={python}"]
    pip = [sys.executable, "-P", "-m", "pip", *other, "--no-input", "--disable-pip-version-check"]
    return run_program([*pip, *arguments], deadline)


def run_program(command: Sequence[str], deadline: float = math.inf) -> str:
    seconds = min(deadline - time.monotonic(), _MOST_SECONDS)
    try:
        # A pip that is stopped leaves its temporary folders behind.
        with tempfile.TemporaryDirectory(prefix="bringup-", ignore_cleanup_errors=True) as scratch:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                env=os.environ | {"PIP_QUIET": "0", "TMPDIR": scratch},  # Its output is what we read.
                timeout=max(seconds, 0),
            )
    except subprocess.TimeoutExpired:
        if seconds < _MOST_SECONDS:
            raise OutOfTimeError("The budget is spent.") from None
        raise InstallError(f"no answer within {_MOST_SECONDS} s") from None
    except OSError as error:
        raise InstallError(f"{command[0]} cannot be started: {error.strerror}") from None
    if done.returncode:
        raise InstallError(_cause_in(done.stderr), done.stderr)
    return done.stdout


def _cause_in(printed: str) -> str:
    lines = printed.strip().splitlines()
    # After "ERROR: Exception:" comes a traceback, whose last line is the cause.
    errors = [
        line for line in lines if re.match(r"ERROR: (?!ResolutionImpossible|Exception:)|.*\berror: ", line)
    ]
    cause = " ".join((errors or lines or ["no message"])[-1].removeprefix("ERROR: ").split())
    # An index's address may hold a password, and this text may go into a bug report.
    return shorten(printable(re.sub(r"\w+://\S+", "...", cause)), 240)
