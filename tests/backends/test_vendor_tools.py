"""`cmd:` backends: their forms, their files and their reproducers. The tools are shell scripts, for speed."""

import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

import bringup
from bringup.backends.base import fingerprint
from bringup.backends.command_calls import fill_in
from tests.support.models import chain, saved, text_model

# It copies each input to its output, and so is right on these models.
COPY = """sh -c 'n=$(($# / 2)); for i in $(seq $n); do eval cp \\${$i} \\${$((i + n))}; done' copy"""
PAIR = "g (float[N,M] a, int64 b) => (float[N,M] x, int64 y) { x = Identity(a) y = Identity(b) }"
FEEDS = {"a": np.arange(6, dtype=np.float32).reshape(3, 2).T, "b": np.array(7)}


def tool(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cmd:true {model} {input} {outputs}", "no placeholder {input}. Did you mean '{inputs}'"),
        ("cmd:true {model} --with={weights} {outputs}", "no placeholder {weights}"),
        ("cmd:sh -c 'true {model} {inptus} {outputs}'", "no placeholder {inptus}"),
        ("cmd:run=true {compiled} {outputs}", "needs a compile= command"),
        (
            "cmd:compile=true {model} {inputs} {compiled},run=true {compiled} {outputs}",
            "compile command has no",
        ),
        ("cmd:compile=true {model},run=true {outputs}", "needs its placeholders"),
        ("cmd:compile=true {model} {compiled}", "needs one run="),
        ("cmd:compile=true {model} && true {compiled},run=true {compiled} {outputs}", "no shell"),
        ("cmd:true {model} {outputs} {output.npy}", "Keep one"),
        ("cmd:run=true {model} {outputs},version=false", "version command exits with status 1"),
        ("reference=cmd:true {model} {outputs}", "another name"),
        ("tvm=ort", "tvm is a built-in backend"),
    ],
)
def test_a_mistaken_spec_is_refused(spec, message):
    with pytest.raises(bringup.BackendError, match=message):
        bringup.open_backend(spec)


@pytest.mark.parametrize(
    "argument",
    [
        "${HOME}",
        "{print}",
        "{ print $1 }",
        "{}",
        "{{x}}",
        "a=1,version=2",
        "--set={fast:true}",
        "run-{pid}.log",
        'print(f"{output} {compiled}")',
        "&&",
    ],
)
def test_a_tools_own_braces_and_commas_reach_it(tmp_path, argument):
    np.savez(tmp_path / "made.npz", np.ones(2))
    echo = tool(tmp_path / "echo", f'printf %s "$1" >{tmp_path}/seen; cp {tmp_path}/made.npz $4')
    backend = bringup.open_backend(f"cmd:{echo} '{argument}' {{model}} {{inputs}} {{outputs}}")
    backend.compile(saved(chain("Neg"), tmp_path))({"x": np.ones(2)})
    assert (tmp_path / "seen").read_text() == argument


def test_an_argument_is_repeated_for_each_file():
    words = ["--in=@{input.npy}", "tool -i={input.npy}; cat {model}", "{{model}}"]
    paths = {"{input.npy}": ["a", "b"], "{model}": ["m"]}
    assert fill_in(words, paths, escapes=True) == ["--in=@a", "--in=@b", "tool -i=a -i=b; cat m", "{model}"]


@pytest.mark.parametrize("form", ["npy", "raw"])
def test_tensors_go_in_and_out_as_files_in_order(tmp_path, form):
    spec = "cmd:compile=cp {model} {compiled},run=env M={compiled}"
    spec += f" {COPY} {{input.{form}}} {{output.{form}}}"
    path = saved(text_model(PAIR), tmp_path)
    run = bringup.open_backend(spec).compile(path)
    path.unlink()
    for made, given in zip(run(FEEDS), FEEDS.values(), strict=True):
        np.testing.assert_array_equal(made, given, strict=True)


def test_a_raw_file_of_another_size_is_a_wrong_shape():
    model = text_model("g (float[2,3] x) => (float[2,3] y) { y = Identity(x) }")
    result = bringup.check(model, "cmd:sh -c 'head -c 20 {input.raw} >{output.raw}' {model}")
    assert result.samples[0].message == "'y' is float32[5], expected float32[2,3]"


def test_what_a_file_cannot_hold_is_bad_input():
    model = text_model("g (string[2] x) => (string[2] y) { y = Identity(x) }")
    with pytest.raises(bringup.BackendError, match="a raw file cannot hold"):
        bringup.check(model, "cmd:true {model} {input.raw} {output.raw}")


def test_a_tool_that_cannot_start_is_not_a_fault(tmp_path):
    tool(tmp_path / "npu", "").write_text("#!/no/such/interpreter\n")
    with pytest.raises(bringup.BackendError, match="cannot be run"):
        bringup.check(chain("Neg"), f"cmd:{tmp_path}/npu {{model}} {{outputs}}")


def test_one_compile_serves_every_sample_and_a_runs_failure_is_a_runtime_error(tmp_path):
    compiler = tool(tmp_path / "cc", f"echo >>{tmp_path}/compiles; cp $1 $2")
    start = f"npu=cmd:compile={compiler} {{model}} {{compiled}}, run=env M={{compiled}}"
    result = bringup.check(text_model(PAIR), f"{start} {COPY} {{input.npy}} {{output.npy}}")
    assert (result.verdict, result.backend) == ("pass", "npu") and len(result.samples) > 2
    assert (tmp_path / "compiles").read_text() == "\n"
    result = bringup.check(chain("Neg"), f"{start} sh -c 'echo bad compiled file; false' {{outputs}}")
    assert result.samples[0].kind == "runtime-error"


def test_a_compile_error_is_reproduced_from_any_folder_in_the_tools_words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tool(tmp_path / "cc", 'touch $1.log; ! grep -q Tanh $1 && cp $1 $2 || { echo "E17: no tiling"; exit 3; }')
    tool(tmp_path / "run", "echo unsupported; exit 1")
    spec = "npu=cmd:compile=./cc {model} {compiled},run=./run {compiled} {output.npy},version=echo SDK 2.1"
    model = text_model("g (float[1] x) => (float[1] y) { [bend] y = Tanh(x) }")
    (fault,) = bringup.diagnose(model, spec, "out").faults
    assert (fault.kind, fault.nodes, fault.message) == (
        "compile-error",
        ("bend",),
        "Exit status 3: E17: no tiling",
    )
    issue = (fault.reproducer / "issue.md").read_text()
    assert "- npu `SDK 2.1`" in issue and "./cc {model} {compiled}\n" in issue
    assert "cc exited with status 3:\nE17: no tiling" in issue
    assert not any(
        ".log" in name for name in json.loads((fault.reproducer / "fault.json").read_text())["files"]
    )
    script = (fault.reproducer / "repro.py").absolute()
    done = subprocess.run([sys.executable, script], cwd="/", capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("E17: no tiling\n")


@pytest.mark.parametrize(("text", "kind"), [("echo Stack dump:; exit 245", "crash"), ("exit 245", None)])
def test_a_signal_that_a_python_launcher_passes_on_is_a_crash(tmp_path, text, kind):
    backend = bringup.open_backend(f"cmd:sh -c '{text}' {{model}} {{outputs}}")
    with pytest.raises(ChildProcessError) as raised:
        backend.compile(saved(chain("Neg"), tmp_path))({})
    assert backend.explain(raised.value).kind == kind


def test_a_new_version_is_another_backend_to_resume_with(monkeypatch):
    spec, prints = "cmd:run=true {model} {outputs},version=printenv SDK", []
    for version in ("1", "1", "2"):
        monkeypatch.setenv("SDK", version)
        prints.append(fingerprint(bringup.open_backend(spec)))
    assert prints[0] == prints[1] != prints[2]


def test_any_backend_can_be_named(tmp_path):
    model = saved(chain("Neg"), tmp_path)
    assert bringup.check(model, "plain=ort:level=none").backend == "plain"
    result = bringup.sweep([model], ["plain=ort:level=none", "fast=ort"], tmp_path / "out")
    assert [(cell.backend, cell.verdict) for cell in result.results] == [("plain", "pass"), ("fast", "pass")]


@pytest.mark.parametrize("name", ["my tmp", "my;tmp", "my'$x*"])
@pytest.mark.parametrize("quote", ["", '"', "'"])
def test_paths_in_a_script_stay_whole(tmp_path, monkeypatch, name, quote):
    (tmp_path / "my").mkdir()
    (folder := tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    compiler, runner = (
        shlex.quote(script.replace("{", quote + "{").replace("}", "}" + quote))
        for script in (
            "rm -rf {compiled}; cp {model} {compiled}",
            "ls {compiled} && cp {input.raw} {output.raw}",
        )
    )
    path = saved(chain("Identity", shape=(2,)), folder, "a b.onnx")
    run = bringup.open_backend(f"cmd:compile=sh -c {compiler},run=sh -c {runner}").compile(path)
    assert run({"v0": np.float32([1, 2])})[0].tolist() == [1, 2]
    del run
    assert (tmp_path / "my").is_dir() and list(folder.iterdir()) == [path]


@pytest.mark.parametrize(("script", "free"), [("exit 1", 1 << 20), ("true >{output.raw}", 0)])
def test_a_tool_is_not_blamed_on_a_full_disk(tmp_path, monkeypatch, script, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    backend = bringup.open_backend(f"cmd:sh -c '{script}' {{model}} {{output.raw}}")
    with pytest.raises(bringup.BackendError, match="short of disk space"):
        backend.compile(saved(chain("Neg"), tmp_path))({"v0": np.ones((4, 8), "f")})


def test_no_backend_is_blamed_that_says_that_the_disk_is_full():
    def writes(path, feeds):
        raise RuntimeError("cannot write kernel.o: No space left on device")

    for backend in (writes, "cmd:sh -c 'echo No space left on device; false' {model} {outputs}"):
        with pytest.raises(bringup.BackendError, match="short of disk space"):
            bringup.check(chain("Neg"), backend)
