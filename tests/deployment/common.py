"""Models and checks that the tests of deployment share."""

import os
import shutil
import stat

import numpy as np
import onnx
import pytest

from bringup import Session
from tests.support.models import text_model

BACKENDS = ("ort", "tvm", "iree", "openvino")
QEMU = "qemu:aarch64"
AFFINE = "affine ({0} X, {1} A, {2} B) => ({3} Y) {{ [product] P = MatMul(X, A) [sum] Y = Add(P, B) }}"
DYNAMIC = text_model(AFFINE.format(*["float[?,?]"] * 4))
FIXED = text_model(AFFINE.format("float[3,4]", "float[4,5]", "float[1,5]", "float[3,5]"))


def affine_inputs(x, a, b):
    rng = np.random.default_rng(sum(x))
    return {
        name: rng.uniform(-1, 1, shape).astype(np.float32)
        for name, shape in zip("XAB", (x, a, b), strict=True)
    }


def assert_affine(actual, feeds):
    expected = feeds["X"].astype(np.float64) @ feeds["A"] + feeds["B"]
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-6)


def with_weights(text, **weights):
    model = text_model(text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return model


def random(*shape, scale=1.0):
    return (scale * np.random.default_rng(sum(shape)).standard_normal(shape)).astype(np.float32)


def reference(model, feeds):
    with Session(model, "reference") as session:
        return session.run(feeds)


def need(*tools):
    """Skip without a program, except in CI, where it must be there."""
    for tool in tools:
        if not shutil.which(tool, path=f"{os.environ['PATH']}:/usr/sbin"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                f"{tool} is missing: run scripts/install-system"
            )


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(path.stat().st_mode | stat.S_IXUSR)
    return path


def linker_with(folder, source, compiler="gcc"):
    """Return a C compiler whose maths library is faulty: it has the functions in `source`."""
    (folder / "faulty.c").write_text(source)
    real = shutil.which(compiler)
    return program(
        folder / "bin" / compiler, f'exec {real} "$@" -fno-builtin {folder}/faulty.c -Wl,-Bsymbolic'
    )
