"""Telling when a fault's inputs are of a kind for which ONNX's specification gives no result."""

import numpy as np

from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.integer_overflow import overflows
from bringup.comparison.oracle import Oracle
from bringup.graph.operators import Trait, has_trait
from bringup.graph.walk import nested_nodes
from bringup.values.arrays import Array, flatten, is_float, largest_finite, limits_of, widen
from bringup.values.case import Case


def left_open(oracle: Oracle, case: Case) -> str:
    """Return what the specification leaves open that this case depends on, or nothing."""
    inputs, outputs = (list(flatten(values).values()) for values in (case.feeds, case.expected))
    floats = [a for a in inputs if is_float(a.dtype)]
    integers = [a for a in inputs if a.dtype.kind in "iu"]
    ops = {node.op_type for node in nested_nodes(case.model.graph)}

    def has(trait: Trait) -> bool:
        return any(has_trait(op, trait) for op in ops)

    targets = [array.dtype for array in outputs if array.dtype.kind in "iu"]
    if ops & {"Cast", "CastLike"} and any(not _fits(a, dtype) for a in floats for dtype in targets):
        return "a cast to an integer type that cannot hold the number"
    if has(Trait.ORDERS) and any(np.isnan(array).any() for array in floats):
        return "where NaN stands in the order of numbers"
    if any("uantizeLinear" in op for op in ops) and any(np.isnan(array).any() for array in floats):
        return "how NaN is quantised"
    if ops & {"Div", "Mod"} and targets and any(not array.all() for array in integers[-1:]):
        return "a division of integers by zero"
    if has(Trait.OVERFLOWS) and overflows(oracle.reference, GraphAnalysis(case.model), case.feeds):
        return "integers that overflow"
    is_compound = any(not has_trait(op, Trait.EXACT) and not has_trait(op, Trait.ROUNDS_ONCE) for op in ops)
    if is_compound and any(map(_may_overflow, floats)):
        return "whether a result overflows on the way, inside an operator"
    return ""


def _fits(array: Array, dtype: np.dtype[np.generic]) -> bool:
    info = limits_of(dtype)
    return bool(((widen(array) > info.min - 1) & (widen(array) < info.max + 1)).all())


def _may_overflow(array: Array) -> bool:
    """A sum of two such numbers is past the type's range."""
    return largest_finite(array) > float(limits_of(array.dtype).max) / 2
