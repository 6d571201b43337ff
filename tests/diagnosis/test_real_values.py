"""A bug report holds the user's weights and samples only if its fault needs them, and then says so."""

import sys
import time

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bringup
from bringup.values.made_up import made_up_like
from tests.support import planted, planted_fx
from tests.support.models import chain, text_model

pytestmark = pytest.mark.toolchain

SECRET = np.float32([0.47111, -61.523, 178.257, 3.14907])
NUMBERS = ", ".join(map(str, SECRET))
WARNING = "holds real weights or data"


def leaks(folder, secret=SECRET):
    """Return the files that hold one of the numbers, as bytes or as text."""
    marks = [mark for number in secret for mark in (number.tobytes(), str(number)[:6].encode())]
    contents = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    for name in ("inputs.npz", "expected.npz"):
        contents[name] = b"".join(array.tobytes() for array in np.load(folder / name).values())
    return [name for name, data in contents.items() if any(mark in data for mark in marks)]


def rejects(operator):
    def run(path, feeds):
        if any(node.op_type == operator for node in onnx.load(path).graph.node):
            raise RuntimeError("The compiler's tiling pass failed")
        return planted.healthy(path, feeds)

    return run


HIDING_PLACES = {
    "If": f"""g (float[4] x, bool c) => (float[4] y) {{ y = If(c) <
        then_branch = t () => (float[4] p) <float[4] w = {{{NUMBERS}}}> {{ p = Mul(x, w) }},
        else_branch = e () => (float[4] q) {{ q = Constant<value_floats = [{NUMBERS}]>() }}> }}""",
    "F": f"""g (float[4] x) => (float[4] y) {{ y = own.F(x) }}
        <domain: "own", opset_import: ["" : 17]>
        F (i) => (o) {{ w = Constant<value = float[4] {{{NUMBERS}}}>() o = Mul(i, w) }}""",
    "LinearRegressor": f"""g (float[1,4] x) => (float[1,1] y)
        {{ y = ai.onnx.ml.LinearRegressor<coefficients = [{NUMBERS}]>(x) }}""",
    "PRelu": f"g (float[4] x) => (float[4] y) <float[1] slope = {{{SECRET[0]!s}}}> {{ y = PRelu(x, slope) }}",
    "ConcatFromSequence": "g (seq(float[4]) x) => (float[?] y) { y = ConcatFromSequence<axis = 0>(x) }",
}


@pytest.mark.parametrize("operator", HIDING_PLACES)
def test_values_are_made_up_wherever_a_model_keeps_them(tmp_path, operator):
    header = '<ir_version: 10, opset_import: ["" : 17, "own" : 1, "ai.onnx.ml" : 3]>'
    model = onnx.parser.parse_model(header + HIDING_PLACES[operator])
    x = {"LinearRegressor": SECRET[None], "ConcatFromSequence": [SECRET, SECRET]}.get(operator, SECRET)
    inputs = {"x": x, "c": np.array(True)} if operator == "If" else {"x": x}
    (fault,) = bringup.diagnose(model, rejects(operator), tmp_path, inputs=inputs).faults
    assert leaks(fault.reproducer) == []
    assert WARNING not in (issue := (fault.reproducer / "issue.md").read_text()) and "are made up" in issue


def test_the_log_of_a_crash_is_that_of_the_made_up_values(tmp_path):
    def prints_and_aborts(path, feeds):
        print("Read", *feeds.values(), file=sys.stderr, flush=True)
        return planted.aborts_on_tanh(path, feeds)

    inputs = {"v0": SECRET[[0, 3]]}
    (fault,) = bringup.diagnose(chain("Tanh", shape=[2]), prints_and_aborts, tmp_path, inputs=inputs).faults
    assert "Read [1.]" in (fault.reproducer / "issue.md").read_text() and leaks(fault.reproducer) == []


def test_made_up_indices_are_distinct_if_the_real_ones_were():
    made = made_up_like(np.array([9, 4, 0, 7, 2, 5, 1]), np.random.default_rng(0))
    assert len(set(made)) == 7 and set(made) <= set(range(10))


def test_text_is_made_up(tmp_path):
    model = text_model(
        'g (string[2] x) => (string[3] y) <string[1] w = {"Lovelace"}> { y = Concat<axis = 0>(x, w) }'
    )
    inputs = {"x": np.array(["Ada", "Byron"])}
    (fault,) = bringup.diagnose(model, rejects("Concat"), tmp_path, inputs=inputs).faults
    files = [(fault.reproducer / name).read_bytes() for name in ("issue.md", "model.onnx")]
    assert not any(word in data for word in (b"Lovelace", b"Byron") for data in files)
    assert "Byron" not in np.load(fault.reproducer / "inputs.npz")["x"]


def test_small_whole_numbers_are_data_too(tmp_path):
    weight = np.random.default_rng(0).integers(-8, 8, (40,)).astype(np.float32)
    model = text_model("g (float[40] x) => (float[40] y) { y = Mul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))

    def needs_the_size(path, feeds):
        return rejects("Mul" * (next(iter(feeds.values())).size == 40))(path, feeds)

    (fault,) = bringup.diagnose(model, needs_the_size, tmp_path, inputs={"x": weight[::-1].copy()}).faults
    (written,) = onnx.load(fault.reproducer / "model.onnx").graph.initializer
    assert (numpy_helper.to_array(written) != weight).mean() > 0.5
    assert (np.load(fault.reproducer / "inputs.npz")["x"] != weight[::-1]).mean() > 0.5


def test_only_the_array_that_the_fault_needs_stays_and_the_report_says_so(tmp_path):
    weight = np.float32([7.31993, 2.11807, 9.40213, 5.00761])
    model = text_model("g (float[4] x) => (float[4] y) { y = Mul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))

    def trips_on_one_number(path, feeds):
        return rejects("Mul" * any(SECRET[1] in array for array in feeds.values()))(path, feeds)

    (fault,) = bringup.diagnose(model, trips_on_one_number, tmp_path, inputs={"x": SECRET}).faults
    issue = (fault.reproducer / "issue.md").read_text()
    assert f"{WARNING}**, in `x`," in issue and "are made up" not in issue
    assert "inputs.npz" in leaks(fault.reproducer) and leaks(fault.reproducer, weight) == []


def test_an_unfinished_part_is_no_bug_report(tmp_path):
    def fails_only_when_wide(path, feeds):
        return rejects("Neg" * (len(onnx.load(path).graph.node) > 34))(path, feeds)

    part = bringup.diagnose(chain(*["Neg"] * 36), fails_only_when_wide, tmp_path).unfinished
    assert (part.reproducer / "model.onnx").exists() and not (part.reproducer / "issue.md").exists()


@pytest.mark.parametrize("needs_the_sample", [False, True])
def test_a_slow_layer_keeps_only_the_values_that_make_it_slow(tmp_path, needs_the_sample):
    weight = np.float32([7.31993, 2.11807, 9.40213, 5.00761])
    model = text_model("g (float[4] x) => (float[4] y) { y = Div(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))

    def slow(path, feeds):
        if onnx.load(path).graph.node[0].op_type == "Div" and (
            not needs_the_sample or SECRET[1] in feeds["x"]
        ):
            time.sleep(0.05)
        return planted.healthy(path, feeds)

    folder = bringup.profile(model, slow, tmp_path, inputs={"x": SECRET}).slowest.reproducer
    assert leaks(folder, weight) == []
    assert bool(leaks(folder)) == (WARNING in (folder / "issue.md").read_text()) == needs_the_sample


@pytest.mark.toolchain
def test_the_weights_of_a_called_module_are_made_up(tmp_path):
    import torch

    layer = torch.nn.Conv2d(128, 256, 3)
    layer.bias.data[:4] = torch.from_numpy(SECRET)
    module = torch.fx.symbolic_trace(torch.nn.Sequential(layer))
    model = module, (torch.randn(1, 128, 3, 3),)
    (fault,) = bringup.diagnose(model, planted_fx.backend("compile_error"), tmp_path).faults
    assert (fault.reproducer / "modules.pt").exists() and leaks(fault.reproducer) == []
    assert layer.bias[0] == SECRET[0]


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_made_up_floats_are_of_the_same_kinds(dtype):
    limits = ml_dtypes.finfo(dtype)
    array = np.array([0, np.nan, limits.max, -1.5, limits.smallest_subnormal * 2] * 20, dtype)
    made = made_up_like(array.reshape(10, 10), np.random.default_rng(0))
    assert (made.dtype, made.shape) == (array.dtype, (10, 10))
    wide = made.astype(np.float64).ravel()
    counts = [
        np.isnan(wide),
        np.isinf(wide),
        wide == 0,
        wide < 0,
        np.abs(wide) < float(limits.smallest_normal),
    ]
    assert [kind.sum() for kind in counts] == [20, 0, 20, 20, 40]


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.uint64, ml_dtypes.int4, ml_dtypes.uint4])
def test_made_up_integers_are_valid_indices_and_owe_nothing_to_the_order(dtype):
    array = np.array([0, 3, 6, 5] * 25, dtype)
    made, of_reversed = (made_up_like(one, np.random.default_rng(0)) for one in (array, array[::-1]))
    assert made.dtype == dtype and set(made.tolist()) <= set(range(7)) and (made == of_reversed).all()
