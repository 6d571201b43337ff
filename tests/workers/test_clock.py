"""Default time limits count the time that a worker ran or slept, and not its wait for a CPU."""

import os
import subprocess
import sys

import pytest

from bringup.workers import clock, system


@pytest.mark.parametrize(
    ("cpu_share", "is_runnable", "charged"),
    [(0.1, True, 1 + 0.1 * 9), (1, True, 10), (4, True, 10), (0, False, 10)],
    ids=["starved", "computing", "on four cores", "asleep"],
)
def test_only_waiting_for_a_cpu_is_free(monkeypatch, cpu_share, is_runnable, charged):
    now = [0]
    monkeypatch.setattr(clock.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(system, "activity", lambda pid: (cpu_share * now[0], is_runnable))
    timer = clock.Clock(1)
    for now[0] in range(1, 11):
        timer.look()
    assert timer.seconds == pytest.approx(charged)


def test_a_sleeping_process_is_active_through_its_child():
    spin = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\nwhile True: pass"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {spin!r}])"
    with subprocess.Popen(
        [sys.executable, "-c", parent], stdout=subprocess.PIPE, start_new_session=True
    ) as child:
        try:
            child.stdout.readline()
            seconds, is_runnable = system.activity(child.pid)
        finally:
            os.killpg(child.pid, 9)
    assert seconds > 0.25 and is_runnable
