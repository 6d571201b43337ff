"""How many distinct wrong answers `fuzz` and NNSmith find in the same time, each on one core.

    python -m benchmarks.fuzzing {bringup,nnsmith} BACKEND SEED SECONDS FOLDER

A fault counts if `diagnose` proves it and `onnx.reference` sides with the reference. NNSmith's models are
judged by the same code as ours, and those that fail are diagnosed after its time is up.
"""

import functools
import json
import multiprocessing
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

import bringup
from benchmarks.measure import row
from bringup.comparison.oracle import ProbeSettings
from bringup.comparison.runner import BackendRunner, TimeLimit, open_reference
from bringup.fuzzing.cases import Confidence, FuzzCase
from bringup.fuzzing.onnx_runner import OnnxCaseRunner
from bringup.fuzzing.state import STATE_FILE, FuzzState
from bringup.workers.staging import ModelFiles
from bringup.workers.workspace import Workspace


def with_bringup(backend, seed, seconds, folder):
    result = bringup.fuzz(backend, folder, budget=seconds, seed=seed, jobs=1)
    found = FuzzState.read(folder / STATE_FILE).best().values()
    sure = [one.fault for one in found if one.confidence <= Confidence.ON_SPECIAL_VALUES]
    return result.cases, {(one.kind, *sorted(set(one.ops))): str(folder / one.reproducer) for one in sure}


def nnsmith_models(seed):
    import torch

    # Every operator fails NNSmith's test of itself in the exporter that torch now has by default.
    torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    from nnsmith import narrow_spec
    from nnsmith.materialize import Model

    # That test stops at an assertion where z3 gives Reshape two sizes of -1. The operator is then left out.
    def or_none(*arguments, make=narrow_spec._make_single_op_irs):
        with suppress(Exception):
            return make(*arguments)
        return []

    narrow_spec._make_single_op_irs = or_none
    operators = narrow_spec.auto_opset(Model.init("onnx", backend_target="cpu"), None, vulops=False)
    yield None  # The clock starts here.
    numbers = iter(range(seed * 10**6, (seed + 1) * 10**6))
    while True:  # Some of its convolutions take minutes in PyTorch, so such a model is given up.
        with multiprocessing.get_context("fork").Pool(1) as pool, suppress(multiprocessing.TimeoutError):
            for number in numbers:
                yield from pool.apply_async(nnsmith_model, (operators, number)).get(5)


def nnsmith_model(operators, number):
    """Return one model with its inputs, or none. The settings are those of NNSmith's own command."""
    from nnsmith.graph_gen import model_gen
    from nnsmith.materialize import Model

    with suppress(Exception):
        graph = model_gen(operators, "symbolic-cinit", max_nodes=5, seed=number, max_elem_per_tensor=65536)
        model = Model.init("onnx", backend_target="cpu").from_gir(graph.make_concrete())
        model.refine_weights()
        feeds, proto = model.make_oracle().input, model.native_model
        return [(proto, {info.name: np.asarray(feeds[info.name]) for info in proto.graph.input})]
    return []


def with_nnsmith(spec, seed, seconds, folder):
    next(models := nnsmith_models(seed))
    deadline, tried, failing, found = time.monotonic() + seconds, 0, [], {}
    with Workspace() as workspace, open_reference() as reference:
        backend = bringup.open_backend(spec)
        runner = BackendRunner(backend, workspace.start(backend), ModelFiles(workspace.folder), TimeLimit())
        runner = OnnxCaseRunner(runner, reference, ProbeSettings())
        while time.monotonic() < deadline:
            model = next(models)
            if case := runner.answered(
                FuzzCase("nnsmith", tried, frozenset(), (), False, False, None, model)
            ):
                tried += 1
                failing += [model] if (failure := runner.probe([case])) and failure.is_silent else []
    for number, (proto, feeds) in enumerate(failing):
        for fault in bringup.diagnose(proto, spec, folder / str(number), inputs=feeds, budget=30).faults:
            if any(one.name == "onnx.reference" and one.sides_with == "reference" for one in fault.opinions):
                found[fault.kind, *sorted(set(fault.ops))] = str(fault.reproducer)
    return tried, found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tool, name, first, limit, output = sys.argv[1:]
    cases, faults = {"bringup": with_bringup, "nnsmith": with_nnsmith}[tool](
        name, int(first), int(limit), Path(output)
    )
    silent = {key: place for key, place in faults.items() if key[0].startswith("wrong")}
    Path(output).mkdir(parents=True, exist_ok=True)
    Path(output, "confirmed.json").write_text(json.dumps(list(silent.values())))
    row(tool, name, first, limit, cases, len(silent), ", ".join("+".join(key[1:]) for key in silent))
