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


def load(path):
    import base64
    import pickle
    backend = pickle.loads(base64.b64decode('gAWVmQQAAAAAAACMF2Nsb3VkcGlja2xlLmNsb3VkcGlja2xllIwUX21ha2Vfc2tlbGV0b25fY2xhc3OUk5QojANhYmOUjAdBQkNNZXRhlJOUjANPd26UjBVicmluZ3VwLmJhY2tlbmRzLmJhc2WUjAdCYWNrZW5klJOUhZR9lIwKX19tb2R1bGVfX5SMCF9fbWFpbl9flHOMIDU1YmU5OTY2ZjA5NzQ3NjhiYzZhMDVlYjI1NjRhMGMwlE50lFKUaACMD19jbGFzc19zZXRzdGF0ZZSTlGgQfZQojBNfX2Fic3RyYWN0bWV0aG9kc19flCiRlIwHX19kb2NfX5ROjApfX21vZHVsZV9flGgNjA1fX3Nsb3RuYW1lc19flF2UjAdjb21waWxllGgAjA5fbWFrZV9mdW5jdGlvbpSTlChoAIwNX2J1aWx0aW5fdHlwZZSTlIwIQ29kZVR5cGWUhZRSlChLAksASwBLA0sFSwNDWocDlwBkAWQAbAB9AnwCoAEAAAAAAAAAAAAAAAAAAAAAAAAAAHQFAAAAAAAAAAAAAHwBpgEAAKsBAAAAAAAAAACmAQAAqwEAAAAAAAAAAIoDiANmAWQChAhTAJROSwBoIShLAUsASwBLAUsGSxNDSpUBlwCJAaAAAAAAAAAAAAAAAAAAAAAAAAAAAABkAHQDAAAAAAAAAAAAAHwApgEAAKsBAAAAAAAAAACmAgAAqwIAAAAAAAAAAFMAlE6FlIwDcnVulIwEZGljdJSGlIwBZpSFlIwOPGR5bmFtaWMtY29kZT6UjAg8bGFtYmRhPpSMHU93bi5jb21waWxlLjxsb2NhbHM+LjxsYW1iZGE+lEsQQxz4gADAQcdFwkXIJM100FRVyXfMd9FEV9REV4AAlEMAlIwBc5SFlCl0lFKUh5SMC29ubnhydW50aW1llIwQSW5mZXJlbmNlU2Vzc2lvbpSMA3N0cpSHlIwEc2VsZpSMBHBhdGiUaDSHlIwOPGR5bmFtaWMtY29kZT6UjAdjb21waWxllIwLT3duLmNvbXBpbGWUSw5DN/iAANgIGtAIGtAIGtAIGtgKFdcKJtIKJqVzqDSheaR50Qox1AoxiAHQOlfQOlfQOlfQOlfQM1eUaC4paC+FlHSUUpR9lCiMC19fcGFja2FnZV9flE6MCF9fbmFtZV9flGgNjAhfX2ZpbGVfX5SMDS90bXAvbWsvbWsucHmUdU5OTnSUUpRoAIwSX2Z1bmN0aW9uX3NldHN0YXRllJOUaEh9lH2UKGhEjAdjb21waWxllIwMX19xdWFsbmFtZV9flIwLT3duLmNvbXBpbGWUjA9fX2Fubm90YXRpb25zX1+UfZSMDl9fa3dkZWZhdWx0c19flE6MDF9fZGVmYXVsdHNfX5ROaAxoDYwHX19kb2NfX5ROjAtfX2Nsb3N1cmVfX5ROjBdfY2xvdWRwaWNrbGVfc3VibW9kdWxlc5RdlIwLX19nbG9iYWxzX1+UfZR1hpSGUjCMBG5hbWWUjANvd26UjAlfYWJjX2ltcGyUXZR1fZSGlIZSMCmBlH2UjAdvcHRpb25zlH2Uc2Iu'))
    backend.prepare()
    return backend.compile(path)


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
