"""Long samples, and special values."""

import numpy as np
import pytest

import bringup
from bringup.values.special import special_inputs
from tests.support import lanes
from tests.support.models import text_model


def test_a_long_sample_finds_a_fault_of_size_and_where_it_begins(tmp_path):
    model = text_model("g (float[b,n] x) => (float[b,n] y) { a = Abs(x)  y = Softmax(a) }")
    (fault,) = bringup.diagnose(model, lanes.softmax_past_20, tmp_path).faults
    assert (fault.ops, fault.onset) == (("Softmax",), "from 21 on along axis 1 of 'a'")
    assert bringup.check(model, lanes.softmax_past_20, dims={"n": 5}).verdict == "pass"


def test_a_batch_of_images_is_not_made_long():
    model = text_model("g (float[b,3,8,8] x) => (float[b,3,8,8] y) { y = Abs(x) }")
    assert max(sample.shapes["x"][0] for sample in bringup.check(model, "ort").samples) < 8


def test_each_sample_has_one_kind_and_settings_stay():
    feeds = {"x": np.ones(100, "f2"), "i": np.ones(100, "u1"), "shape": np.int64([4, 25])}
    samples = {one.label: one.feeds for one in special_inputs(feeds, ["x", "i"], 0)}
    assert [label for label, one in samples.items() if np.isnan(one["x"]).any()] == ["NaN"]
    assert {65504, -65504} <= set(samples["the ends of the range"]["x"]) and 255 in samples[
        "the ends of the range"
    ]["i"]
    assert np.signbit(samples["signed zeros"]["x"]).any() and (feeds["x"] == 1).all()
    assert all(one["shape"] is feeds["shape"] for one in samples.values())


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("text", "unspecified"),
    [
        ("g (int64[6] x) => (int64[6] y) <int64 k = {11}> { y = Mod(x, k) }", ""),
        ("g (int32[8] x) => (int32[8] y) <int32 k = {3}> { y = Pow(x, k) }", "integers that overflow"),
    ],
)
def test_real_faults_that_need_special_values(text, unspecified, tmp_path):
    assert bringup.check(text_model(text), "openvino").verdict == "pass"
    (fault,) = bringup.diagnose(text_model(text), "openvino", tmp_path, special_values=True).faults
    assert fault.unspecified == unspecified
    assert ("specification leaves open" in (fault.reproducer / "issue.md").read_text()) == bool(unspecified)


def test_a_model_of_ids_says_that_no_special_value_was_tried():
    model = text_model("g (int64[4] ids) => (float[4] y) <float[3] t = {1, 2, 3}> { y = Gather(t, ids) }")
    assert "No special value" in " ".join(bringup.check(model, "ort", special_values=True).notes)
