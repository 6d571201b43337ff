"""How much of its time limit a worker has used, on a machine that others may keep busy."""

import math
import time
from dataclasses import dataclass

from bringup.workers import system


@dataclass(eq=False)
class AdjustableTimeout:
    """A time limit that another thread may lower while a worker is at work."""

    seconds: float = math.inf

    def lower_to(self, seconds: float) -> None:
        self.seconds = min(self.seconds, seconds)


class Clock:
    """The time on the wall. With a `pid`, less what that process and its children lost waiting for a CPU.

    Sleeping counts in full, so a deadlock still runs out of time; and so does running on several cores.
    """

    def __init__(self, pid: int | None = None, adjustable: AdjustableTimeout | None = None) -> None:
        self.lost = 0.0
        self.adjustable = adjustable or AdjustableTimeout()
        self._pid = pid
        self._started = self._looked = time.monotonic()
        self._cpu: float | None = None  # Not read before the first look, so that quick requests cost nothing.

    def look(self) -> None:
        """Call this often: what the processes are doing now stands for the time since the last look."""
        if self._pid is None:
            return
        now = time.monotonic()
        (cpu, is_runnable) = system.activity(self._pid)
        # The sum falls if a process leaves the tree, and then says nothing.
        if is_runnable and self._cpu is not None and cpu >= self._cpu:
            self.lost += max(0.0, now - self._looked - (cpu - self._cpu))
        self._looked = now
        self._cpu = cpu

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started - self.lost
