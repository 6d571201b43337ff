"""The real compilers, and `checked` inside torch.compile."""

import pytest
import torch

import bringup
from tests.support import planted_fx, torch_models

pytestmark = pytest.mark.toolchain


@pytest.mark.parametrize("backend", ["inductor", "torch-mlir"])
def test_the_start_of_resnet_passes(backend):
    module, inputs = torch_models.resnet18()
    first = bringup.cut_after_call(torch.export.export(module, inputs), 3)
    assert bringup.check((first, inputs), backend).verdict == "pass"


def test_an_operator_that_torch_mlir_lacks_comes_with_its_mlir(tmp_path):
    def model(x):
        return torch.special.zeta(x.exp() + 1, x.abs() + 1).sin()

    (fault,) = bringup.diagnose((model, torch.randn(4)), "torch-mlir", tmp_path).faults
    assert (fault.kind, fault.ops) == ("unsupported", ("aten.special_zeta.default",))
    assert "zeta" in (fault.reproducer / "model.torch.mlir").read_text()
    assert (fault.reproducer / "model.torch.mlirbc").read_bytes().startswith(b"ML")


def test_checked_is_silent_on_a_healthy_backend(tmp_path):
    module, x = torch_models.tanh_in_the_middle()
    backend = bringup.checked("aot_eager", tmp_path / "out")
    torch.compiler.reset()
    torch.compile(module, backend=backend)(x).sum().backward()
    assert module.inner[0].weight.grad is not None
    assert backend.diagnoses == [] and not (tmp_path / "out").exists()


def test_checked_diagnoses_the_graph_that_disagrees(tmp_path):
    module, x = torch_models.tanh_in_the_middle()
    backend = bringup.checked(planted_fx.wrong_tanh, tmp_path)
    torch.compiler.reset()
    compiled = torch.compile(module, backend=backend)
    with pytest.warns(bringup.DisagreementWarning, match="tanh at .*torch_models.py"):
        compiled(x)
    compiled(x)
    ((fault,),) = (result.faults for result in backend.diagnoses)
    assert fault.reproducer.parent == tmp_path / "graph-1"
