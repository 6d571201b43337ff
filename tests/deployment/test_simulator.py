import numpy as np
import pytest

import bringup as library
from bringup.backends.registry import resolve
from bringup.deployment.split import Split
from bringup.frame.wiring import open_backend
from bringup.targets.formats import round_to
from bringup.targets.numbers import AdaptivFloat, FixedPoint, Float16, Int8
from tests.deployment.common import random, reference, with_weights
from tests.support.command import bringup
from tests.support.models import chain, saved
from tests.support.real_models import exported

# Each row: a format, values, what its definition makes of them, and how many saturate and vanish.
WORKED = [
    (
        FixedPoint(2, 6),
        [0.3, -0.3, 1.99, 2, -2, -2.5, 1 / 128, 3 / 128],
        [19, -19, 127, 127, -128, -128, 0, 2],
        64,
        2,
        1,
    ),
    (FixedPoint(9, 7), [300, 0.003, 0.004, np.inf], [32767, 0, 1, 32767], 128, 2, 1),
    # The largest is in [2, 4), so the bias is 1 - 7: the range is 17/1024 to 31/8.
    (
        AdaptivFloat(8, 3),
        [3.99, 1.1, -0.3, 0.009, 0.008, 1 / 64, 0],
        [3968, 1152, -304, 17, 0, 17, 0],
        1024,
        1,
        1,
    ),
    (Int8(), [254, -100.9, 0.9, 3, 5, 0], [254, -100, 0, 4, 4, 0], 1, 0, 1),
    (Float16(), [2049, 2051, 65519, 65520, 2.0**-26], [2048, 2052, 65504, np.inf, 0], 1, 1, 1),
]
HALF = """format = 1
name = "half"
[numbers]
weights = { kind = "float16" }
activations = { kind = "float16" }
[[pattern]]
op = "MatMul"
"""
CONVS = """g (float[1,2,6,6] x) => (float[1,2,6,6] y) {
    [first] a = Conv(x, u) b = Tanh(a) [second] c = Conv(b, v) d = Tanh(c) [third] y = Conv(d, u) }"""
MILD = np.float32([[0.7, -0.4], [0.3, 0.9]]).reshape(2, 2, 1, 1)


@pytest.mark.parametrize(("kind", "given", "steps", "unit", "saturated", "vanished"), WORKED)
def test_formats_follow_their_definitions(kind, given, steps, unit, saturated, vanished):
    made = round_to(kind, np.float32(given))
    np.testing.assert_array_equal(made.values, np.float32(steps) / unit, strict=True)
    assert (made.saturated, made.vanished) == (saturated, vanished)


@pytest.mark.parametrize(("bits", "exponent"), [(8, 3), (6, 2), (5, 4)])
def test_adaptivfloat_gives_the_nearest_of_its_numbers(bits, exponent):
    values, m = random(2000).astype(np.float64) ** 3, bits - 1 - exponent
    bias = np.floor(np.log2(np.abs(values).max())) - (2**exponent - 1)
    codes = np.array([2 ** (bias + e) * (1 + f / 2**m) for e in range(2**exponent) for f in range(2**m)])
    codes[0] = 0
    nearest = codes[np.abs(np.abs(values)[:, None] - codes).argmin(1)] * np.sign(values)
    np.testing.assert_array_equal(round_to(AdaptivFloat(bits, exponent), values).values, nearest)


@pytest.mark.parametrize("kind", [row[0] for row in WORKED])
def test_zeros_scalars_and_nan_pass(kind):
    for array in (np.zeros(3, np.float32), np.array(0, np.float32), np.float32([np.nan, 0])):
        made = round_to(kind, array)
        np.testing.assert_array_equal(made.values, array, strict=True)
        assert (made.saturated, made.vanished) == (0, 0)


def test_a_convolution_is_what_integers_would_give():
    model = with_weights("g (float[1,2,6,6] x) => (float[1,2,6,6] y) { y = Conv(x, u) }", u=MILD)
    x = random(1, 2, 6, 6)
    sums = np.einsum("oi,nihw->nohw", np.rint(MILD[..., 0, 0] * 64).astype(int), np.rint(x * 128).astype(int))
    actual = library.run(model, "sim:target=hlscnn", inputs={"x": x}).outputs["y"]
    np.testing.assert_array_equal(actual, np.rint(sums / 64) / 128)


def test_the_report_and_diagnose_point_to_the_saturating_layer(tmp_path):
    model = saved(with_weights(CONVS, u=MILD, v=MILD * np.float32([1, 8]).reshape(2, 1, 1, 1)), tmp_path)
    parts = library.offload(model, "hlscnn", tmp_path / "parts.onnx").output
    report = library.run(parts, "sim:target=hlscnn").simulation
    assert [(one.nodes, one.saturated) for one in report.invocations] == [
        (("first",), 0),
        (("second",), 0.5),
        (("third",), 0),
    ]
    first, second, third = report.invocations
    assert report.worst == 1 and max(first.error, third.error) < 0.03 < min(second.error, third.total_error)
    done = bringup("run", model, "-b", "sim:target=hlscnn", "-o", tmp_path / "out.npz", env={"COLUMNS": "80"})
    assert "Most harmful: #1, second" in done.out and "7.2 in fixed<2,6>: 50.0% saturated" in done.out
    (fault,) = library.diagnose(model, "sim:target=hlscnn", tmp_path / "out").faults
    assert fault.nodes == ("second",)


@pytest.mark.parametrize("target", ["hlscnn", "flexasr", "vta"])
def test_mere_rounding_is_drift(target, tmp_path):
    model = with_weights(CONVS, u=MILD, v=MILD.transpose(1, 0, 2, 3).copy())
    assert library.diagnose(model, f"sim:target={target}", tmp_path).verdict == "drift"


def test_a_layer_that_overflows_float16_can_stay_in_float32(tmp_path):
    (tmp_path / "half.toml").write_text(HALF)
    model = with_weights(
        """g (float[2,4] x) => (float[2,4] y) <float k = {1e-6}> {
            [mild] a = MatMul(x, u) [large] b = MatMul(a, v) c = Mul(b, k) [last] y = MatMul(c, u) }""",
        u=random(4, 4),
        v=np.abs(random(4, 4)) * 2e4,
    )
    sim, feeds = open_backend(f"sim:target={tmp_path}/half.toml"), {"x": random(2, 4, scale=4)}
    report = library.run(model, sim, inputs=feeds).simulation
    assert report.invocations[report.worst].nodes == ("large",)
    kept = library.run(model, Split(sim, nodes={"large": resolve("reference")}), inputs=feeds)
    np.testing.assert_allclose(kept.outputs["y"], reference(model, feeds)["y"], rtol=0.02, atol=1e-3)


@pytest.mark.toolchain
@pytest.mark.parametrize(("target", "invocations"), [("hlscnn", 20), ("flexasr", 21), ("vta", 42)])
def test_resnet_runs_on_each_research_target(target, invocations):
    with library.Session(exported("resnet18"), f"sim:target={target}") as session:
        report = session.report(random(1, 3, 224, 224))
    assert len(report.invocations) == invocations
    assert all(0 < one.error < 1 for one in report.invocations)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("sim", "needs a target"),
        ("sim:target=nnapi", "no number format"),
        ("sim:target=vtaa", "Did you mean"),
    ],
)
def test_a_simulator_needs_a_target_with_formats(spec, cause):
    with pytest.raises(library.BringupError, match=cause):
        library.run(chain("Relu"), spec)
