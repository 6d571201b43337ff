import itertools

import pytest

import bringup
from tests.support.real_faults import NAMES, real_fault


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("ort")])
def test_the_named_optimisers_cure_a_fault_and_no_fewer_do(tmp_path, name):
    real = real_fault(name)
    (fault,) = bringup.diagnose(real.model, "ort", tmp_path, inputs=real.feeds).faults
    assert fault.passes[0] in (fault.reproducer / "issue.md").read_text()
    assert bringup.check(real.model, fault.cured_by, inputs=real.feeds).verdict == "pass"
    for fewer in itertools.combinations(fault.passes, len(fault.passes) - 1):
        assert (
            bringup.check(real.model, f"ort:disable={'+'.join(fewer)}", inputs=real.feeds).verdict == "fail"
        )


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("tvm_shape_scalar_float64", ("importer",)),
        ("tvm_slice_empty", ("LegalizeOps",)),
        ("iree_unique_segfault", ("input",)),
        ("openvino_unsqueeze_reduce_axis", ("plugin",)),
    ],
)
def test_other_compilers_name_their_stage(tmp_path, name, passes):
    real = real_fault(name)
    (fault,) = bringup.diagnose(real.model, real.backend, tmp_path, inputs=real.feeds).faults
    assert (fault.passes, fault.cured_by) == (passes, None)
