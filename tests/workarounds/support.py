import numpy as np

import bringup
from tests.formats.relay.support import run as on_reference
from tests.rules.support import parse
from tests.support import planted

WRONG_TANH = planted.backend("wrong_tanh")


def bent(shape="4"):
    """A model with one Tanh, which no rule rewrites."""
    body = "{ [a] p = Neg(x)  [bend] q = Tanh(p)  [b] y = Sin(q) }"
    return parse(f"g (float[{shape}] x) => (float[{shape}] y) {body}")


def assert_runs_like(result, original, backend, feeds, tolerance=1e-4):
    """Run a result as its user would, and compare it with ONNX Runtime's run of the original."""
    outputs = bringup.run(result, backend, inputs=feeds).outputs
    for actual, expected in zip(outputs.values(), on_reference(original, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


def normal(*shape, seed=7):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
