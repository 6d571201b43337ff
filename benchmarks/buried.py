"""Bury each real fault in a model of 300 or more nodes, and diagnose it through the command.

    python -m benchmarks.buried [--oracle FILE.py] [--seed N] [WORD...]

Only cases with one of the WORDs in their name run. An oracle is a second opinion on each reproducer:
it is called as `FILE.py BACKEND model.onnx inputs.npz`, and prints JSON with a `verdict`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from tests.support.real_faults import NAMES, UNSTEADY, bury, real_fault

TOGETHER = [
    ["ort_relu_clip_float64", "ort_add_layernorm_axis", "ort_transpose_matvec"],
    ["tvm_resize_antialias", "tvm_resize_fractional_scale", "tvm_shape_scalar_float64"],
    ["openvino_lrn_attributes", "openvino_maxpool_ceil_shape", "openvino_unsqueeze_reduce_axis"],
    ["iree_depthtospace_crd3", "iree_maxpool_asymmetric_pads", "iree_asinh_large_negative"],
]


def second_opinion(oracle, backend, folder):
    command = [sys.executable, oracle, backend, folder / "model.onnx", folder / "inputs.npz"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as scratch:
        child = subprocess.Popen(
            command, start_new_session=True, env=os.environ | {"TMPDIR": scratch}, **pipes
        )
        try:
            output, _ = child.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            return "hang"
    return json.loads(output)["verdict"] if output else "crash" if child.returncode < 0 else "invalid"


def measure(names, seed, oracle, folder):
    faults = [real_fault(name) for name in names]
    model, feeds = bury(faults, seed=seed)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **feeds)
    arguments = ["model.onnx", "--inputs", "inputs.npz", "-b", faults[0].backend, "--no-cache", "--json"]
    start = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", "bringup", "diagnose", *arguments], cwd=folder, capture_output=True
    )
    seconds = time.monotonic() - start
    result = json.loads(done.stdout)
    found = result.get("faults", [])
    owners = [next((f for f in faults if set(entry["nodes"]) <= f.nodes), None) for entry in found]
    right = None not in owners and sorted(f.name for f in owners) == sorted(names)
    right = right and all(
        e["kind"] == f.kind and not (e["also_at"] or e["disputed"])
        for e, f in zip(found, owners, strict=True)
    )
    right = right and all(entry["flaky"] == (names == [UNSTEADY]) for entry in found)
    right = right or (names == [UNSTEADY] and result["verdict"] == "pass")
    folders = [Path(entry["reproducer"]) for entry in found]
    opinions = [second_opinion(oracle, faults[0].backend, path) for path in folders if oracle]
    right = right and (names == [UNSTEADY] or not {"ok", "invalid"} & set(opinions))
    elements = [sum(array.size for array in np.load(path / "inputs.npz").values()) for path in folders]
    cells = [
        names[0] if len(names) == 1 else f"three on {faults[0].backend}",
        len(model.graph.node),
        " + ".join(str(len(entry["nodes"])) for entry in found) or result.get("verdict"),
        " + ".join(map(str, elements)),
        result.get("probes"),
        f"{seconds:.1f}",
        ", ".join(opinions),
        "; ".join(", ".join(entry["passes"]) for entry in found),
        "yes" if right else "NO",
    ]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if not right:
        print(done.stdout.decode(), file=sys.stderr)
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--oracle")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Fault | Nodes | Blamed | Input elements | Probes | Seconds | Oracle | Passes | Exact |")
    print("|---" * 9 + "|")
    results = []
    for names in [[name] for name in NAMES] + TOGETHER:
        if any(word in name for word in options.words or [""] for name in names):
            with tempfile.TemporaryDirectory() as folder:
                results.append(measure(names, options.seed, options.oracle, Path(folder)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
