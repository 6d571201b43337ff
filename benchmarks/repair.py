"""Repair each real fault, buried in 300 or more nodes, then MiniLM on IREE and the piper voice on TVM.

    python -m benchmarks.repair [--seed N] [WORD...]

Only cases with one of the WORDs in their name run. Everything goes through the command. Each result is
then run on inputs that the repair never saw, and compared with ONNX Runtime's run of the original.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from bringup.formats.hub import download
from tests.formats.relay.support import run as on_reference
from tests.support.real_faults import NAMES, UNSTEADY, bury, real_fault
from tests.support.real_models import MINILM, PIPER


def bringup(folder, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "bringup", *arguments, "--json"], cwd=folder, capture_output=True
    )
    return json.loads(done.stdout)


def buried(name, seed, folder):
    fault = real_fault(name)
    model, feeds = bury([fault], seed=seed)
    onnx.save(model, folder / "model.onnx")
    random = np.random.default_rng(seed + 1)
    other = {key: random.permutation(array.ravel()).reshape(array.shape) for key, array in feeds.items()}
    return folder / "model.onnx", fault.backend, feeds, other, fault.nodes


def minilm(_, seed, __):
    def sentence(rows, length):
        ids = np.random.default_rng(seed + length).integers(1000, 30000, (rows, length))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    return download(MINILM), "iree", sentence(1, 16), sentence(2, 27), set()


def piper(_, seed, __):
    def sentence(length):
        ids = np.random.default_rng(seed + length).integers(1, 120, (1, length))
        return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}

    return download(PIPER), "tvm", sentence(24), sentence(41), None


def measure(name, make, seed, folder):
    model, backend, feeds, other, faulty = make(name, seed, folder)
    np.savez(folder / "inputs.npz", **feeds)
    np.savez(folder / "other.npz", **other)
    start = time.monotonic()
    result = bringup(
        folder, "repair", model, "-b", backend, "--inputs", "inputs.npz", "-o", "out", "--no-cache"
    )
    seconds = time.monotonic() - start
    if result.get("verdict") != "repaired":
        print(f"| {name} | {result.get('message') or result.get('error') or result['verdict']} |", flush=True)
        return False
    ran = bringup(
        folder, "run", result["result"], "-b", backend, "--inputs", "other.npz", "-o", "outputs.npz"
    )
    if "error" in ran:
        print(f"| {name} | {result['fallback_nodes']} | {ran['error']} |", flush=True)
        return False
    actual, expected = next(iter(np.load(folder / "outputs.npz").values())), on_reference(model, other)[0]
    error = (
        np.abs(actual - expected).max() / np.abs(expected).max() if actual.shape == expected.shape else np.inf
    )
    work = result["workload"]
    share = work["multiply_adds_on_backend"] / work["multiply_adds"] if work["multiply_adds"] else None
    right = error < 1e-3 and (share >= 0.8 if faulty is None else set(result["fallback_nodes"]) <= faulty)
    cells = [
        name,
        ", ".join(dict.fromkeys([*(change["rule"] for change in result["rewrites"]), *result["disabled"]])),
        len(result["fallback_nodes"]),
        "" if share is None else f"{share:.1%}",
        f"{error:.0e}",
        f"{1000 * work['seconds']:.1f}",
        f"{seconds:.0f}",
        "yes" if right else "NO",
    ]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(
        "| Case | Changes | Nodes on the reference | Multiply-adds kept | Error | Run, ms | Seconds | Right |"
    )
    print("|---" * 8 + "|")
    cases = {name: buried for name in NAMES if name != UNSTEADY} | {"minilm": minilm, "piper": piper}
    results = []
    for name, make in cases.items():
        if any(word in name for word in options.words or [""]):
            with tempfile.TemporaryDirectory() as folder:
                results.append(measure(name, make, options.seed, Path(folder)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
