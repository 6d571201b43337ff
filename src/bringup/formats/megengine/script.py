"""Runs in MegEngine's environment: `python script.py MODEL.mge DUMP.npz [inner]`. It imports nothing of ours.

The dump holds the graph as JSON, its constants, made-up inputs, and MegEngine's outputs for them; with
`inner`, every other value too. Arrays are named by their variable's number. If there is no dump to give,
the JSON has only a `problem`.
"""

from __future__ import annotations  # That Python is 3.10 at the newest.

import importlib
import io
import json
import os
import sys
from typing import Any

import numpy as np

_INPUT = "Host2DeviceCopy"
_WEIGHTS = ("SharedDeviceTensor", "MultipleDeviceTensorHolder")


class MgeGraph:
    def __init__(self, data: bytes) -> None:
        self._tools = importlib.import_module("megengine.utils.comp_graph_tools")
        self._runtime = importlib.import_module("megengine.core._imperative_rt")
        loaded = self._tools.G.load_graph(io.BytesIO(data))
        self._graph = loaded.graph
        self.outputs = loaded.output_vars_list
        self.operators = self._tools.get_oprs_seq(self.outputs, prune_immtensor=False)
        self.variables = [variable for operator in self.operators for variable in operator.outputs]
        self.inputs = [operator.outputs[0] for operator in self.operators if operator.type == _INPUT]
        self.inputs.sort(key=lambda variable: variable.id)
        self._numbers = {variable.id: at for at, variable in enumerate(self.variables)}
        self.described = [_described(variable) for variable in self.variables]
        for at, variable in enumerate(self.variables):  # A run goes by names, and a file may repeat one.
            variable.name = str(at)

    def numbers(self, variables: Any) -> list[int]:
        return [self._numbers[variable.id] for variable in variables]

    def run(self, wanted: Any, feeds: dict[str, Any]) -> dict[str, Any]:
        tensor = importlib.import_module("megengine").Tensor
        ends, entries = self._tools.convert_inputs(wanted)
        ends, exits = self._tools.convert_outputs(ends)
        function = self._graph.compile(ends)
        for name, entry in entries.items():
            entry.set_value(tensor(feeds[name], device=entry.device)._dev_tensor())
        function.execute()
        function.wait()
        return {name: np.array(node.get_value().numpy()) for name, node in exits.items()}

    def constants(self) -> dict[str, Any]:
        """Return the weights, and what follows from shapes alone."""
        fed = {variable.id for variable in self.inputs}
        found = {}
        weights = []
        for operator in self.operators:
            if operator.type != "GetVarShape" and any(variable.id in fed for variable in operator.inputs):
                fed.update(variable.id for variable in operator.outputs)
            for variable in operator.outputs:
                if variable.id not in fed and variable.value is not None:
                    found[variable.name] = variable.value
                elif operator.type in _WEIGHTS:
                    weights.append(variable)
        return {**found, **(self.run(weights, {}) if weights else {})}

    def parameters(self, operator: Any) -> Any:
        if operator.type == "SoftmaxForward":
            return self._softmax_axis(operator)
        if operator.type == "PowC":
            return self._exponent(operator)
        return json.loads(operator.params)

    def _exponent(self, operator: Any) -> dict[str, float]:
        """MegEngine does not tell this either. The result that is furthest from 1 gives it most exactly."""
        bases = np.exp2(np.exp2(np.arange(-10.0, 7.0))).astype("float32")
        with np.errstate(all="ignore"):
            logs = np.log2(self._result_on(operator, bases).astype("float64"))
        best = np.argmax(np.where(np.abs(logs) < 120, np.abs(logs), -1))  # Inside float32's normal range.
        exponent = logs[best] / np.log2(float(bases[best]))
        # Only a whole power of a negative number is defined, so it must not be off by a rounding error.
        is_whole = abs(exponent - np.round(exponent)) < 1e-7 * abs(exponent)
        return {"exp": float(np.round(exponent) if is_whole else exponent)}

    def _result_on(self, operator: Any, probe: Any) -> Any:
        x = operator.inputs[0]
        constant = self._runtime.make_const(self._graph, probe, x.comp_node, probe.dtype, None)
        (result,) = self.run(self._tools.replace_vars([operator.outputs[0]], {x: constant}), {}).values()
        return result

    def _softmax_axis(self, operator: Any) -> dict[str, int]:
        """MegEngine does not tell this parameter. It is the axis along which the results add up to 1."""
        x = operator.inputs[0]
        if x.shape is None:
            return {}
        result = self._result_on(operator, np.random.RandomState(0).uniform(-2, 2, x.shape).astype(x.dtype))
        misses = [np.abs(result.sum(axis, "float64") - 1).max() for axis in range(result.ndim)]
        return {"axis": int(np.argmin(misses))}


def _described(variable: Any) -> dict[str, Any]:
    return {"name": variable.name, "dtype": _type_name(variable), "shape": variable.shape}


def _type_name(variable: Any) -> str:
    try:
        dtype = np.dtype(variable.dtype)
    except Exception:  # BatchNorm has an output of scratch memory, whose type numpy lacks.
        return "Byte"
    special = (dtype.metadata or {}).get("mgb_dtype", {})  # A quantised type is int8 and so on to numpy.
    return str(special.get("name", dtype.name))


def _example(graph: MgeGraph, *, positive: bool) -> dict[str, Any]:
    random = np.random.RandomState(0)
    feeds = {}
    for variable in graph.inputs:
        dtype = np.dtype(variable.dtype)
        shape = variable.shape
        if dtype.kind == "f":
            values = random.uniform(0.1, 0.9, shape) if positive else random.standard_normal(shape)
        else:
            values = random.randint(int(positive), {"uint8": 256, "bool": 2}.get(dtype.name, 8), shape)
        feeds[variable.name] = np.asarray(values).astype(dtype)
    return feeds


def _run_example(graph: MgeGraph, *, inner: bool) -> dict[str, Any]:
    for positive in (False, True):  # NaN would hide a wrong conversion, and more models take positive values.
        feeds = _example(graph, positive=positive)
        values = graph.run(graph.outputs, feeds)
        if all(np.isfinite(value).all() for value in values.values()):
            break
    if inner:  # Asking for more stops fusions, so the outputs are still those of the run above.
        read = {variable.id: variable for operator in graph.operators for variable in operator.inputs}
        values = {**graph.run(list(read.values()), feeds), **values}
    return {**values, **feeds}


def _problem(stage: str, error: Exception) -> dict[str, Any]:
    return {"problem": [stage, str(error).partition("backtrace:")[0].strip() or type(error).__name__]}


def _dump(path: str, *, inner: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        importlib.import_module("megengine")
    except Exception as error:
        return _problem("import", error), {}
    try:
        with open(path, "rb") as file:
            graph = MgeGraph(file.read())
        arrays = graph.constants()
        operators = [
            {
                "type": operator.type,
                "parameters": graph.parameters(operator),
                "inputs": graph.numbers(operator.inputs),
                "outputs": graph.numbers(operator.outputs),
            }
            for operator in graph.operators
            if operator.type != _INPUT and not all(variable.name in arrays for variable in operator.outputs)
        ]
    except Exception as error:
        return _problem("load", error), {}
    text = {
        "variables": graph.described,
        "operators": operators,
        "constants": sorted(map(int, arrays)),
        "inputs": graph.numbers(graph.inputs),
        "outputs": graph.numbers(graph.outputs),
    }
    try:
        return text, {**_run_example(graph, inner=inner), **arrays}
    except Exception as error:  # The graph is still of use: an unknown operator is the better message.
        return {**text, **_problem("run", error)}, arrays


def main(model: str, dump: str, inner: str = "") -> None:
    # MegEngine otherwise keeps its choices of algorithm in a file, or on a Redis server if one is set.
    os.environ["MGE_FASTRUN_CACHE_TYPE"] = "MEMORY"
    # The outputs are a reference, and a GPU may round to TF32.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
    text, arrays = _dump(model, inner=bool(inner))
    # A quantised type has metadata, which the format cannot hold.
    plain = {name: array.view(array.dtype.str) for name, array in arrays.items()}
    np.savez(dump, graph=np.frombuffer(json.dumps(text).encode(), "uint8"), **plain)


if __name__ == "__main__":
    main(*sys.argv[1:])
