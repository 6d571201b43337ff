"""Real models through the installed command."""

import csv
import io
from pathlib import Path

import numpy as np
import onnx
import pytest

import bringup as library
from bringup import graph
from bringup.formats.registry import open_model
from bringup.formats.relay import load_relay
from bringup.graph.interface import fix_dims
from tests.formats.relay.support import plausible, run
from tests.rules.support import parse
from tests.support.command import bringup, shared
from tests.support.real_models import MINILM, exported

pytestmark = pytest.mark.toolchain

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
# Source ops; flexasr exact and flexible; hlscnn exact; vta exact; vta16's flexible dense.
COUNTS = {
    "efficientnet": (232, 0, 35, 35, 0, 9),
    "lstm_model": (578, 0, 36, 0, 36, 0),
    "mobilenet": (187, 0, 41, 40, 1, 34),
    "resmlp": (343, 0, 38, 0, 38, 0),
    "transformer": (872, 0, 66, 0, 66, 66),
    "resnet20": (73, 1, 22, 21, 2, 20),
    "resnet50_simplifyinference_from_pytorch": (709, 0, 54, 53, 1, 24),
    "resnet50_simplifyinference_from_onnx": (194, 0, 54, 53, 53, 24),
    "resnet50_simplifyinference_from_tf": (609, 0, 54, 53, 1, 24),
}


def assert_agree(original, path, feeds):
    for got, want in zip(run(path, feeds), run(original, feeds), strict=True):
        assert np.isfinite(want).all()
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * np.abs(want).max())


def test_the_counts_of_the_3la_models():
    files = [shared("relay") / f"{name}.relay" for name in COUNTS]
    options = "-t flexasr -t hlscnn -t vta -t vta16 --match exact --match flexible --json".split()
    rows = {
        (Path(r["model"]).stem, r["target"], r["match"]): r
        for r in bringup("offload", *files, *options).json["results"]
    }
    columns = [("flexasr", "exact"), ("flexasr", "flexible"), ("hlscnn", "exact"), ("vta", "exact")]
    for name, expected in COUNTS.items():
        last = rows[name, "vta16", "flexible"]
        middle = (rows[name, *column]["invocations"] for column in columns)
        assert (last["source_ops"], *middle, last["by_pattern"]["dense"]) == expected, name
    for row in rows.values():
        assert row["offloaded_ops"] + row["folded_ops"] + len(row["rejected"]) == row["source_ops"]


def test_an_lstm_is_one_invocation(tmp_path):
    model, pattern = (shared("relay") / f"lstm_{name}.relay" for name in ("model", "pattern"))
    options = [
        "-t",
        "flexasr",
        "--match",
        "exact",
        "--pattern",
        pattern,
        "-o",
        tmp_path / "out.onnx",
        "--json",
    ]
    done = bringup("offload", model, *options).json
    assert [(r["invocations"], r["offloaded_ops"], r["partitions"]) for r in done["results"]] == [(1, 566, 1)]
    assert done["check"]["verdict"] == "pass"


@pytest.mark.parametrize("name", COUNTS)
def test_a_relay_model_keeps_its_values(name, tmp_path):
    source, out = shared("relay") / f"{name}.relay", tmp_path / "out.onnx"
    model = load_relay(source)
    feeds = plausible(model)
    library.offload(source, ["vta16", "flexasr", "hlscnn"], out, check=False)
    assert_agree(model, out, feeds)
    assert library.rewrite(source, ["inference", "convolution", "linear", "expand"], out, check=False).fired
    assert_agree(model, out, feeds)


def test_resnet18_keeps_its_values(tmp_path):
    source, out = exported("resnet18"), tmp_path / "out.onnx"
    feeds = {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    for job in (
        ["offload", "-t", "vta16", "-t", "nnapi"],
        ["rewrite", "-r", "convolution,linear,lower,fold"],
    ):
        assert bringup(*job, source, "-o", out, "--json").json["check"]["verdict"] == "pass"
        assert_agree(source, out, feeds)


def test_minilm_is_blocked_by_erf_and_keeps_its_values(tmp_path):
    sizes = ["--dim", "batch_size=1", "--dim", "sequence_length=128", "-o", tmp_path / "out.onnx", "--json"]
    exact, loose = (
        bringup("offload", MINILM, "-t", "nnapi", *sizes, *more).json for more in ([], ["--approximate"])
    )
    assert (exact["results"][0]["partitions"], loose["results"][0]["partitions"]) == (7, 1)
    assert exact["results"][0]["blockers"][0]["op"] == "Erf"
    assert exact["check"]["max_error"] < 1e-4 < loose["check"]["max_error"]
    given = open_model(MINILM).model
    done = library.rewrite(fix_dims(given, {"batch_size": 2, "sequence_length": 16}), ["fold", "linear"])
    assert (done.verdict, done.check.verdict) == ("rewritten", "pass")


@pytest.mark.parametrize(("name", "as_written"), [("resnet50", 17), ("shufflenet", 14)])
def test_sum_no_longer_splits_a_model_on_nnapi(name, as_written):
    exact, flexible = library.offload(
        LIGHT / f"light_{name}.onnx", "nnapi", match=["exact", "flexible"]
    ).results
    assert (exact.partitions, [one.op for one in exact.blockers], flexible.partitions) == (
        as_written,
        ["Sum"],
        1,
    )


def test_a_partitioned_model_can_be_partitioned_again(tmp_path):
    first, second = tmp_path / "first.onnx", tmp_path / "second.onnx"
    model = parse("g (float[2] x) => (float[2] y) { a = Relu(x)  b = Erf(a)  y = Relu(b) }")
    library.offload(model, "nnapi", first)
    [result] = library.offload(first, "coreml", second).results
    assert (result.source_ops, result.partitions) == (3, 1)
    assert [one.domain for one in graph.load(second).graph] == ["bringup.coreml"]


def test_a_runtime_without_functions_runs_the_regions_expanded(tmp_path):
    text = (
        """g (float[1,2,4,4] x, float[3,2,3,3] w) => (float[1,3,2,2] y) { c = Conv(x, w)  y = Sum(c, c) }"""
    )
    library.offload(parse(text), ["flexasr", "nnapi"], tmp_path / "out.onnx", check=False)
    flat = library.rewrite(tmp_path / "out.onnx", "expand-function")
    assert (flat.check.verdict, flat.model.functions) == ("pass", {})
    assert library.check(flat.model, "openvino").verdict == "pass"


def test_names_stay_text_in_every_form_of_the_report(tmp_path):
    name = "=1+1|<b>[red].onnx"
    model = parse("g (float[2] x) => (float[2] y) { a = Relu(x)  y = Erf(a) }")
    model.graph[1].name = "\x1b[2J\nforged"
    graph.save(model, tmp_path / name)
    table, sheet, page = (
        bringup("offload", name, "-t", "nnapi", *more, cwd=tmp_path).out
        for more in (["--rejected"], ["--format", "csv"], ["--format", "markdown"])
    )
    assert name in table and "\\x1b[2J\\nforged: Erf" in table and "\x1b" not in table
    [row] = csv.DictReader(io.StringIO(sheet))
    assert (row["model"], row["invocations"], row["crossing_bytes"]) == (f"'{name}", "1", "16")
    assert page.splitlines()[2].startswith(r"| =1+1\|\<b\>\[red\].onnx | nnapi | flexible | 2 | 1 |")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "Give a target"),
        (["-t", "napi"], "Did you mean 'nnapi'"),
        (["-t", "nnapi:level=9"], "from 1 to 7"),
        (["-t", "vta", "-o", "m.onnx"], "overwrite the input"),
        (["-t", "vta", "--dim", "batch=1"], "no named dimension 'batch'"),
    ],
)
def test_bad_usage_exits_2(options, cause, tmp_path):
    graph.save(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    done = bringup("offload", "m.onnx", *options, cwd=tmp_path)
    assert (done.status, cause in done.err) == (2, True), done.err
