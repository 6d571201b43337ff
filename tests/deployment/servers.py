"""A real TVM tracker, TVM RPC server and sshd, on loopback."""

import getpass
import importlib.metadata
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from bringup.backends.machines import Machine
from bringup.backends.tvm import Tvm
from bringup.deployment.devices.address import parse_device
from bringup.deployment.devices.runtimes import runtime_folder
from bringup.deployment.devices.shell import emulator
from tests.deployment.common import QEMU, need, program

_START = 'import os, sys; sys.modules["torch"] = None\n'
_TRACKER = """
from tvm.rpc.tracker import PopenTrackerServerState as Tracker
Tracker("127.0.0.1", {0}, {0} + 1, silent=True).thread.join()
"""
_SERVER = """
from tvm.rpc import server
if {lasting}:  # As TVM's C++ server does, go on when a session's process dies.
    serve = server._serving
    def lasting(sock, *rest):
        try:
            serve(sock, *rest)
        except RuntimeError:
            sock.close()
            os.chdir("/")
    server._serving = lasting
if command := {session}:
    def emulate(sock, *_):
        sock.set_inheritable(True)
        os.execvp(command[0], [*command, str(sock.fileno())])
    server._serve_loop = emulate
server.PopenRPCServerState("127.0.0.1", {port}, {port} + 1, tracker_addr={tracker}, key={key!r}).thread.join()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "It did not happen in time"
        time.sleep(0.05)
    return result


class Server:
    def __init__(self, command, port, folder):
        self.port, self.log = port, folder / f"server-{port}.log"
        env = os.environ | {"TMPDIR": str(folder), "TVM_USE_RUNTIME_LIB": "1"}
        with self.log.open("w") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL, env=env)
        wait_until(self._listens)

    def _listens(self):
        assert self.process.poll() is None, self.log.read_text()
        return any(entry.status == "LISTEN" for entry in self.process.net_connections())

    def kill(self):
        """End the server and its sessions at once, as a power cut would."""
        with suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def tracker(folder):
    port = free_port()
    return Server([sys.executable, "-c", _START + _TRACKER.format(port)], port, folder)


def rpc_server(folder, tracker=None, key="", lasting=False, session=None):
    port = free_port()
    code = _SERVER.format(
        port=port, tracker=tracker and ("127.0.0.1", tracker.port), key=key, lasting=lasting, session=session
    )
    server = Server([sys.executable, "-c", _START + code], port, folder)
    if tracker:
        wait_until(lambda: free_devices(tracker, key))
    return server


def arm_server(folder, tracker, key):
    """Return TVM's own listener, whose sessions are served by TVM's aarch64 runtime under qemu."""
    runtime = runtime_folder(Tvm.device_runtime, Machine("aarch64", "linux"))
    headers = importlib.metadata.distribution("apache-tvm-ffi").locate_file("tvm_ffi/include")
    build = [
        "aarch64-linux-gnu-g++",
        "-std=c++17",
        f"-I{headers}",
        Path(__file__).with_name("arm_session.cc"),
    ]
    link = [f"-L{runtime}", f"-Wl,--no-as-needed,-rpath,{runtime}", "-ltvm_runtime", "-ltvm_ffi"]
    subprocess.run([*build, *link, "-o", folder / "session"], check=True)
    return rpc_server(folder, tracker, key, session=[*emulator(parse_device(QEMU)), str(folder / "session")])


def free_devices(tracker, key):
    from tvm import rpc

    return rpc.connect_tracker("127.0.0.1", tracker.port).summary()["queue_info"].get(key, {}).get("free", 0)


@contextmanager
def sshd(folder, login=""):
    """Yield the server, and a PATH whose `ssh` knows it as `board`. Its TMPDIR is `folder/remote`."""
    need("ssh", "sshd", "ssh-keygen")
    port = free_port()
    (folder / "remote").mkdir()
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    shell = program(
        folder / "login",
        f'export TMPDIR={folder}/remote\necho Welcome\n{login}\neval "$SSH_ORIGINAL_COMMAND"',
    )
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nForceCommand {shell}\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host board\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nHost *\n"
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known\n"
    )
    program(folder / "client" / "ssh", f'exec {shutil.which("ssh")} -F {folder}/config "$@"')
    command = [
        shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin"),
        "-D",
        "-e",
        "-f",
        folder / "sshd_config",
    ]
    with Server(command, port, folder) as server:
        yield server, {"PATH": f"{folder / 'client'}:{os.environ['PATH']}"}
