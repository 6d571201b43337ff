"""Generated cases are valid, varied, and the same for a seed."""

import onnx
import pytest

import bringup
from bringup.fuzzing.onnx_cases import OnnxGenerator
from bringup.fuzzing.patterns import PATTERNS
from bringup.graph import load
from bringup.sweeping.result import Trial
from bringup.sweeping.support import support_row
from tests.support.models import text_model

GENERATOR = OnnxGenerator.of(0, (), None)


def drawn(generator, subject, count):
    return [case for number in range(count) if (case := generator.draw(subject, number))]


def test_every_subject_gives_models_that_the_checker_takes():
    barren = []
    for subject in GENERATOR.subjects:
        cases = drawn(GENERATOR, subject, 10)
        barren += [] if cases else [subject]
        for model, feeds in (case.content for case in cases):
            assert feeds.keys() == {info.name for info in model.graph.input}
            if all(info.type.tensor_type.HasField("shape") for info in model.graph.output):
                onnx.checker.check_model(model, full_check=True)
    assert set(barren) <= {"ImageDecoder", "Pack"} and len(GENERATOR.operators) > 150


def test_a_seed_gives_the_same_cases_whatever_else_is_chosen():
    def texts(generator):
        cases = (case for subject in ("Resize", "gelu") for case in drawn(generator, subject, 8))
        return [(str(case.content[0]), repr(case.content[1])) for case in cases]

    assert texts(GENERATOR) == texts(OnnxGenerator.of(0, ["resize,gelu"], None))
    assert texts(GENERATOR) != texts(OnnxGenerator.of(1, (), None))


def test_an_operator_is_tried_across_its_attributes_types_and_opsets():
    cases = drawn(GENERATOR, "AveragePool", 150)
    features = {feature for case in cases for feature in case.features}
    assert features >= {"ceil_mode=1", "auto_pad=SAME_LOWER", "dilations set", "rank 3", "NaN or infinity"}
    assert len({case.uses for case in cases}) == 3 and sum("opset" in one for one in features) >= 3


def test_most_cases_of_a_pattern_change_one_or_two_places():
    for name in PATTERNS:
        changes = [len(case.features) for case in drawn(GENERATOR, name, 20)]
        assert max(changes) <= 2 and sum(map(bool, changes)) > len(changes) / 2, name


def test_like_keeps_to_the_models_operators_types_and_opset():
    model = load(
        text_model("g (float16[2,3] x) => (float16[2,3] y) { a = Elu<alpha=7.0>(x) y = Tanh(a) }", 16)
    )
    generator = OnnxGenerator.of(0, (), model)
    cases = [case for subject in generator.subjects for case in drawn(generator, subject, 10)]
    assert {use for case in cases for use in case.uses} == {("Elu", "float16"), ("Tanh", "float16")}
    assert {case.group for case in cases} == {16}
    alphas = {one.f for case in cases for node in case.content[0].graph.node for one in node.attribute}
    assert 7 in alphas and len(alphas) > 1


def test_a_glob_that_matches_nothing_is_refused():
    with pytest.raises(bringup.UsageError, match="Softmax"):
        OnnxGenerator.of(0, ["Softmx"], None)


def test_the_table_names_the_feature_that_goes_with_failures_and_none_by_chance():
    trials = {
        Trial("float32", ("ceil_mode=1", "rank 4"), "wrong"): 6,
        Trial("float32", ("rank 4",), "right"): 10,
        Trial("float16", ("rank 3",), "right"): 9,
        Trial("float32", ("rank 4",), "crash"): 1,
    }
    row = support_row("b", "MaxPool", trials, 19, 26)
    assert row.breaks == ("wrong with ceil_mode=1 (6 of 6)",)
    assert row.by_type["float32"] == bringup.Tally(right=10, wrong=6, crash=1)
