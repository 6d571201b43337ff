"""ONNX's own operator tests, judged by the outputs that they store."""

import fnmatch
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from bringup.backends.base import Backend
from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.compare import Policy, Side, compare
from bringup.comparison.runner import BackendRunner, TimeLimit
from bringup.comparison.samples import Sample
from bringup.errors import ModelError
from bringup.graph.load import load
from bringup.graph.walk import name_of, real_inputs
from bringup.results.sweeps import Cell, CellFault
from bringup.text import shorten, without_paths
from bringup.values.arrays import Array, epsilon, is_float
from bringup.values.case import Case, named
from bringup.values.compare import Tolerance
from bringup.workers.staging import ModelFiles
from bringup.workers.workspace import Workspace


@dataclass(frozen=True)
class OperatorTest:
    name: str
    operator: str
    model: bytes
    inputs: list[Any]
    outputs: list[Any]
    rtol: float
    atol: float


def collect(patterns: Sequence[str]) -> list[OperatorTest]:
    """Return the tests whose name or operator matches one of the patterns, or all without any."""
    from onnx.backend.test.case import node

    state = np.random.get_state()
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        cases = node.collect_testcases(None)
    np.random.set_state(state)
    models = {case.name: case.model for case in cases if case.model is not None}
    found = {}
    for case in cases:
        if case.model is None or not case.data_sets:
            continue
        # An expanded test runs an operator's function body, and counts for that operator.
        nodes = models.get(case.name.partition("_expanded")[0], case.model).graph.node
        operator = f"{nodes[-1].op_type} (expanded)" if "_expanded" in case.name else nodes[-1].op_type
        if not patterns or any(fnmatch.fnmatchcase(n, p) for p in patterns for n in (case.name, operator)):
            inputs, outputs = (list(map(_value, side)) for side in case.data_sets[0])
            data = case.model.SerializeToString()
            found[case.name] = OperatorTest(case.name, operator, data, inputs, outputs, case.rtol, case.atol)
    return [found[name] for name in sorted(found)]


def _value(stored: Any) -> Any:
    if isinstance(stored, onnx.TensorProto):
        return onnx.numpy_helper.to_array(stored)
    if isinstance(stored, list):
        return list(map(_value, stored))
    return None if stored is None else np.asarray(stored, order="C")


@dataclass(frozen=True)
class _TestTolerance(Tolerance):
    """A test's own bounds, but no finer than a step of a 16-bit float, or than the rounding of a sum."""

    stated: tuple[float, float] = (0.0, 0.0)

    def bounds(self, expected: Array) -> tuple[float, float]:
        if not is_float(expected.dtype):
            return 0.0, 0.0
        rtol, atol = self.stated
        if expected.itemsize > 1:
            rtol, atol = (
                max(rtol, 2 * epsilon(expected.dtype)),
                max(atol, Tolerance().bounds(expected)[1] / 10),
            )
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


def judge_tests(
    tests: Sequence[OperatorTest], backend: Backend, label: str, options: Mapping[str, Any]
) -> list[Cell]:
    """Judge many tests on one warm backend."""
    with Workspace(None, options.get("memory_limit")) as workspace:
        files, limit = ModelFiles(workspace.folder), TimeLimit(options.get("timeout"))
        runner = BackendRunner(backend, workspace.start(backend), files, limit)
        return [_judged(test, runner, label, options) for test in tests]


def _judged(test: OperatorTest, runner: BackendRunner, label: str, options: Mapping[str, Any]) -> Cell:
    start = time.monotonic()
    try:
        graph = GraphAnalysis(load(test.model))
    except ModelError as error:
        return Cell(test.name, label, "error", str(error), operator=test.operator)
    feeds = dict(zip(map(name_of, real_inputs(graph.model.graph)), test.inputs, strict=False))
    stored = Sample(
        test.name, Case(graph.model, feeds, named(graph.model, test.outputs), graph.random_outputs)
    )
    tolerance = _TestTolerance(options.get("rtol"), options.get("atol"), stated=(test.rtol, test.atol))
    side = Side(graph, runner)  # The expected outputs are stored, so no reference is run.
    comparison = compare(side, side, [stored], Policy(tolerance, random="skipped"))
    failure = comparison.outcomes[0].failure
    message = shorten(without_paths(failure.message), 400) if failure else comparison.doubt
    faults = (CellFault(failure.kind, (test.operator,), (), message),) if failure else ()
    return Cell(
        test.name, label, comparison.verdict, message, faults, time.monotonic() - start, test.operator
    )
