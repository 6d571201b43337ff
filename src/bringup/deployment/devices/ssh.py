"""A scratch folder on another machine, through the user's own ssh client and configuration."""

import math
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bringup.backends.machines import named_machine
from bringup.deployment.devices.address import Device
from bringup.deployment.devices.shell import LostError, Shell
from bringup.errors import DeviceError, SetupError
from bringup.text import printable, shorten

# The device's side. It keeps reading while a program runs, so that it cleans up as soon as the connection
# ends, however that happens. Each order is answered before the next is sent, since `head` may read ahead.
_SERVER = " ".join(
    """
    d=$(mktemp -d "${TMPDIR:-/tmp}/bringup-XXXXXX") && cd "$d" || exit;
    clean() { kill -9 $(cat pid 2>/dev/null) 2>/dev/null; wait; cd /; rm -rf "$d"; };
    trap clean EXIT; trap exit HUP INT TERM PIPE; set -f; ulimit -c 0; echo;
    echo bringup-ready $(uname -sm) $(grep -E "^(flags|Features)" /proc/cpuinfo 2>/dev/null | head -n 1);
    while read -r verb rest; do set -- $rest; case $verb in
        put) echo ready; head -c $2 | { cat >$1; cat >/dev/null; }; chmod +x $1; wc -c <$1 || echo 0;;
        get) wc -c <$1 && cat $1 || echo -1;;
        remove) rm -f -- "$@"; echo done;;
        run) ( "$@" >log 2>&1 </dev/null & echo $! >pid; wait $!; s=$?; rm -f pid; echo $s ) & ;;
    esac; done
    """.split()
)
_HOPELESS = ("Permission denied", "Host key verification failed", "Bad configuration", "Bad owner")


def ssh_command(device: Device) -> list[str]:
    if (ssh := shutil.which("ssh")) is None:
        raise SetupError(
            f"{device.label} needs an ssh client. On Debian and Ubuntu: apt install openssh-client"
        )
    seconds = math.ceil(min(device.wait, 10))
    settings = {"BatchMode": "yes", "ConnectTimeout": seconds, "ServerAliveInterval": seconds}
    settings["RemoteCommand"] = "none"  # ssh refuses a command for an alias that has one of its own.
    words = [ssh, "-T", *(f"-o{key}={value}" for key, value in settings.items())]
    words += ["-p", str(device.port)] if device.port else []
    words += ["-l", device.user] if device.user else []
    return [*words, "--", device.host, f"sh -c {shlex.quote(_SERVER)}"]


class Ssh(Shell):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self._label = device.label
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  # It lives as long as the connection.
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(ssh_command(device), stdin=pipe, stdout=pipe, stderr=self._errors)
        assert self._process.stdin and self._process.stdout
        self._orders = self._process.stdin
        self._answers = self._process.stdout
        while not (line := self._line()).startswith("bringup-ready "):
            pass  # Login scripts may print.
        _, system, architecture, *features = line.split()
        self.machine = named_machine(architecture, system, features or None)

    def put(self, name: str, data: bytes | Path) -> None:
        content = data.read_bytes() if isinstance(data, Path) else data
        self._order("put", name, str(len(content)))
        self._send(content)
        if self._number(self._line()) != len(content):
            raise DeviceError(
                f"{self._label} has no room for the files. Free some space, or set TMPDIR there."
            )

    def get(self, name: str) -> bytes:
        size = self._number(self._order("get", name))
        if size < 0 or len(data := self._answers.read(size)) != size:
            raise self._lost()
        return data

    def remove(self, names: Sequence[str]) -> None:
        self._order("remove", *names)

    def run(self, words: Sequence[str]) -> tuple[int, str]:
        status = self._number(self._order("run", *words))
        return 128 - status if 128 < status < 192 else status, self.get("log").decode(errors="replace")

    def close(self) -> None:
        with suppress(OSError):
            self._orders.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()
        self._answers.close()
        self._errors.close()

    def _order(self, *words: str) -> str:
        self._send(" ".join(words).encode() + b"\n")
        return self._line()

    def _send(self, data: bytes) -> None:
        try:
            self._orders.write(data)
            self._orders.flush()
        except OSError:
            raise self._lost() from None

    def _line(self) -> str:
        if not (line := self._answers.readline()).endswith(b"\n"):
            raise self._lost()
        return line.decode(errors="replace").strip()

    def _number(self, line: str) -> int:
        try:
            return int(line)
        except ValueError:
            raise self._lost() from None

    def _lost(self) -> Exception:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines() or ["the connection closed"]
        cause = shorten(printable(lines[-1]), 200).rstrip(".")
        if any(words in cause for words in _HOPELESS):
            return DeviceError(
                f"{self._label} cannot be used: {cause}. Make `ssh` log in there with no prompt."
            )
        return LostError(cause)
