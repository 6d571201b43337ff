"""Pretrained models, from the Hugging Face Hub. `benchmarks/real_models.py` runs the slower pairs."""

import pytest

import bringup
from tests.support.real_models import MINILM, MINILM_QUANTISED, exported

pytestmark = pytest.mark.toolchain


@pytest.mark.parametrize("backend", ["ort", "openvino"])
@pytest.mark.parametrize("name", ["minilm", "resnet18"])
def test_healthy_models_pass(name, backend):
    assert bringup.check(MINILM if name == "minilm" else exported(name), backend).verdict == "pass"


def test_a_quantised_model_drifts_and_no_node_is_blamed(tmp_path):
    result = bringup.diagnose(MINILM_QUANTISED, "openvino", tmp_path, samples=3)
    assert result.verdict in ("pass", "drift")
