import os

import numpy as np

from bringup.formats.relay import load_relay
from bringup.graph import to_bytes

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def run(model, feeds):
    """Run a model, or a file, on ONNX Runtime with no optimisation and without bringup's workers."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = str(model) if isinstance(model, os.PathLike) else to_bytes(model)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def read(folder, text, params=None):
    path = folder / "model.relay"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_relay(path, params)


def module(body, arrays):
    """Return a module whose parameters have the arrays' names and types."""
    typed = (f"%{name}: Tensor[{tuple(a.shape)}, {a.dtype}]" for name, a in arrays.items())
    return f'#[version = "0.0.5"]\ndef @main({", ".join(typed)}) {{\n  {body}\n}}\n'


def plausible(model, seed=0):
    """Inputs for a network whose weights are inputs too, that keep its values finite and varied."""
    random, feeds = np.random.default_rng(seed), {}
    for value in model.graph.inputs:
        shape = [size if isinstance(size, int) else 1 for size in value.shape]
        if value.dtype.is_integer():
            array = random.integers(0, 100, shape)
        elif len(shape) == 1:
            array = random.uniform(0.5, 1, shape)
        else:
            array = random.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape) / max(shape))
        feeds[value.name] = array.astype(value.dtype.numpy())
    return feeds
