import pytest

from bringup.testing import assert_agrees
from tests.support import planted, planted_fx
from tests.support.models import chain, random_graph

pytestmark = pytest.mark.toolchain


def test_the_message_names_the_nodes_and_the_reproducer(tmp_path):
    assert_agrees(chain("Neg", "Tanh"), "ort")
    with pytest.raises(AssertionError, match=r"(?s)wrong-value at tanh1 .*Reproducer: .*fault-1-Tanh"):
        assert_agrees(chain("Neg", "Tanh"), planted.wrong_tanh, output=tmp_path)


def test_drift_fails_unless_it_is_allowed(tmp_path):
    assert_agrees(random_graph(9, 1), planted.half_precision, allow_drift=True)
    with pytest.raises(AssertionError, match="drift"):
        assert_agrees(random_graph(9, 1), planted.half_precision, output=tmp_path)


def test_a_module_takes_its_example_inputs(tmp_path):
    from tests.support.torch_models import tanh_in_the_middle

    module, x = tanh_in_the_middle()
    with pytest.raises(AssertionError, match=r"Source: .*torch_models\.py:\d+"):
        assert_agrees(module, planted_fx.backend("wrong_tanh"), (x,), output=tmp_path)
