"""The rules of docs/architecture.md that import-linter cannot see."""

import ast
import subprocess
import sys
from pathlib import Path

import onnx

import bringup
from bringup.graph import operators
from tests.support.command import ROOT

SOURCE = Path(bringup.__file__).parent
TREES = {path.relative_to(SOURCE): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
CLASSES = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def names_in(node):
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def test_only_backends_and_the_wiring_test_a_backends_class():
    backends = {"Backend"}
    while more := {c.name for c in CLASSES if any(names_in(base) & backends for base in c.bases)} - backends:
        backends |= more
    assert {"Split", "Tvm", "Inductor"} <= backends
    testers = {
        path
        for path, tree in TREES.items()
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") in ("isinstance", "issubclass")
        if names_in(call.args[1]) & backends
    }
    assert {path for path in testers if path.parts[0] != "backends" and path.name != "wiring.py"} == set()


def test_only_formats_and_backends_know_how_an_fx_graph_is_held():
    knowing = {
        path for path, tree in TREES.items() if names_in(tree) & {"DOMAIN", "FxDialect", "is_untouched"}
    }
    assert {path.parts[0] for path in knowing} == {"formats", "backends"}


def test_a_diagnosis_loads_nothing_of_repair_offload_deployment_or_relay(tmp_path):
    code = (
        "import sys, bringup; model = sys.argv[1]; bringup.check(model); bringup.diagnose(model);"
        "print(*(name for name in sys.modules if name.startswith('bringup.')))"
    )
    command = [sys.executable, "-c", code, ROOT / "examples/scorer.onnxtxt"]
    loaded = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.split()
    unwanted = tuple(f"bringup.{name}" for name in ("workarounds", "targets", "deployment", "formats.relay"))
    assert "bringup.diagnosis.vetting" in loaded
    assert [name for name in loaded if name.startswith(unwanted)] == []


def test_the_table_of_traits_has_each_of_onnxs_operators_once():
    listed = [name for names in operators._ROWS for name in names.split()]
    assert sorted(listed) == sorted(
        {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    )
