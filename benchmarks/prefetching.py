"""Time `diagnose` of buried faults with and without prefetching, which the early proof of a hang rests on.

python -m benchmarks.prefetching [NAME...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.measure import BRINGUP, header, measure, row
from tests.support.real_faults import bury, real_fault

NAMES = ["tvm_resize_antialias", "tvm_slice_empty", "iree_depthtospace_crd3", "iree_pad_wrap_hang"]
# An empty module in its place costs the job no import, so both start alike.
_WITHOUT = (
    "import sys, types; name = 'bringup.diagnosis.prefetch'; sys.modules[name] = types.ModuleType(name);"
    "sys.modules[name].start_prefetching = lambda *_: None; from bringup.cli import start; start()"
)


def main():
    header("Fault", "With, seconds", "Without")
    for name in sys.argv[1:] or NAMES:
        fault = real_fault(name)
        model, feeds = bury([fault], seed=0)
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, Path(folder, "model.onnx"))
            np.savez(Path(folder, "inputs.npz"), **feeds)
            words = ["diagnose", "model.onnx", "--inputs", "inputs.npz", "-b", fault.backend]
            starts = BRINGUP, [sys.executable, "-c", _WITHOUT]
            row(name, *(measure([*start, *words], folder).wall for start in starts))


if __name__ == "__main__":
    main()
