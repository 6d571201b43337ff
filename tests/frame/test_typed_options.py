import click
import pytest

import bringup as library
from bringup.cli.command import JobCommand
from bringup.cli.commands import job_named
from tests.support.models import chain, saved, text_model

check = JobCommand("check", job_named("check"))


@pytest.mark.parametrize(
    ("option", "typed", "key", "value"),
    [
        *(
            ("--shape", text, "shapes", {"x": (1, 3)})
            for text in ("x=1,3", "x:[1,3]", "x:1x3", "'x':1x3", "x=(1, 3)")
        ),
        ("--shape", "a:1x3,b:2x4", "shapes", {"a": (1, 3), "b": (2, 4)}),
        ("--shape", "a=1,3,7=2", "shapes", {"a": (1, 3), "7": (2,)}),
        ("--shape", "input:0:1x3", "shapes", {"input:0": (1, 3)}),
        ("--shape", "input:0=1,3", "shapes", {"input:0": (1, 3)}),
        ("--shape", "onnx::Add_0=5", "shapes", {"onnx::Add_0": (5,)}),
        ("--shape", "x=[]", "shapes", {"x": ()}),
        ("--dim", "n=1,h=8", "dims", {"n": 1, "h": 8}),
        ("--dim", "past + seq=9", "dims", {"past + seq": 9}),
        ("--timeout", "30s", "timeout", 30),
        ("--timeout", "1e2", "timeout", 100),
        ("--budget", "5m", "budget", 300),
        ("--budget", "1.5 h", "budget", 5400),
        ("--memory-limit", "4G", "memory_limit", 4),
        ("--memory-limit", "512MiB", "memory_limit", 0.5),
    ],
)
def test_options_are_taken_as_people_type_them(option, typed, key, value):
    assert check.make_context("check", ["m.onnx", option, typed]).params[key] == value


@pytest.mark.parametrize(
    "typed", ["--budget=5 days", "--memory-limit=4X", "--shape=x", "--shape=x=1,a", "--dim=n=-1"]
)
def test_other_spellings_are_refused_with_the_right_one(typed):
    with pytest.raises(click.BadParameter, match="write it as"):
        check.make_context("check", ["m.onnx", typed])


@pytest.mark.toolchain
def test_backends_are_known_by_their_usual_names():
    specs = ["ORT", "onnxruntime", "ONNXRuntime:level=ALL", "OpenVINO", "SIM:format=float16"]
    labels = ["ort", "ort", "ort:level=all", "openvino", "sim:format=float16"]
    assert [library.open_backend(spec).label for spec in specs] == labels
    with pytest.raises(library.BackendError, match="ort:provider=tensorrt"):
        library.open_backend("trt")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    saved(chain("Neg"), tmp_path)
    library.convert("~/model.onnx", "~/copy.onnx")
    library.run("~/copy.onnx", output="~/out.npz")
    assert library.diagnose("~/copy.onnx", "ort", "~/out", inputs="~/out.npz").verdict == "pass"
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"model.onnx", "copy.onnx", "out.npz", "out"}


def test_models_past_the_limits_are_refused_at_once():
    header = '<domain: "l", opset_import: ["" : 18, "l" : 1]>'
    functions = [f"{header} f{at} (a) => (b) {{ t = l.f{at + 1}(a) b = l.f{at + 1}(t) }}" for at in range(40)]
    main = '<ir_version: 10, opset_import: ["" : 18, "l" : 1]> g (float[1] x) => (float[1] y) { y = l.f0(x) }'
    with pytest.raises(library.ModelError, match="2,000,000 nodes"):
        library.graph.from_text("\n".join([main, *functions, f"{header} f40 (a) => (b) {{ b = Neg(a) }}"]))
    with pytest.raises(library.InputError, match="over 64 dimensions"):
        library.check(text_model(f"g (float{[1] * 70} x) => (float{[1] * 70} y) {{ y = Relu(x) }}"))
