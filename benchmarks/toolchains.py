"""Bury each sample fault of the accelerator toolchains in 30 or more nodes, diagnose it, and repair it.

    python -m benchmarks.toolchains [WORD...]

toolchain_faults/ holds the faults, as `BACKEND-NAME.onnxtxt`, or `BACKEND-NAME.py` with a function `build`.
Everything
goes through the command. Each reproducer is then run by itself, and each result on inputs that it never saw.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from tests.support.command import ROOT, bringup
from tests.support.real_faults import bury, fault_in

_MODEL = """\
import runpy, sys
sys.path.insert(0, {root!r})
from tests.support.buried_calls import bury_calls

def build():
    return bury_calls(*runpy.run_path({fault!r})["build"]())
"""


def prepared(path, folder):
    """Write the buried model. Return its arguments, a test of a fault's nodes, and other inputs."""
    rng = np.random.default_rng(1)
    if path.suffix == ".py":
        (folder / "model.py").write_text(_MODEL.format(root=str(ROOT), fault=str(path)))
        bringup("run", "model.py:build", "-b", "eager", "--value", "x", "-o", "x.npz", cwd=folder)
        other = {"x": rng.standard_normal(np.load(folder / "x.npz")["x"].shape).astype(np.float32)}
        return (
            ["model.py:build"],
            lambda f: all(o["module"].startswith("faulty") for o in f["origins"]),
            other,
        )
    fault = fault_in(path)
    model, feeds = bury([fault], size=30)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **feeds)
    other = {name: rng.standard_normal(array.shape).astype(array.dtype) for name, array in feeds.items()}
    return ["model.onnx", "--inputs", "inputs.npz"], lambda f: set(f["nodes"]) <= fault.nodes, other


def measure(path, folder):
    backend = path.name.split("-")[0]
    model, is_exact, other = prepared(path, folder)
    found = bringup("diagnose", *model, "-b", backend, "-o", "found", "--no-cache", "--json", cwd=folder).json
    faults = found["faults"]
    scripts = [
        subprocess.run([sys.executable, "repro.py"], cwd=folder / f["reproducer"], capture_output=True)
        for f in faults
    ]
    repair = bringup("repair", *model, "-b", backend, "-o", "fixed", "--json", cwd=folder).json
    np.savez(folder / "other.npz", **other)
    error = float("nan")
    if repair["result"]:
        reference = "eager" if path.suffix == ".py" else "reference"
        for name, source, runner in (("want", model[0], reference), ("got", repair["result"], backend)):
            bringup("run", source, "-b", runner, "--inputs", "other.npz", "-o", f"{name}.npz", cwd=folder)
        want, got = np.load(folder / "want.npz"), np.load(folder / "got.npz")
        error = max(float(abs(got[key] - want[key]).max() / abs(want[key]).max()) for key in want)
    cells = (
        path.stem,
        ", ".join("+".join(fault["ops"]) for fault in faults) or found["verdict"],
        "yes" if faults and all(map(is_exact, faults)) else "NO",
        "yes" if all(done.returncode == 1 and b"Traceback" not in done.stderr for done in scripts) else "NO",
        ", ".join(name for fault in faults for name in fault["passes"]),
        f"{found['probes']}, {found['seconds']:.0f} s",
        ", ".join([*(change["rule"] for change in repair["rewrites"]), *repair["disabled"]])
        or repair["verdict"],
        len(repair["fallback_nodes"]),
        f"{error:.1e}",
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    print("| Fault | Found | No other node | Reproduces | Stage | Probes | Repair | Fallback | Error |")
    for path in sorted(Path(__file__).with_name("toolchain_faults").glob("*-*.*")):
        if not sys.argv[1:] or any(word in path.name for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as folder:
                measure(path, Path(folder))
