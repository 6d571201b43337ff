"""Diagnose real faults of IREE beside six busy processes for each core, and see that nothing changes.

    python -m benchmarks.busy [NAME...]

A wrong value is buried in 320 nodes. The hang is not, since each time limit takes seven times as long.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from tests.support.real_faults import bury, real_fault

CORES = len(os.sched_getaffinity(0))


def diagnose(name):
    fault = real_fault(name)
    model, feeds = (fault.model, fault.feeds) if fault.kind == "hang" else bury([fault], seed=0)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "model.onnx"))
        np.savez(Path(folder, "inputs.npz"), **feeds)
        arguments = [
            "model.onnx",
            "--inputs",
            "inputs.npz",
            "-b",
            "iree",
            "--no-cache",
            "--json",
            f"--jobs={CORES}",
        ]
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
    is_exact = [(kind, set(nodes) <= fault.nodes or kind == "hang") for kind, nodes in found[1]] == [
        (fault.kind, True)
    ]
    return is_exact and not found[2]


def main():
    # Linux shares the CPU between sessions first, so each needs its own to take its full share.
    spin = [sys.executable, "-c", "while True: pass"]
    spinners = [subprocess.Popen(spin, start_new_session=True) for _ in range(6 * CORES)]
    try:
        results = [
            diagnose(name) for name in sys.argv[1:] or ["iree_depthtospace_crd3", "iree_pad_wrap_hang"]
        ]
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
