"""All that depends on the operating system: processes, limits and the allocator."""

import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

_M_PERTURB = -6


def start_server(
    module: str, arguments: Sequence[str], env: Mapping[str, str], log: Path
) -> tuple[subprocess.Popen[bytes], Connection]:
    """Start a Python module in its own session, out of reach of the terminal's Ctrl-C."""
    ours, theirs = socket.socketpair()
    with theirs, log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno()), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=env,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, Connection(ours.detach())


def offer_channel(control: Connection) -> Connection:
    """Make a new connection, and pass its other end through `control`."""
    ours, theirs = socket.socketpair()
    with theirs, socket.socket(fileno=os.dup(control.fileno())) as carrier:
        socket.send_fds(carrier, [b"."], [theirs.fileno()])
    return Connection(ours.detach())


def accept_channel(control: Connection) -> Connection:
    with socket.socket(fileno=os.dup(control.fileno())) as carrier:
        _, descriptors, _, _ = socket.recv_fds(carrier, 1, 1)
    if not descriptors:
        raise EOFError
    os.set_inheritable(descriptors[0], False)
    return Connection(descriptors[0])


def fork_group(work: Callable[[], None], log: Path) -> int:
    """Run `work` in a child that leads a process group, so that its own children can be ended too."""
    if pid := os.fork():
        with suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # If the machine runs out of memory, this process should go first.
            Path("/proc/self/oom_score_adj").write_text("1000")
        work()
    finally:
        os._exit(0)


def has_exited(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def end_group(pid: int) -> int:
    """Kill a child and all that it started. Return its exit status, or minus its signal."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-pid, 0)
    return status


def adopt_orphans() -> None:
    """Become the parent of grandchildren whose parent dies, so that they can be waited for."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER


def end_orphans() -> None:
    """Kill adopted processes that had left their worker's group."""
    with suppress(OSError):
        while pids := Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
            for pid in map(int, pids):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def activity(pid: int) -> tuple[float, bool]:
    """Return the CPU seconds of a process and all that it started, and whether one of them wants a CPU."""
    ticks, is_runnable, pending = 0, False, [str(pid)]

    def fields(folder: Path) -> list[str]:
        return (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()

    while pending:
        process = Path("/proc", pending.pop())
        with suppress(OSError):  # It has ended, or the system has no /proc.
            ticks += sum(map(int, fields(process)[11:15]))  # Its own time, and its ended children's.
            for thread in (process / "task").iterdir():
                is_runnable |= fields(thread)[0] == "R"
                pending += (thread / "children").read_text().split()
    return ticks / os.sysconf("SC_CLK_TCK"), is_runnable


def limit_memory(size: int) -> None:
    # Unlike the address space, this leaves out mapped files and the ranges that drivers reserve.
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (size if hard < 0 else min(size, hard), hard))


def release_memory() -> None:
    """Give freed memory back, so that an idle worker does not hold a model's worth while another runs."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def machine_memory() -> int:
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size


def processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()} ({os.uname().machine})"
    return os.uname().machine


@contextmanager
def filled_memory(byte: int) -> Iterator[None]:
    """Have glibc fill new allocations, so that reading uninitialised memory goes wrong every time."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if byte else None
    if mallopt:
        mallopt(_M_PERTURB, byte)
    try:
        yield
    finally:
        if mallopt:
            mallopt(_M_PERTURB, 0)
