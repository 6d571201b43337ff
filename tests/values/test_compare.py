import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bringup.values.compare import Tolerance, compare_values
from bringup.values.noise import explains


def kind(actual, expected, dtype=np.float32, **bounds):
    (found,) = compare_values("y", np.array(actual, dtype), np.array(expected, dtype), Tolerance(**bounds))
    return found.kind


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.floats(-10, 10), st.floats(-0.2, 0.2))
def test_given_tolerances_mean_what_they_mean_to_numpy(expected, error):
    close = np.isclose(expected + error, expected, rtol=1e-2, atol=1e-3)
    assert (kind(expected + error, expected, np.float64, rtol=1e-2, atol=1e-3) is None) == close


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "agrees"),
    [
        ([np.nan, np.inf], [np.nan, np.inf], "float32", True),
        ([np.nan], [1], "float32", False),
        ([1], [np.nan], "float32", False),
        ([-np.inf], [np.inf], "float32", False),
        ([3e38], [np.inf], "float32", False),
        ([2**62 + 1], [2**62], "int64", False),
        ([1.001], [1], "float16", True),
        ([1.001], [1], "float32", False),
        ([1.00001], [1], "float32", True),
        ([1.00001], [1], "float64", False),
        ([2e-9, 4e-9], [1e-9, 2e-9], "float32", False),  # Small tensors are judged by their own scale.
        ([1e6, 1e6, 0.5], [1e6, 1.00001e6, 0.5], "float32", True),
        ([-1e9, -1e9, 0.6], [-1e9, -1e9, 0.5], "float32", False),  # A mask excuses nothing.
    ],
)
def test_default_tolerances(actual, expected, dtype, agrees):
    assert kind(actual, expected, dtype) == (None if agrees else "wrong-value")


@pytest.mark.parametrize("actual", [np.ones((1, 2), np.float32), np.ones(2, np.float64), [np.ones(2)], None])
def test_shapes_and_dtypes_must_be_equal(actual):
    assert compare_values("y", actual, np.ones(2, np.float32), Tolerance())[0].kind == "wrong-shape"


def test_the_worst_element_is_shown():
    (found,) = compare_values(
        "y", np.array([[1.0, 2.1], [9.0, 4.0]]), np.array([[1.0, 2.0], [3.0, 4.0]]), Tolerance()
    )
    assert (found.wrong, found.index, found.expected, found.actual) == (2, (1, 0), 3.0, 9.0)


def test_a_large_tensor_is_compared_in_parts_with_the_same_result():
    expected = np.ones((3, 1 << 18), np.float32)
    actual = expected.copy()
    actual[0, 5], actual[2, 7] = 2, 4
    (found,) = compare_values("y", actual, expected, Tolerance())
    assert (found.wrong, found.index, found.max_error) == (2, (2, 7), 3)
    noisy = np.roll(actual, 1 << 18)  # As far off, at other places.
    assert explains([noisy], actual, expected, Tolerance()) and not explains(
        [expected], actual, expected, Tolerance()
    )
