"""Diagnose real faults of IREE on a quiet machine, and again beside twelve busy processes.

    python -m benchmarks.busy

The wrong value is buried in 320 nodes. The hang is not, since each time limit takes seven times as long.
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from tests.support.real_faults import bury, real_fault

BUSY = 12


def diagnose(name):
    fault = real_fault(name)
    model, feeds = (fault.model, fault.feeds) if fault.kind == "hang" else bury([fault], seed=0)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "model.onnx"))
        np.savez(Path(folder, "inputs.npz"), **feeds)
        arguments = ["model.onnx", "--inputs", "inputs.npz", "-b", "iree", "--no-cache", "--json"]
        start = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", "bringup", "diagnose", *arguments], cwd=folder, capture_output=True
        )
    result = json.loads(done.stdout)
    found = (
        result["verdict"],
        [(fault["kind"], fault["nodes"]) for fault in result["faults"]],
        result["doubts"],
    )
    print(f"{name}: {found}, {result['probes']} probes, {time.monotonic() - start:.0f} s", flush=True)
    return found


def main():
    wrong_value, hang = "iree_depthtospace_crd3", "iree_pad_wrap_hang"
    quiet = diagnose(wrong_value)
    # Linux shares the CPU between sessions first, so each needs its own to take its full share.
    spinners = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
        for _ in range(BUSY)
    ]
    try:
        with ThreadPoolExecutor() as threads:
            busy, hung = threads.map(diagnose, [wrong_value, hang])
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    return 0 if busy == quiet and [kind for kind, _ in hung[1]] == ["hang"] else 1


if __name__ == "__main__":
    sys.exit(main())
