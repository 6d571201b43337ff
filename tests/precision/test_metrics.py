import math
import weakref

import numpy as np
import pytest

import bringup as library
from bringup.values.metrics import BUILT_IN, open_metric
from tests.support import planted
from tests.support.command import bringup
from tests.support.models import chain, saved, text_model

TWO = "g (float[4] x) => (float[4] good, float[4] bad) { good = Neg(x) bad = Tanh(x) }"


@pytest.mark.parametrize(
    ("name", "expected", "actual", "score"),
    [
        ("cosine", [3, 4], [4, 3], 0.96),
        ("cosine", [0, 0], [0, 0], 1),
        ("cosine", [1, 0], [0, 0], 0),
        ("cosine", [1, 2], [1, np.nan], math.nan),
        ("cosine", [3, 4, -3e38], [4, 3, -65504], 0.96),  # A mask does not swamp the rest,
        ("cosine", [3, 4, -np.inf], [3, 4, 0], math.nan),  # but it must be there.
        ("sqnr", [10, 0], [10, 1], 20),
        ("sqnr", [1, 2], [1, 2], 150),
        ("sqnr", [1, 2], [1, np.inf], -math.inf),
        ("top1", [[1, 2], [2, 1], [1, 1], [0, 1]], [[1, 2], [1, 2], [0, 1], [0, np.nan]], 0.5),
    ],
)
def test_metrics_follow_their_definitions(name, expected, actual, score):
    found = BUILT_IN[name]({"y": np.float32(expected)}, {"y": np.float32(actual)}, {})
    assert found == pytest.approx(score, nan_ok=True)


@pytest.mark.parametrize(
    ("spec", "at_least", "cause"),
    [
        ("cosin", None, "Did you mean 'cosine'"),
        ("Top-1", 95, "at most 1"),
        ("missing.py:f", 1, "a file that exists"),
    ],
)
def test_a_bad_metric_is_explained(spec, at_least, cause):
    with pytest.raises(library.UsageError, match=cause):
        open_metric(spec, at_least)


def test_an_error_in_a_users_metric_names_the_outputs():
    with pytest.raises(library.UsageError, match=r"raised KeyError.*'y'"):
        open_metric(lambda expected, *_: expected["logits"], None).read({"y": np.ones(1)}, {}, {})


def test_the_mean_over_a_data_set_decides(tmp_path):
    def samples():
        return ({"v0": np.full((4, 8), at, np.float32)} for at in range(20))

    def score(expected, actual, feeds):
        return float(feeds["v0"].flat[0])

    results = [
        library.check(chain("Neg"), inputs=samples, metric=score, at_least=least) for least in (9.5, 9.6)
    ]
    assert [(one.verdict, one.metrics, len(one.samples)) for one in results] == [
        ("pass", {"score": 9.5}, 20),
        ("fail", {"score": 9.5}, 20),
    ]


def test_judge_limits_the_outputs_and_says_so(tmp_path):
    model, backend = saved(text_model(TWO), tmp_path), planted.backend("wrong_tanh")
    done = bringup(
        "check", model, "-b", backend, "--judge", "good", "--metric", "cosine", "--at-least", "0.99", "--json"
    )
    assert (done.status, [entry["output"] for entry in done.json["not_compared"]]) == (0, ["bad"])
    assert "Did you mean 'good'" in bringup("check", model, "--judge", "god").err


def test_a_sweep_takes_a_metric_and_it_hides_no_fault(tmp_path):
    backends = [planted.backend("half_precision"), planted.backend("wrong_tanh")]
    model = saved(chain("Sin", "Tanh"), tmp_path)
    result = library.sweep([model], backends, tmp_path / "out", metric="cosine", at_least=-1)
    assert [cell.verdict for cell in result.results] == ["pass", "fault"]
    assert 0.9999 < result.results[0].metrics["cosine"] < 1


def test_a_fault_that_only_a_late_sample_shows_is_found_and_repaired(tmp_path):
    def samples():
        return ({"v0": np.full((4, 8), 9 if at == 17 else at / 20, np.float32)} for at in range(20))

    (fault,) = library.diagnose(
        chain("Abs", "Tanh"), planted.wrong_tanh_above_five, tmp_path, inputs=samples
    ).faults
    assert (fault.nodes, fault.sample) == (("tanh1",), "samples[17]")
    repaired = library.repair(chain("Abs", "Tanh"), planted.wrong_tanh_above_five, tmp_path, inputs=samples)
    assert repaired.verdict == "repaired" and repaired.proof.samples > 20


def test_a_data_set_is_never_held_whole():
    alive, most = [], []

    def score(*_):
        most.append(sum(one() is not None for one in alive))
        return 1.0

    def watch(fit):
        def watched(*arguments, **options):
            for sample in fit(*arguments, **options):
                alive.append(weakref.ref(sample.feeds["v0"]))
                yield sample

        return watched

    from bringup.values import given

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(given, "fit_each", watch(given.fit_each))
        patch.setattr(given.copy, "deepcopy", lambda value: value)
        library.check(
            chain("Neg"), inputs=lambda: (np.ones((4, 8), np.float32) for _ in range(100)), metric=score
        )
    assert len(most) == 100 and max(most) < 30
