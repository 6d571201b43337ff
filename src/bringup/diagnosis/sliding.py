"""Keeping a case whose values change from sliding on to a failure of another cause."""

from collections.abc import Callable

import numpy as np

from bringup.comparison.oracle import Oracle
from bringup.diagnosis.unspecified import left_open_by_operands
from bringup.values.arrays import flatten, is_float
from bringup.values.case import Case


def as_plain_as(oracle: Oracle, first: Case) -> Callable[[Case], bool]:
    """Return a test that a changed case has nothing odd about it that the `first` had not."""
    was_ordinary = _is_ordinary(first)
    was_specified = not left_open_by_operands(oracle, first)

    def is_as_plain(case: Case) -> bool:
        if was_ordinary and not _is_ordinary(case):
            return False
        return not (was_specified and left_open_by_operands(oracle, case))  # Simple values tend to repeat.

    return is_as_plain


def _is_ordinary(case: Case) -> bool:
    """NaNs and empty tensors have faults of their own."""
    arrays = flatten(case.expected).values()
    return all(array.size and (not is_float(array.dtype) or np.isfinite(array).all()) for array in arrays)
