"""Runs model.onnx on the backend. Exits with a non-zero status while the fault is there."""

import os
import sys
from pathlib import Path

os.environ.update({'ORT_DISABLE_TELEMETRY': '1', 'OPENVINO_TELEMETRY_OPTOUT': '1', 'HF_HUB_DISABLE_TELEMETRY': '1'})  # No telemetry.

import numpy as np

HERE = Path(__file__).absolute().parent
INPUTS = [('normal', None)]  # With a length, if it is a sequence.
OUTPUTS = ['scores']
TOLERANCES = {'scores': (0.0001, 0.000875)}  # (rtol, atol). An output that is not here has no one right value.
RUNS = 1


def run_session(session, feeds):
    import ctypes
    import re
    import onnxruntime as ort
    feeds = {value.name: feeds[value.name] for value in session.get_inputs()}
    types = [value.type for value in (*session.get_inputs(), *session.get_outputs())]
    if not re.search('bfloat16|float[468]|int[24]', ' '.join(types)):
        return list(session.run(None, feeds))
    import onnx

    def wrap(array):
        tensor = onnx.numpy_helper.from_array(array)
        value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
        ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
        return value

    def unwrap(value):
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data))
    return list(map(unwrap, session.run_with_ort_values(None, {k: wrap(v) for k, v in feeds.items()})))


def open_session(path, level, provider=None, **extra):
    """`provider` is a name with its options. Without one, the model runs on the CPU."""
    import os
    import onnxruntime as ort
    name = provider[0] if provider else 'CPUExecutionProvider'
    if name.startswith(('CUDA', 'Tensorrt')) and hasattr(ort, 'preload_dlls'):
        ort.preload_dlls()
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.intra_op_num_threads = extra.get('threads', 0)
    options.log_severity_level = 3
    options.optimized_model_filepath = extra.get('save_to', '')
    if extra.get('trace_to'):
        options.enable_profiling, options.profile_file_prefix = (True, extra['trace_to'])
    for key, value in extra.get('config', {}).items():
        options.add_session_config_entry(key, value)
    if extra.get('edited'):
        folder = os.path.dirname(os.path.abspath(path))
        options.add_session_config_entry('session.model_external_initializers_file_folder_path', folder)
    if extra.get('add_plugin'):
        extra['add_plugin'](options)
    session = ort.InferenceSession(extra.get('edited') or str(path), options, None if extra.get('add_plugin') else [provider or name, *extra.get('behind', ())], disabled_optimizers=extra.get('disable', []), enable_fallback=False)
    if session.get_providers()[0] != name:
        raise RuntimeError('The provider did not load, and ONNX Runtime fell back to the CPU')
    return session


def compile_ort(path, level, **extra):
    session = open_session(path, level, **extra)
    return lambda feeds: run_session(session, feeds)


def load(path):
    return compile_ort(path, level='ORT_ENABLE_ALL')


def arrays(name, value):
    if isinstance(value, (list, tuple)):
        return {k: v for i, item in enumerate(value) for k, v in arrays(f"{name}[{i}]", item).items()}
    if isinstance(value, dict):
        values = np.array([value[key] for key in sorted(value)])
        values = values.astype("float32") if values.dtype.kind == "f" else values
        return {f"{name}.keys": np.array(sorted(value)), f"{name}.values": values}
    array = np.asarray(value)
    return {} if value is None else {name: array.astype(str) if array.dtype.kind in "OS" else array}


def by_name(outputs):
    if len(outputs) != len(OUTPUTS):
        raise RuntimeError(f"{len(outputs)} outputs, expected {len(OUTPUTS)}")
    return {k: v for name, value in zip(OUTPUTS, outputs) for k, v in arrays(name, value).items()}


def read(file):
    with np.load(HERE / file) as saved:
        return dict(saved)


def read_inputs():
    saved = read("inputs.npz")
    return {k: saved[k] if n is None else [saved[f"{k}[{i}]"] for i in range(n)] for k, n in INPUTS}


def expected_outputs():
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(str(HERE / "model.onnx"), options, ["CPUExecutionProvider"])
    return by_name(session.run(None, read_inputs()))


def type_of(array):
    if array is None:
        return "missing"
    return f"{'string' if array.dtype.kind == 'U' else array.dtype}{list(array.shape)}"


def differs(name, actual, expected):
    if type_of(actual) != type_of(expected):
        print(f"{name!r} is {type_of(actual)}, expected {type_of(expected)}")
        return True
    rtol, atol = TOLERANCES[name]
    if rtol or atol:
        wrong = ~np.isclose(actual.astype(complex), expected.astype(complex), rtol, atol, equal_nan=True)
    else:
        wrong = (actual != expected) & ((actual == actual) | (expected == expected))
    if wrong.any():
        print(f"{name!r}: {wrong.sum()} of {wrong.size} values differ")
        print("expected:", expected[wrong][:8], "\nactual:  ", actual[wrong][:8])
    return bool(wrong.any())


def main():
    for _ in range(RUNS):
        run = load(HERE / "model.onnx")
        actual = by_name(run(read_inputs()))
        expected = expected_outputs()
        if [name for name in TOLERANCES if differs(name, actual.get(name), expected[name])]:
            return 1
    print("The backend agrees with the reference.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
