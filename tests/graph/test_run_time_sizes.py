"""Inferred sizes are those of a run, or unknown, also where ONNX infers others."""

import onnx
import pytest

from bringup import graph
from bringup.graph.refine import describe_values
from bringup.graph.shapes import contradiction, fits, infer
from bringup.rules.facts import Facts
from tests.formats.relay.support import run
from tests.rules.support import parse, rewritten
from tests.rules.test_builtin import Draw

CEIL = "<kernel_shape = [2], strides = [3], pads = [0, 1], ceil_mode = 1>"  # Of 9: 3 windows, not 4.
RATIO = '<axes = [{}], keep_aspect_ratio_policy = "not_larger">'


@pytest.mark.parametrize(
    ("opset", "size", "constants", "call", "expected"),
    [
        (17, 9, "", f"MaxPool {CEIL} (x)", 3),
        (17, 9, "", f"AveragePool {CEIL} (x)", 3),
        (18, 9, "", f"LpPool {CEIL} (x)", 3),
        (22, 9, "", f"MaxPool {CEIL} (x)", 3),
        (17, 10, "", f"MaxPool {CEIL} (x)", 4),
        (
            19,
            10,
            "",
            'AveragePool <kernel_shape = [3], strides = [5], auto_pad = "SAME_UPPER", ceil_mode = 1> (x)',
            2,
        ),
        (22, 7, "", 'MaxPool <kernel_shape = [2], dilations = [2], auto_pad = "SAME_LOWER"> (x)', None),
        (7, 10, "", "Upsample <scales = [1.0, 1.0, 1.4]> (x)", 14),
        (9, 10, "float[3] s = {1, 1, 1.4}", "Upsample(x, s)", 14),
        (10, 10, "float[3] s = {1, 1, 0.7}", "Resize(x, s)", 7),
        (18, 10, "float[1] s = {0.7}", "Resize <axes = [2]> (x, , s)", 7),
        (18, 10, "int64[1] s = {7}", f"Resize {RATIO.format(2)} (x, , , s)", 7),
        (18, 10, "int64[1] s = {7}", f"Resize {RATIO.format(-1)} (x, , , s)", None),
        (17, 6, "float[1,1,2] w = {1, 1}", "ConvTranspose <output_shape = [4]> (x, w)", 4),
        (
            17,
            5,
            "float[1,1,3] w = {1, 1, 1}",
            'ConvTranspose <strides = [2], auto_pad = "SAME_LOWER", output_padding = [1]> (x, w)',
            10,
        ),
        (17, 5, "int64[1] m = {-1}, int64[1] e = {2147483647}", "Slice(x, m, e, m, m)", None),
        (17, 1, "float a = {0.2}, float b = {-0.4}, float c = {-0.1}", "Range(a, b, c)", None),
        (17, 1, "float a = {0}, float b = {2}, float c = {0.5}", "Range(a, b, c)", 4),
    ],
)
def test_size_is_that_of_a_run_or_unknown(opset, size, constants, call, expected):
    header = f"g (float[1,1,{size}] x) => (float[] y) {f'<{constants}>' if constants else ''}"
    model = parse(f"{header} {{ t = {call}  y = Neg(t) }}", opset)
    facts, first = Facts(model), model.graph[0]
    facts.infer(first)
    assert all(facts.dims(value) is not None for value in model.graph.initializers.values())
    (y,) = run(model, {"x": Draw(0).array(1, 1, size)})
    for dims in (infer(model)["y"].dims, describe_values(model)["y"].dims, facts.dims(first.outputs[0])):
        assert fits(dims, y.shape) and (dims[-1] if isinstance(dims[-1], int) else None) == expected


def test_corrections_follow_each_other_through_functions_and_bodies():
    model = graph.from_text(f"""
        <ir_version: 10, opset_import: ["" : 17, "my" : 1]>
        g (float[n,1,27] x, bool c) => (float[] y) {{
            t = my.Pool(x)
            y = If(c) <then_branch = a () => (float[n,1,4] u) {{ u = MaxPool {CEIL} (t) }},
                       else_branch = b () => (float[] u) {{ u = my.Pool(t) }}>
        }}
        <domain: "my", opset_import: ["" : 17]> Pool (a) => (b) {{ b, i = MaxPool {CEIL} (a) }}""")
    known = infer(model)
    assert (known["t"].dims, known["y"].dims) == (("n", 1, 9), ("n", 1, 3))


@pytest.mark.parametrize(("size", "is_valid"), [(3, True), (4, False)])
def test_contradictions_are_judged_by_the_sizes_of_a_run(size, is_valid):
    text = f"g (float[1,1,9] x, float[{size}] b) => (float[] y) {{ t = MaxPool {CEIL} (x)  y = Add(t, b) }}"
    assert (contradiction(parse(text, 17)) is None) == is_valid


def test_a_wrong_size_in_the_file_is_not_believed():
    model = graph.from_text(f"""
        <ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1]>
        g (float[1,1,9] x) => (float[1,1,4] y) <float[1,1,9] t>
        {{ t = com.microsoft.Gelu(x)  y = MaxPool {CEIL} (t) }}""")
    assert fits(describe_values(model)["y"].dims, (1, 1, 3))


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("fold-shapes", "s = Shape(t)  y = Cast <to = 1> (s)"),
        ("reduce-to-sum", "y = ReduceMean <axes = [2]> (t)"),
        ("reshape-by-sizes", "y = Flatten(t)"),
        ("pool-to-slices", "y = Neg(t)"),
    ],
)
def test_rules_use_the_sizes_of_a_run(name, last):
    model = parse(f"g (float[4,1,9] x) => (float[] y) {{ t = MaxPool {CEIL} (x)  {last} }}", 17)
    done, feeds = rewritten(model, name), {"x": Draw(0).array(4, 1, 9)}
    assert done.fired and run(done.model, feeds)[0] == pytest.approx(run(model, feeds)[0], abs=1e-6)


def test_a_model_with_no_wrong_size_is_inferred_once(monkeypatch):
    model = parse(f"g (float[1,1,10] x) => (float[] y) {{ y = MaxPool {CEIL} (x) }}", 17)
    calls, real = [], onnx.shape_inference.infer_shapes
    monkeypatch.setattr(
        onnx.shape_inference, "infer_shapes", lambda *args, **more: calls.append(1) or real(*args, **more)
    )
    assert (infer(model)["y"].dims, len(calls)) == ((1, 1, 4), 1)
