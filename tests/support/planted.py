"""Backends with a known fault, for tests that need a known answer. Each is ONNX Runtime underneath."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime  # noqa: F401  # Named here, it is imported once and not by each worker.
from onnx import helper

from bringup.backends.ort import compile_ort


def healthy(path, feeds):
    return compile_ort(Path(path), "ORT_DISABLE_ALL", threads=1)(feeds)


def _load(path):
    return onnx.load(path, load_external_data=False)


def run_changed(model, path, feeds):
    changed = f"{path}.{os.getpid()}.onnx"  # Beside the original, where its external data is.
    onnx.save(model, changed)
    try:
        return healthy(changed, feeds)
    finally:
        os.unlink(changed)


def _has(path, op):
    return any(node.op_type == op for node in _load(path).graph.node)


def wrong_tanh(path, feeds):
    model = _load(path)
    for node in model.graph.node:
        if node.op_type == "Tanh":
            node.op_type = "Sigmoid"
    return run_changed(model, path, feeds)


def fuses_tanh_and_neg(path, feeds):
    """Wrong only where a Tanh feeds a Neg and nothing else, so exposing the Tanh hides it."""
    model = _load(path)
    outputs = {info.name for info in model.graph.output}
    for node in model.graph.node:
        readers = [other.op_type for other in model.graph.node if node.output[0] in other.input]
        if node.op_type == "Tanh" and readers == ["Neg"] and node.output[0] not in outputs:
            node.op_type = "Sin"
    return run_changed(model, path, feeds)


def wrong_together(*groups):
    """Return a backend that spoils the last node of a group whenever the whole group is in the model."""

    def run(path, feeds):
        model = _load(path)
        nodes = list(model.graph.node)
        for group in groups:
            members = [node for node in nodes if node.name in group]
            if len(members) == len(group):
                last, raw = members[-1], f"{members[-1].output[0]}_raw"
                # Not a plain shift, which a later normalisation would undo.
                bend = helper.make_node("Sigmoid", [raw], [f"{raw}_bent"])
                model.graph.node.extend([bend, helper.make_node("Add", [raw, f"{raw}_bent"], last.output)])
                last.output[0] = raw
        return run_changed(model, path, feeds)

    return run


def raises_together(*groups):
    def run(path, feeds):
        names = {node.name for node in _load(path).graph.node}
        for word, group in zip(("tiling", "layout", "fusion"), groups, strict=False):
            if names >= set(group):
                raise RuntimeError(f"The compiler's {word} pass failed")
        return healthy(path, feeds)

    return run


def segfaults_on_tanh(path, feeds):
    return ctypes.string_at(0) if _has(path, "Tanh") else healthy(path, feeds)


def aborts_on_tanh(path, feeds):
    return os.abort() if _has(path, "Tanh") else healthy(path, feeds)


def exits_on_tanh(path, feeds):
    return os._exit(0) if _has(path, "Tanh") else healthy(path, feeds)


def hangs_on_tanh(path, feeds):
    """Hangs in a child process, as a compiler's tool would."""
    if _has(path, "Tanh"):
        subprocess.run([sys.executable, "-c", "import time; time.sleep(600)"])
    return healthy(path, feeds)


def eats_memory_on_tanh(path, feeds):
    return [np.empty(2**32, np.uint8)] if _has(path, "Tanh") else healthy(path, feeds)


def sometimes_wrong_tanh(path, feeds):
    """Wrong on two calls in three. The count is in a file, since workers come and go."""
    counter = Path(os.environ["TMPDIR"], "calls")
    with counter.open("a") as file:
        file.write(".")
    return (healthy if counter.stat().st_size % 3 == 0 else wrong_tanh)(path, feeds)


def slow_wrong_tanh(path, feeds):
    time.sleep(1)
    return wrong_tanh(path, feeds)


def wrong_tanh_above_five(path, feeds):
    model = _load(path)
    for node in [node for node in model.graph.node if node.op_type == "Tanh"]:
        x, y = node.input[0], node.output[0]
        node.output[0] = f"{y}_raw"
        model.graph.node.extend(
            [
                helper.make_node("ThresholdedRelu", [x], [f"{y}_over"], alpha=5.0),
                helper.make_node("Add", [f"{y}_raw", f"{y}_over"], [y]),
            ]
        )
    return run_changed(model, path, feeds)


def half_precision(path, feeds):
    """Right, but rounds every result to float16."""
    model = _load(path)
    for node in [node for node in model.graph.node if node.op_type != "Constant"]:
        y, node.output[0] = node.output[0], f"{node.output[0]}_raw"
        model.graph.node.append(helper.make_node("Cast", [f"{y}_raw"], [f"{y}_half"], to=10))
        model.graph.node.append(helper.make_node("Cast", [f"{y}_half"], [y], to=1))
    return run_changed(model, path, feeds)


def always_off(path, feeds):
    return [output + 1 for output in healthy(path, feeds)]


def backend(name):
    """Return how the command names one of these."""
    return f"{__file__}:{name}"


if __name__ == "__main__":  # As a command: NAME MODEL INPUTS OUTPUTS
    name, model_path, inputs, outputs = sys.argv[1:]
    results = globals()[name](model_path, dict(np.load(inputs)))
    np.savez(outputs, *results)


def slow_on_parts(path, feeds):
    if len(onnx.load(path).graph.node) < 3:
        time.sleep(60)
    return wrong_tanh(path, feeds)
