import numpy as np
import onnx
import pytest

import bringup as library
from bringup.errors import OutOfTimeError
from bringup.precision.ladder import RemedyStep, cheapest
from bringup.search.ranking import measure_effects
from tests.precision.models import (
    cnn,
    cosine,
    dynamically_quantised,
    encoder,
    halved,
    images,
    norm_model,
    normal,
    on_onnxruntime,
    quantised,
    sentences,
    with_weights,
)
from tests.support.command import bringup

METRIC = """import numpy as np
def real_tokens(expected, actual, feeds):
    a, b = (y["y"] * feeds["attention_mask"][..., None] for y in (expected, actual))
    return (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b)
"""


def chosen(result):
    return next(one for one in result.tradeoffs if one.is_chosen)


def test_the_command_mends_a_masked_range_and_keeps_every_product_in_int8(tmp_path):
    quantised(encoder(), [sentences(0)], tmp_path)
    (tmp_path / "metric.py").write_text(METRIC)
    (tmp_path / "data").mkdir()
    for seed in range(12):
        np.savez(tmp_path / "data" / f"{seed}.npz", **sentences(seed))
    goal = ["--metric", "metric.py:real_tokens", "--at-least", "0.99"]
    done = bringup(
        "repair", "int8.onnx", "--original", "float.onnx", *goal, "--inputs", "data", "--json", cwd=tmp_path
    )
    report, unseen = done.json, sentences(99)
    assert (done.status, report["verdict"], report["proof"]["fresh"]) == (0, "repaired", 6)
    assert [change["nodes"] for change in report["rewrites"]] == [["masked"]]
    assert [one["low_precision_share"] for one in report["tradeoffs"] if one["is_chosen"]] == [1]
    onnx.checker.check_model(report["result"], full_check=True)
    assert (
        cosine(on_onnxruntime(encoder(), unseen), on_onnxruntime(report["result"], unseen, optimised=True))
        > 0.99
    )


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_weights_per_channel_come_before_any_kernel_in_float(form, tmp_path):
    from onnxruntime.quantization import QuantFormat

    model, unseen = cnn(spread=100), images(9)
    changed = quantised(model, [images(0, 64)], tmp_path, quant_format=QuantFormat[form])
    result = library.repair(
        changed, output=tmp_path, original=model, metric="sqnr", at_least=32, inputs=images(1, 16)
    )
    assert (
        library.Change("per-channel-weights", ("conv2",)) in result.rewrites
        and chosen(result).low_precision_share == 1
    )
    expected, actual = on_onnxruntime(model, unseen), on_onnxruntime(result.result, unseen, optimised=True)
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_a_strict_goal_takes_16_bits_in_a_standard_model(tmp_path):
    text = "g (float[N,16] x) => (float[N,16] y) { [first] a = MatMul(x, u) [second] y = MatMul(a, v) }"
    model = with_weights(text, u=np.eye(16, dtype=np.float32), v=np.sign(normal(16, 16)))  # Exact in int8.
    changed = quantised(model, [{"x": normal(256, 16)}], tmp_path)
    result = library.repair(
        changed, output=tmp_path, original=model, metric="sqnr", at_least=60, inputs={"x": normal(16, 16)}
    )
    repaired = onnx.load(result.result)
    assert {change.rule for change in result.rewrites} == {"16-bit-activations", "drop-quantiser"}
    assert [(entry.domain, entry.version) for entry in repaired.opset_import] == [("", 21)]
    onnx.checker.check_model(repaired, full_check=True)


def test_a_dynamic_model_gives_back_one_kernel_and_lists_it_for_the_quantiser(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    text = """g (float[N,64] x) => (float[N,64] y) {
        [first] a = MatMul(x, u) b = Add(a, s) [second] y = MatMul(b, v) }"""
    v = normal(64, 64, seed=1) * np.float32([0] + [1] * 63)[:, None]
    model, feeds = (
        with_weights(text, u=normal(64, 64), v=v, s=np.float32([9000] + [0] * 63)),
        {"x": normal(8, 64)},
    )
    changed = dynamically_quantised(model, tmp_path)
    result = library.repair(
        changed, "reference", tmp_path, original=model, metric="cosine", at_least=0.99, inputs=feeds
    )
    assert (result.nodes_to_exclude, chosen(result).low_precision_share) == (("second",), 0.5)
    assert [node.op_type for node in onnx.load(result.result).graph.node].count("MatMulInteger") == 1
    quantize_dynamic(
        tmp_path / "float.onnx", tmp_path / "again.onnx", nodes_to_exclude=list(result.nodes_to_exclude)
    )
    assert cosine(on_onnxruntime(model, feeds), on_onnxruntime(tmp_path / "again.onnx", feeds)) > 0.99


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_what_overflows_float16_goes_back_to_float32_and_the_products_do_not(keep_io_types, tmp_path):
    model, x = norm_model(), normal(4, 16, seed=5)
    changed = halved(model, keep_io_types=keep_io_types)
    result = library.repair(
        changed,
        output=tmp_path,
        original=model,
        metric="cosine",
        at_least=0.9999,
        inputs={"x": normal(8, 16)},
    )
    assert {"square", "mean", "root"} <= set(result.node_block_list) <= {"square", "mean", "root", "divide"}
    actual = on_onnxruntime(result.result, {"x": x if keep_io_types else x.astype(np.float16)})
    assert cosine(on_onnxruntime(model, {"x": x}), actual) > 0.9999


def test_a_model_that_meets_the_metric_is_unchanged(tmp_path):
    result = library.repair(halved(cnn()), output=tmp_path, original=cnn(), metric="cosine", at_least=0.99)
    assert (result.verdict, result.rewrites) == ("unchanged", ())


def test_a_metric_that_the_original_misses_fails_and_writes_no_model(tmp_path):
    result = library.repair(
        halved(cnn()), output=tmp_path, original=cnn(), metric=lambda *_: 0.5, at_least=0.9, inputs=images(0)
    )
    assert (result.verdict, result.result, list(tmp_path.glob("*.onnx"))) == ("failed", None, [])


@pytest.mark.parametrize("form", ["int8", "float16"])
def test_with_no_goal_the_result_meets_the_criterion_of_compare(form, tmp_path):
    if form == "int8":
        model, changed, feeds = encoder(), quantised(encoder(), [sentences(0)], tmp_path), sentences(1)
    else:
        model, changed, feeds = norm_model(), halved(norm_model()), {"x": normal(8, 16)}
    result = library.repair(changed, output=tmp_path / "out", original=model, inputs=feeds)
    assert (result.verdict, chosen(result).low_precision_share > 0) == ("repaired", True)
    assert library.compare(model, result.result, inputs=feeds).verdict == "pass"


def test_later_steps_are_searched_and_proved(tmp_path):
    text = "g (float[1,8] x, float[1,8] old) => (float[1,8] y, float[1,8] new) { new = Add(old, x) NODES }"
    grid = {"s": np.asarray(np.float32(0.01)), "z": np.asarray(np.int8(0))}
    rounding = "q = QuantizeLinear(new, s, z) d = DequantizeLinear(q, s, z) y = Neg(d)"
    model = with_weights(text.replace("NODES", "y = Neg(new)"))
    changed = with_weights(text.replace("NODES", rounding), **grid)
    inputs = [{"x": np.tanh(normal(1, 8, seed=seed))} for seed in range(4)]
    options = {"inputs": inputs, "steps": 12, "feed": {"new": "old"}, "metric": "sqnr", "at_least": 25}
    result = library.repair(changed, output=tmp_path, original=model, **options)
    assert library.compare(model, result.result, **options).verdict == "pass"


@pytest.mark.parametrize("criterion", [{}, {"metric": "sqnr", "at_least": 25}])
def test_a_state_that_rounding_keeps_from_decaying_fails_though_each_step_is_right(criterion, tmp_path):
    text = "g (float[1,8] old) => (float[1,8] y, float[1,8] new) { less = Mul(old, k) NODES y = Neg(new) }"
    decay = {"k": np.asarray(np.float32(0.985))}
    grid = {"s": np.asarray(np.float32(0.04)), "z": np.asarray(np.int8(0))}
    rounding = "q = QuantizeLinear(less, s, z) new = DequantizeLinear(q, s, z)"
    model = with_weights(text.replace("NODES", "new = Identity(less)"), **decay)
    changed = with_weights(text.replace("NODES", rounding), **decay, **grid)
    inputs = [{"old": np.linspace(-1, 1.2, 8, dtype=np.float32)[None] * gain} for gain in (1, -1)]
    options = {"inputs": inputs, "feed": {"new": "old"}, **criterion}
    assert library.compare(model, changed, steps=2, **options)
    assert library.compare(model, changed, steps=60, **options).verdict == "fail"
    result = library.repair(changed, output=tmp_path, original=model, steps=60, **options)
    assert result.verdict == "repaired"
    assert library.compare(model, result.result, steps=60, **options)


@pytest.mark.parametrize("first", ["[first] a = Gemm", "a = MatMul"])
def test_nodes_to_exclude_suit_the_dynamic_quantiser(first, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    u, x = normal(32, 32, scale=0.2), normal(32, 32, seed=1)
    x[:, 0] *= 60
    u[0] *= 0.01
    text = f"g (float[N,32] x) => (float[N,32] y) {{ {first}(x, u) t = Tanh(a) [second] y = MatMul(t, v) }}"
    model = with_weights(text, u=u, v=normal(32, 32, seed=2, scale=0.2))
    goal = {"inputs": {"x": x}, "metric": "sqnr", "at_least": 30}
    changed = dynamically_quantised(model, tmp_path)
    result = library.repair(changed, output=tmp_path / "out", original=model, **goal)
    assert any("bringup convert" in note for note in result.notes) == ("[" not in first)
    library.convert(model, tmp_path / "named.onnx")
    quantize_dynamic(
        tmp_path / "named.onnx", tmp_path / "again.onnx", nodes_to_exclude=result.nodes_to_exclude
    )
    assert library.compare(model, tmp_path / "again.onnx", **goal).verdict == "pass"


def test_the_cheapest_steps_are_free_ones_first_and_none_that_is_spare():
    steps = [
        RemedyStep("large", 5, 0.5),
        RemedyStep("small", 2, 0.1),
        RemedyStep("free", 1, 0),
        RemedyStep("useless", 0, 0),
    ]
    for goal, wanted in (
        (1, ["free"]),
        (3, ["free", "small"]),
        (5, ["large"]),
        (8, ["free", "small", "large"]),
    ):
        found = cheapest(steps, lambda some, goal=goal: sum(step.gain for step in some) >= goal)
        assert [step.remedy for step in found] == wanted


def test_with_few_runs_the_worst_changes_are_still_measured_alone():
    harms, runs = {137: 1.0, 700: 0.5}, []

    def measure(groups):
        runs.extend(groups)
        return [sum(harms.get(number, 1e-6) for number in group) for group in groups]

    *_, found = measure_effects(1000, measure, float, 40)
    assert (found[range(137, 138)], found[range(700, 701)]) == (1.0, 0.5) and len(runs) <= 40
    assert sorted(number for group in found for number in group) == list(range(1000))


def test_when_time_runs_out_the_best_model_so_far_is_kept_apart(tmp_path):
    changed = quantised(encoder(), [sentences(0)], tmp_path)

    def run_out(progress):
        if progress.stage == "Proving":
            raise OutOfTimeError("The budget is spent.")

    goal = {"metric": "cosine", "at_least": 0.99, "inputs": sentences(0)}
    result = library.repair(changed, output=tmp_path, original=encoder(), on_progress=run_out, **goal)
    assert (result.verdict, result.result, result.finished) == ("failed", None, False)
    unseen = sentences(3)
    assert (
        cosine(on_onnxruntime(encoder(), unseen), on_onnxruntime(tmp_path / "unproved.onnx", unseen)) > 0.99
    )
