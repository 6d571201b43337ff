"""Memory follows the job: not the depth of a model, the length of a data set, or the number of steps.

Arguments, if any, choose among: recording, samples, steps, drift, overflow.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import BRINGUP, header, measure, row
from tests.support import planted
from tests.support.models import chain, saved, text_model

DATA = """import numpy as np
def samples(count):
    return lambda: (np.random.default_rng(seed).random((1, 1, 512, 512), "f") for seed in range(count))
few, many = samples(20), samples(200)
"""


def run(folder, title, *arguments):
    done = measure([*BRINGUP, *arguments, "--json"], folder, is_timed=False)
    report = json.loads(done.output)
    named = [node for fault in report.get("faults", ()) for node in fault["nodes"]]
    row(title, " ".join([report["verdict"], *named]), round(done.megabytes / 1.048576))


def recording(folder):
    ops = ["Tanh" if at == 70 else ("Neg", "Sin")[at % 2] for at in range(100)]
    deep = saved(chain(*ops, shape=(1, 64, 512, 512)), folder, "deep.onnx")
    run(folder, "diagnose, 100 layers of 64 MiB", "diagnose", deep, "-b", planted.backend("wrong_tanh"))


def samples(folder):
    small = saved(chain("Neg", "Sin", shape=(1, 1, 512, 512)), folder)
    (folder / "data.py").write_text(DATA)
    for count, function in ((20, "few"), (200, "many")):
        given = f"data.py:{function}"
        run(folder, f"check, {count} given samples of 1 MiB", "check", small, "--inputs", given)
        run(folder, f"check, {count} generated ones", "check", small, "--samples", count)


def steps(folder):
    np.savez(folder / "step.npz", x=np.ones((1, 4096), np.float32))
    cases = {
        "a growing state alone": ("", "", (30, 300)),
        "50,000 logits": (", float[1,50000] y", "y = Pad(new, pads)", (300, 3000)),
    }
    for title, (output, node, counts) in cases.items():
        state = "Tanh(keys)" if node else "Concat<axis = 0>(keys, new)"
        model = text_model(
            f"g (float[1,4096] x, float[past,4096] keys) => (float[total,4096] next{output}) "
            f"<int64[4] pads = {{0, 0, 0, 45904}}> {{ new = Tanh(x) next = {state} {node} }}"
        )
        options = (saved(model, folder), "--feed", "next=keys", "--inputs", "step.npz")
        for count in counts:
            run(folder, f"check, {count} steps with {title}", "check", *options, "--steps", count)


def drift(folder):
    for depth in (6, 60, 180):
        model = saved(chain(*["Sin", "Neg"] * (depth // 2), shape=(8, 512, 512)), folder)
        backend = planted.backend("half_precision")
        run(folder, f"diagnose, drift through {depth} layers of 8 MiB", "diagnose", model, "-b", backend)


def overflow(folder):
    """The first layer overflows float16, and a fault near the end has the search need every value."""
    for depth in (20, 200):
        ops = ["Tanh" if at == depth - 2 else ("Neg", "Sin")[at % 2] for at in range(depth)]
        layers = " ".join(f"[{op.lower()}{at}] v{at + 1} = {op}(v{at})" for at, op in enumerate(ops))
        model = text_model(
            f"g (float16[8,512,512] x) => (float16[8,512,512] v{depth}) "
            f"{{ square = Mul(x, x) v0 = Div(square, square) {layers} }}"
        )
        np.savez(folder / "large.npz", x=np.full((8, 512, 512), 300, np.float16))
        options = ("-b", planted.backend("wrong_tanh"), "--inputs", "large.npz")
        title = f"diagnose, {depth} layers of 4 MiB after an overflow"
        run(folder, title, "diagnose", saved(model, folder), *options)


def main():
    header("Job", "Result", "Peak MiB")
    for case in (recording, samples, steps, drift, overflow):
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                case(Path(folder))


if __name__ == "__main__":
    main()
