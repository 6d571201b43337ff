"""A build for one shape holds the sizes of a run, also where ONNX infers others."""

import numpy as np
import pytest

from bringup.backends.tvm import Tvm
from bringup.deployment.specialise import compile_model, specialise
from tests.rules.support import parse


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("call", "size"),
    [
        ("MaxPool <kernel_shape = [2,2], strides = [2,2], pads = [1,1,1,1], ceil_mode = 1> (x)", 5),
        ('Resize <mode = "linear"> (x, , s)', 10),
    ],
)
def test_the_mean_of_ones_is_one(call, size):
    model = parse(
        f"""g (float[1,1,h,w] x) => (float y) <float[4] s = {{1, 1, 0.7, 0.7}}> {{
            p = {call}  n = Size(p)  count = Cast <to = 1> (n)
            total = ReduceSum <keepdims = 0> (p)  y = Div(total, count) }}""",
        17,
    )
    feeds = {"x": np.ones((1, 1, size, size), np.float32)}
    assert compile_model(Tvm(), specialise(model, feeds))(feeds)[0] == pytest.approx(1)
