"""Faults with a known answer: the exact nodes must come out, and no others."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import bringup
from tests.support import planted
from tests.support.command import shared
from tests.support.models import chain, random_graph, text_model

seeded = settings(
    max_examples=8, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def places(result):
    return {frozenset(nodes) for fault in result.faults for nodes in (fault.nodes, *fault.also_at)}


@st.composite
def graphs_with_faults(draw):
    size = draw(st.integers(20, 60))
    order = draw(st.permutations([f"n{index}" for index in range(size)]))
    groups = [order[4 * i : 4 * i + draw(st.integers(1, 4))] for i in range(draw(st.integers(1, 2)))]
    return random_graph(size, draw(st.integers(0, 1000))), groups


@pytest.mark.slow
@pytest.mark.parametrize("plant", [planted.wrong_together, planted.raises_together])
@seeded
@given(graphs_with_faults())
def test_the_exact_nodes_are_found_in_random_graphs(tmp_path, plant, case):
    model, groups = case
    result = bringup.diagnose(model, plant(*groups), tmp_path)
    assert places(result) == set(map(frozenset, groups))
    assert (result.verdict, result.doubts) == ("fault", ())


def test_a_healthy_backend_passes_in_one_probe(tmp_path):
    result = bringup.diagnose(random_graph(50, 0), planted.healthy, tmp_path)
    assert (result.verdict, result.faults, result.probes) == ("pass", (), 1)


def test_one_fault_at_many_places_is_one_entry(tmp_path):
    (fault,) = bringup.diagnose(chain(*["Tanh", "Asinh"] * 36), planted.wrong_tanh, tmp_path).faults
    assert {fault.nodes, *fault.also_at} == {(f"tanh{index}",) for index in range(0, 72, 2)}


def test_a_fault_that_exposing_hides_is_found_at_each_place(tmp_path):
    model = chain("Tanh", "Sinh", "Tanh", "Neg", "Sinh", "Neg", "Tanh", "Neg", "Sinh")
    result = bringup.diagnose(model, planted.fuses_tanh_and_neg, tmp_path)
    assert len(result.faults) == 1
    assert places(result) == {frozenset({"tanh2", "neg3"}), frozenset({"tanh6", "neg7"})}


def test_a_look_alike_that_is_right_on_its_data_is_not_blamed(tmp_path):
    feeds = {"v0": np.full((4, 8), 9, np.float32)}
    result = bringup.diagnose(
        chain("Tanh", "Neg", "Tanh", "Neg"), planted.wrong_tanh_above_five, tmp_path, inputs=feeds
    )
    assert places(result) == {frozenset({"tanh0"})}


def test_a_fault_that_the_first_node_of_its_kind_does_not_show_is_found(tmp_path):
    model = chain(*["Tanh", "Neg"] * 10, "Exp", "Exp", "Exp", "Tanh", *["Neg", "Neg"] * 5)
    assert places(bringup.diagnose(model, planted.wrong_tanh_above_five, tmp_path)) == {frozenset({"tanh23"})}


def test_the_search_uses_the_sample_that_fails(tmp_path):
    samples = [{"v0": np.full((4, 8), value, np.float32)} for value in (1, 9, 2)]
    model, backend = chain("Abs", "Tanh", "Neg"), planted.wrong_tanh_above_five
    checked = bringup.check(model, backend, inputs=samples)
    assert [sample.kind for sample in checked.samples] == [None, "wrong-value", None]
    assert places(bringup.diagnose(model, backend, tmp_path, inputs=samples)) == {frozenset({"tanh1"})}


def test_a_flaky_fault_is_called_flaky_and_blames_nothing_else(tmp_path):
    model = chain(*["Neg"] * 9, "Tanh", *["Neg"] * 9)
    (fault,) = bringup.diagnose(model, planted.sometimes_wrong_tanh, tmp_path).faults
    assert (fault.nodes, fault.also_at, fault.flaky) == (("tanh9",), (), True)


@pytest.mark.parametrize("opset", [17, 23])
def test_low_precision_is_drift_and_blames_no_node(tmp_path, opset):
    model = random_graph(40, 1)
    model.opset_import[0].version = opset
    result = bringup.diagnose(model, planted.half_precision, tmp_path)
    assert (result.verdict, result.faults) == ("drift", ())
    assert result.drift.start and result.drift.growth


def test_a_backend_that_is_wrong_on_everything_gets_no_node_blamed(tmp_path):
    result = bringup.diagnose(chain("Sin", "Tanh"), planted.always_off, tmp_path)
    assert (result.verdict, result.faults) == ("undecided", ())
    assert "every one-node model" in result.doubts[0]


def test_a_fault_behind_a_random_node_is_found(tmp_path):
    model = text_model("g (float[9] x) => (float[9] y) { r = RandomNormalLike(x) y = Tanh(r) }")
    assert bringup.check(model, planted.healthy).verdict == "pass"
    assert places(bringup.diagnose(model, planted.wrong_tanh, tmp_path)) == {frozenset({"Tanh_1"})}


def test_results_do_not_depend_on_jobs(tmp_path):
    model = chain(*["Tanh", "Neg", "Sinh"] * 6)
    one, two = (bringup.diagnose(model, planted.fuses_tanh_and_neg, tmp_path, jobs=jobs) for jobs in (1, 2))
    assert one.faults == two.faults != ()


@pytest.mark.slow
def test_the_tanh_is_found_in_every_awkward_form_of_onnx(tmp_path):
    found = {}
    for path in sorted(shared("awkward/valid").glob("*.onnx")):
        result = bringup.diagnose(path, planted.wrong_tanh, tmp_path)
        found[path.stem] = [(fault.ops, fault.also_at) for fault in result.faults], result.doubts
    assert found
    assert {name: got for name, got in found.items() if got != ([(("Tanh",), ())], ())} == {}
