"""Metrics and the default criterion, on outputs that are ruined in one way each, and on their sound twins."""

import math
import sys

import numpy as np
import pytest

import bringup as library
from bringup.precision.criterion import QUANTISED
from bringup.values.metrics import BUILT_IN, open_metric, pooled
from tests.precision.models import normal
from tests.support.models import chain


def passes(expected, actual, metric=QUANTISED):
    feeds = {"x": normal(len(next(iter(expected[0].values()))), 7)}
    pairs = zip(expected, actual, strict=True)
    return metric.shortfall([metric.read(want, have, feeds) for want, have in pairs]) is None


def data(*shape, count=20):
    return [{"y": normal(*shape, seed=seed)} for seed in range(count)]


def changed(samples, change, only=None):
    return [{**one, "y": change(one["y"])} if only in (None, at) else one for at, one in enumerate(samples)]


def rounded(samples):
    return changed(samples, lambda y: np.round(32 * y) / 32)


RUINS = {"zeros": np.zeros_like, "sign": np.negative, "NaN": lambda y: y * np.nan}


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (1, 10), (4, 100), (1, 3, 8, 8), (1, 6, 16)])
def test_a_sound_model_passes(shape):
    assert passes(data(*shape, count=200), rounded(data(*shape, count=200)))


@pytest.mark.parametrize("ruin", RUINS)
@pytest.mark.parametrize("count", [20, 200])
@pytest.mark.parametrize("width", [2, 10])
def test_any_one_ruined_sample_or_row_fails(ruin, count, width):
    expected = data(1, width, count=count)
    for at in range(0, count, count // 5):
        actual = changed(rounded(expected), RUINS[ruin], at)
        assert not passes(expected, actual)
        assert not passes(
            *([{"y": np.concatenate([one["y"] for one in side])}] for side in (expected, actual))
        )


def test_a_loud_sample_hides_no_quiet_ones():
    expected = changed(data(1, 10), lambda y: 1e4 * y, 0)
    actual = [expected[0], *changed(expected[1:], np.zeros_like)]
    assert not passes(expected, actual, open_metric("sqnr", 3))


@pytest.mark.parametrize("name", BUILT_IN)
def test_blank_samples_lift_no_score(name):
    metric = open_metric(name, None)
    wrong = [metric.read(one, {"y": -one["y"]}, {"x": normal(1, 4)}) for one in data(1, 10, count=3)]
    zeros = {"y": np.zeros((1, 10), np.float32)}
    bias = {"y": normal(1, 10)}
    silent = metric.read(zeros, zeros, {"x": normal(1, 4)})
    black = metric.read(bias, bias, {"x": np.zeros((1, 4), np.float32)})
    assert pooled([*wrong, *[silent, black] * 50]) == pooled(wrong)


def test_sqnr_is_pooled_as_powers():
    metric = open_metric("sqnr", None)
    ones = {"y": np.ones(4, np.float32)}
    readings = [metric.read(ones, {"y": ones["y"] * (1 + error)}, {}) for error in (0, 0.1)]
    assert pooled(readings) == pytest.approx(-10 * math.log10(0.01 / 2))


@pytest.mark.parametrize("metric", [QUANTISED, open_metric("sqnr", 14), open_metric("cosine", 0.9)])
@pytest.mark.parametrize("mask", [-np.inf, -3e38, -1e9, -65504, -1e4, -100, 1e9])
@pytest.mark.parametrize("masked", [1, 14])
def test_a_mask_hides_nothing(metric, mask, masked):
    def with_mask(samples):
        return changed(samples, lambda y: y + np.float32([mask] * masked + [0] * (16 - masked)))

    expected = data(2, 16)
    assert passes(with_mask(expected), with_mask(rounded(expected)), metric)
    assert not passes(with_mask(expected), with_mask(changed(expected, np.zeros_like)), metric)
    assert not passes(with_mask(expected), expected, metric)


def test_coordinates_hide_no_scores():
    boxes = np.float32(np.random.default_rng(0).uniform(0, 640, (1, 4, 500)))
    expected = {"y": np.concatenate([boxes, np.abs(normal(1, 20, 500)) / 4], 1)}
    assert not passes([expected], [{"y": np.round(expected["y"] / 2.5) * 2.5}])
    assert passes([expected], rounded([expected]))


@pytest.mark.parametrize(
    "other", [np.int64([[900, 901]]), np.bool_([[1, 1]]), np.uint8([[9, 9]]), normal(1, 2) / 1e6]
)
@pytest.mark.parametrize("metric", [QUANTISED, open_metric("cosine", 0.9)])
def test_every_output_counts(other, metric):
    expected = [{**one, "other": other} for one in data(1, 10)]
    wrong = other + 1 if other.dtype == np.int64 else np.zeros_like(other)
    assert passes(expected, rounded(expected), metric)
    assert not passes(expected, [{**one, "other": wrong} for one in expected], metric)


@pytest.mark.parametrize(("token", "value", "is_sound"), [(3, 9, True), (3, np.nan, False), (2, 9, False)])
def test_padding_need_only_be_finite(token, value, is_sound):
    want = normal(1, 4, 8)
    have = want.copy()
    have[0, token] = value
    reading = QUANTISED.read({"y": want}, {"y": have}, {"attention_mask": np.int64([[1, 1, 1, 0]])})
    assert (QUANTISED.shortfall([reading]) is None) == is_sound


def test_a_map_of_only_background_fails():
    labels = np.zeros((1, 50, 50), np.int64)
    labels[0, :5, :5] = 3
    assert not passes([{"y": labels}], [{"y": 0 * labels}])


@pytest.mark.parametrize(
    ("expected", "ruin"),
    [
        (data(1, 1000), lambda y: np.where(np.arange(1000) == 0, np.float32(4), y)),
        (changed(data(1, 10), lambda y: y - 100), lambda y: 0.1 * y - 90),
        (changed(data(1, 1), lambda y: 0.5 + y / 20), lambda y: 0 * y + 0.5),
        (changed(data(1, 64), lambda y: y / 8 + normal(64, seed=99)), lambda y: 0 * y + normal(64, seed=99)),
    ],
    ids=["always class 0", "a shared level", "one score", "a constant embedding"],
)
def test_a_ruin_with_a_high_sqnr_fails(expected, ruin):
    assert passes(expected, changed(expected, ruin), open_metric("sqnr", 14))
    assert not passes(expected, changed(expected, ruin))
    assert passes(expected, changed(expected, lambda y: np.round(256 * y) / 256))


def test_a_label_may_tip_over_with_its_scores_and_not_without():
    expected = [{"y": np.float32([[1, 0.99, -1]]), "label": np.int64([0])}]
    assert passes(expected, [{"y": np.float32([[0.99, 1, -1]]), "label": np.int64([1])}])
    assert not passes(expected, [{**expected[0], "label": np.int64([1])}])


@pytest.mark.parametrize(
    ("given", "shape", "axis"),
    [
        ((4, 9), (4, 10), 1),
        ((1, 3, 9, 9), (1, 10, 1, 1), 1),
        ((1, 3, 32, 48), (1, 21, 8, 12), 1),
        ((1, 32, 48, 3), (1, 8, 12, 21), 3),
        ((1, 3, 8, 8), (1, 3, 8, 8), 1),
        ((2, 30), (2, 30, 9), 2),
        ((2, 5, 30), (2, 9, 30), 1),
    ],
)
def test_top1_finds_the_classes(given, shape, axis):
    want = normal(*shape)
    have = want + normal(*shape, seed=1) / 2
    score = BUILT_IN["top1"]({"y": want}, {"y": have}, {"x": normal(*given)})
    assert score == np.mean(want.argmax(axis) == have.argmax(axis))


@pytest.mark.parametrize(
    ("given", "shape"), [((8, 4), (8, 1)), ((8, 4), (8,)), ((1, 3, 4, 4), (1, 1, 4, 4)), ((2, 6), (2, 6, 1))]
)
def test_top1_of_a_single_score_is_its_side(given, shape):
    logits = normal(*shape)
    for want, have, score in [(logits, 2 * logits, 1), (logits, -logits, 0)]:
        for form in (lambda y: y, lambda y: 1 / (1 + np.exp(-y))):
            assert BUILT_IN["top1"]({"y": form(want)}, {"y": form(have)}, {"x": normal(*given)}) == score


def test_top1_refuses_where_nothing_tells_the_classes():
    outputs = {"y": normal(1, 3, 5, 7)}
    with pytest.raises(library.UsageError, match="cannot tell which axis"):
        BUILT_IN["top1"](outputs, outputs, {"x": normal(1, 4)})


@pytest.mark.parametrize(
    "metric", [lambda *_: sys.exit(), lambda *_: None, lambda *_: "1", lambda *_: [1, 1]]
)
def test_a_metric_that_gives_no_number_is_refused(metric):
    with pytest.raises(library.UsageError, match="The metric"):
        library.compare(chain("Neg"), chain("Neg"), metric=metric, at_least=0)


@pytest.mark.parametrize("threshold", [{}, {"at_least": 0}])
def test_a_metric_that_gives_nan_is_no_pass(threshold):
    assert (
        library.compare(chain("Neg"), chain("Neg"), metric=lambda *_: math.nan, **threshold).verdict != "pass"
    )


def test_an_infinite_score_makes_up_for_no_other():
    scores = iter([math.inf, 3.0])
    metric = open_metric(lambda *_: next(scores), 30)
    assert pooled([metric.read({}, {}, {}), metric.read({}, {}, {})]) == 3
