"""The language round the operators, weights, and what is refused."""

import base64
import json
import random
import struct

import numpy as np
import pytest

from bringup.errors import BringupError, InputError, ModelError
from bringup.formats.relay import load_relay
from bringup.graph.origins import SOURCE_CALL, SOURCE_LINE, SOURCE_OP
from tests.formats.relay.support import module, plausible, read, run
from tests.support.command import bringup, shared

X = {"x": np.array([[1, -2], [3, 4]], np.float32)}
FILES = {
    "efficientnet": 232,
    "lstm_model": 578,
    "lstm_pattern": 566,
    "mobilenet": 187,
    "resmlp": 343,
    "resnet20": 73,
    "resnet50_simplifyinference_from_onnx": 194,
    "resnet50_simplifyinference_from_pytorch": 709,
    "resnet50_simplifyinference_from_tf": 609,
    "transformer": 872,
}
RICH = """#[version = "0.0.5"]
type List[A] {
  Cons(A, List[A]),
  Nil,
}

def @head[A](%xs: List[A]) -> A { match? (%xs) { Cons(%x, _) => %x, } }

def @twice(%a: Tensor[(?, 2), float32]) { %a + %a }

def @main(%in.put: Tensor[(?, 2), float32] /* ty=a */, %pair: (Tensor[(2, 2), float32], (float32,)),
          hash="1") -> (Tensor[(?, 2), float32], Tensor[(?, 2), float32]) {
  let %k: float32 = %pair.1.0;  // A scalar.
  %0 = fn (%p0: Tensor[(?, 2), float32], Primitive=1) -> Tensor[(?, 2), float32] { multiply(%p0, %k) };
  let %k = 100f;
  %1 = nn.dense(%0(%in.put), %pair.0, units=2);
  %2 = reshape(nn.bias_add(%1, sum(%pair.0, axis=[0]), axis=-1), newshape=[-1, 1, 1, 2]);
  %3 = nn.max_pool2d(%2, pool_size=[1, 1], padding=[0, 0, 0, 0], layout="NHWC");
  %4 = split(nn.batch_flatten(%3), indices_or_sections=1, axis=1);
  (@twice(%4.0) - %k * -2f, %in.put)
}
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_real_file_converts_and_runs(name):
    model = load_relay(shared("relay") / f"{name}.relay")
    assert len({node.metadata_props[SOURCE_CALL] for node in model.graph}) == FILES[name]
    for output, declared in zip(run(model, plausible(model)), model.graph.outputs, strict=True):
        assert output.shape == tuple(size if isinstance(size, int) else 1 for size in declared.shape)
        assert np.isfinite(output).all()


@pytest.mark.toolchain
def test_the_unrolled_lstm_is_torchs():
    import torch

    model = load_relay(shared("relay") / "lstm_pattern.relay")
    feeds, lstm = plausible(model), torch.nn.LSTM(128, 128)
    lstm.load_state_dict({key: torch.tensor(feeds[f"rnn_{key}"]) for key in lstm.state_dict()})
    x, h, c = (torch.tensor(feeds[name]) for name in ("x", "hidden.0", "hidden.1"))
    np.testing.assert_allclose(run(model, feeds)[0], lstm(x, (h, c))[0].detach(), atol=1e-5)


@pytest.mark.parametrize(
    "saved", [RICH, RICH.replace("\n", "\r\n").encode("utf-8-sig"), RICH.encode("utf-16")]
)
def test_let_functions_tuples_and_a_free_batch(saved, tmp_path):
    x, w = np.arange(6, dtype=np.float32).reshape(3, 2), X["x"]
    y, same = run(read(tmp_path, saved), {"in.put": x, "pair.0": w, "pair.1.0": np.array(3, np.float32)})
    np.testing.assert_array_equal(y, 2 * (3 * x @ w.T + w.sum(0)) + 200)
    np.testing.assert_array_equal(same, x)


def test_nodes_remember_their_operator_and_line(tmp_path):
    model = read(tmp_path, module("%0 = nn.relu(%x);\n /* two\nlines */ nn.dense(%0, %x)", X))
    found = [(n.op_type, n.metadata_props[SOURCE_OP], n.metadata_props[SOURCE_LINE]) for n in model.graph]
    assert found == [("Relu", "nn.relu", "3"), ("Transpose", "nn.dense", "5"), ("MatMul", "nn.dense", "5")]


def with_metadata():
    array = X["x"].reshape(1, 2, 2) * 10
    header = struct.pack("<QQiiiBBH3qq", 0xDD5E40F096B4A13F, 0, 1, 0, 3, 2, 32, 1, 1, 2, 2, 16)
    nodes = [
        {"type_key": ""},
        {"type_key": "Map", "keys": ["relay.Constant", "relay.attrs.BatchMatmulAttrs"], "data": [2, 3]},
        {"type_key": "Array", "data": [4]},
        {"type_key": "Array", "data": [5]},
        {"type_key": "relay.Constant", "attrs": {"data": "0"}},
        {"type_key": "relay.attrs.BatchMatmulAttrs", "attrs": {"transpose_a": "1", "transpose_b": "0"}},
    ]
    table = {"root": 1, "nodes": nodes, "b64ndarrays": [base64.b64encode(header + array.tobytes()).decode()]}
    body = "nn.batch_matmul(expand_dims(%x, axis=0), meta[relay.Constant][0], "
    body += "meta[relay.attrs.BatchMatmulAttrs][0])"
    return f"{module(body, X)}#[metadata]\n{json.dumps(table)}"


def test_constants_and_attributes_come_from_the_metadata(tmp_path):
    np.testing.assert_array_equal(run(read(tmp_path, with_metadata()), X)[0][0], X["x"].T @ X["x"] * 10)


def test_an_expression_with_free_variables(tmp_path):
    model = read(tmp_path, "free_var %x: Tensor[(2, 2), float32];\n%0 = abs(%x);\nnegative(%0)")
    np.testing.assert_array_equal(run(model, X)[0], -abs(X["x"]))


def test_params_bind_weights_under_their_original_names(tmp_path):
    model = read(tmp_path, module("add(%x, %fc_bias)", X | {"fc_bias": X["x"]}), {"fc.bias": np.ones((2, 2))})
    assert [value.name for value in model.graph.inputs] == ["x"]
    np.testing.assert_array_equal(run(model, X)[0], X["x"] + 1)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"xx": X["x"]}, "Did you mean 'x'"),
        ({"x": np.ones(4)}, r"takes float32\[2,2\]"),
        ({"x": np.full((2, 2), 1e300)}, "takes float32"),
        ({0: X["x"]}, "without names"),
    ],
)
def test_wrong_params_are_refused(params, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, module("abs(%x)", X), params)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("nn.rellu(%x)", "'nn.rellu' is not supported. Did you mean 'nn.relu'"),
        ("nn.softmax(%x, axes=1)", "no attribute 'axes'. Did you mean 'axis'"),
        ("nn.softmax(%x, axis=1, axis=0)", "given twice"),
        ('mean(%x, keepdims="no")', "keepdims must be True or False"),
        ("nn.softmax(%x, axis=2)", "axis 2 is out of range"),
        ("reshape(%x)", "needs the attribute newshape"),
        ("reshape(%x, newshape=[3])", "cannot take the shape"),
        ("nn.dense(%x, %x, units=3)", "units=3"),
        ("add(%x, 1)", "Cast one of them"),
        ("add(%x)", "takes 2 arguments, not 1"),
        ("abs(%y)", "'%y' is not defined"),
        ("(%x, %x).2", "field 2"),
        ("abs(nn.dropout(%x).1)", "must be a tensor"),
        ("add(%x, meta[relay.Constant][0])", "show_meta_data"),
        ("if (True) { %x } else { %x }", "control flow"),
        ("let %y: Tensor[(3), float32] = %x; %y", "declared as float32"),
        ("@main(%x)", "Recursion"),
        ("abs(" * 200 + "%x" + ")" * 200, "nest more than"),
        ("abs(%x) abs(%x)", "cannot stand here"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_reported_with_its_line(body, cause, tmp_path):
    with pytest.raises(ModelError, match=f"model.relay, line 3: .*{cause}"):
        read(tmp_path, module(body, X))


def test_a_long_chain_needs_no_recursion(tmp_path):
    lines = "".join(f"let %v{n + 1} = negative(%v{n});\n" for n in range(3000))
    assert len(read(tmp_path, module(f"let %v0 = %x; {lines} %v3000", X)).graph) == 3000


def mutated(text, rng):
    words = (
        '0 -1 99999999999999999999 1e999f ? None True [] () , ; ( ) { } %x @main . = " /* \0 é 1i8 -4'.split()
    )
    for _ in range(rng.randint(1, 2)):
        digits = [at for at, letter in enumerate(text) if letter.isdigit()]
        at = rng.choice(digits) if digits and rng.random() < 0.6 else rng.randrange(len(text))
        text = (
            text[:at]
            + rng.choice([*words, "", "2", "7", text[at - 9 : at]])
            + text[at + rng.choice([1, 1, 0, 9]) :]
        )
    return text


@pytest.mark.toolchain
def test_mutated_files_raise_only_our_errors(tmp_path):
    from tests.formats.relay.test_operators import ARRAYS, CASES

    calls = [module(call, {k: v for k, v in ARRAYS.items() if f"%{k}" in call}) for call in CASES]
    rng, refused, texts = random.Random(0), 0, [RICH] * 400 + [with_metadata()] * 300 + calls * 15
    for text in texts:
        try:
            read(tmp_path, mutated(text, rng))
        except BringupError as error:
            refused += "model.relay" in str(error) or "The model" in str(error)
    assert len(texts) // 2 < refused < len(texts)


def test_the_command_binds_params_and_names_a_mistake(tmp_path):
    (tmp_path / "a.relay").write_text(module("nn.dense(%x, %w)", X | {"w": X["x"]}))
    np.savez(tmp_path / "w.npz", w=X["x"])
    assert bringup("check", "a.relay", "--params", "w.npz", cwd=tmp_path).status == 0
    (tmp_path / "a.relay").write_text(module("nn.dence(%x)", X))
    done = bringup("check", "a.relay", cwd=tmp_path)
    assert (done.status, "a.relay, line 3" in done.err) == (2, True)
