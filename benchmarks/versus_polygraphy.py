"""`bringup diagnose` and `polygraphy debug reduce`, side by side. Needs the `benchmarks` extra.

    python -m benchmarks.versus_polygraphy [WORD...]

Polygraphy's check script gets the true values at its cuts, runs the same backend code, and never imports
torch. Each cell is ours, then Polygraphy's.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import bringup
from benchmarks.measure import BRINGUP, header, measure, row
from bringup.backends.registry import resolve
from bringup.formats.registry import open_model
from bringup.graph.walk import operations
from tests.support import planted
from tests.support.real_faults import NAMES, UNSTEADY, bury, real_fault
from tests.support.real_models import MINILM, exported

CHECK = """
import os, signal, sys
sys.modules["torch"] = None
os.setpgid(0, 0)
if not (child := os.fork()):
    import numpy as np, onnx
{backend}
    open("probes", "a").write(".")
    true, graph = np.load("true.npz"), onnx.load("polygraphy_debug.onnx").graph
    actual = load("polygraphy_debug.onnx")({{info.name: true[info.name] for info in graph.input}})
    for got, want in zip(actual, (true[info.name] for info in graph.output)):
        if (got.shape, got.dtype) != (want.shape, want.dtype) or not np.allclose(got, want, 1e-3, 1e-4):
            os._exit(1)
    os._exit(0)
signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
signal.alarm({seconds})
os._exit(os.waitpid(child, 0)[1] != 0)
"""
PLANTED = """
from tests.support.planted import healthy, onnx, onnxruntime, wrong_together
import onnx
import onnxruntime
run = wrong_together([{node!r}])
"""
# Polygraphy runs the model for its shapes, and would die there of a fault in ONNX Runtime's optimiser.
POLYGRAPHY = """
import sys
sys.modules["torch"] = None
import onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
session = ort.InferenceSession
ort.InferenceSession = lambda model, **given: session(model, **given | {"sess_options": options})
from polygraphy.tools._main import main
sys.exit(main())
"""


def true_values(model, feeds, folder):
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output if name]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    onnx.save(exposed, folder / "exposed.onnx")
    return feeds | dict(zip(names, planted.healthy(folder / "exposed.onnx", feeds), strict=True))


def buried(name, folder):
    """Return the model, its inputs, the backend, and the arguments of a check that passes."""
    fault = real_fault(name)
    model, feeds = bury([fault])
    true = true_values(model, feeds, folder)
    healthy, result = onnx.ModelProto(), f"{name}/{fault.model.graph.output[0].name}"
    healthy.CopyFrom(model)
    del healthy.graph.node[:]
    healthy.graph.node.extend(node for node in model.graph.node if node.name not in fault.nodes)
    healthy.graph.input.append(onnx.helper.make_value_info(result, fault.model.graph.output[0].type))
    onnx.save(healthy, folder / "healthy.onnx")
    np.savez(folder / "healthy.npz", **feeds, **{result: true[result]})
    return model, feeds, fault.backend, ["healthy.onnx", "--inputs", "healthy.npz", "-b", fault.backend]


def pretrained(name, folder):
    ir_model = open_model(MINILM if name == "minilm" else exported(name)).model
    ids = np.random.default_rng(0).integers(1000, 9000, (1, 16))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    if name != "minilm":
        feeds = {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    nodes = [node for node in operations(ir_model.graph) if node.op_type in ("Conv", "MatMul")]
    root = str(Path(__file__).parents[1])
    source = f"import sys; sys.path.append({root!r})" + PLANTED.format(node=nodes[len(nodes) // 2].name)
    (folder / "planted.py").write_text(source)
    model = onnx.load_from_string(bringup.graph.to_bytes(ir_model))
    healthy = ["model.onnx", "--inputs", "inputs.npz", "-b", "planted.py:healthy"]
    return model, feeds, f"{folder}/planted.py:run", healthy


def compare(name, folder):
    model, feeds, backend, healthy = (buried if name in NAMES else pretrained)(name, folder)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **feeds)
    np.savez(folder / "true.npz", **true_values(model, feeds, folder))
    script = "\n".join(f"    {line}" for line in resolve(backend).script().splitlines())
    (folder / "check.py").write_text(CHECK.format(backend=script, seconds=20))
    (folder / "data.py").write_text(
        "import numpy\ndef load_data():\n    yield dict(numpy.load('inputs.npz'))\n"
    )

    check = measure([*BRINGUP, "check", *healthy], folder)
    assert check.output.startswith("PASS"), check.output
    diagnose = [*BRINGUP, "diagnose", "model.onnx", "--inputs", "inputs.npz", "-b", backend, "--json"]
    ours, again = (measure(diagnose, folder, folder / "cache") for _ in range(2))
    shapes = [f"{key}:{list(array.shape)}".replace(" ", "") for key, array in feeds.items()]
    reduce = ["debug", "reduce", "model.onnx", "-o", "reduced.onnx", "--data-loader-script", "data.py"]
    reduce += ["--model-input-shapes", *shapes, "--check", sys.executable, "check.py"]
    theirs = measure([sys.executable, "-c", POLYGRAPHY, *reduce], folder)
    assert (folder / "reduced.onnx").exists(), theirs.output
    report = json.loads(ours.output)
    left = sum(node.op_type != "Constant" for node in onnx.load(folder / "reduced.onnx").graph.node)
    row(
        name,
        f"{ours.wall:.1f} / {theirs.wall:.1f}",
        theirs.wall / ours.wall,
        f"{ours.cpu:.1f} / {theirs.cpu:.1f}",
        f"{report['probes']} / {len((folder / 'probes').read_text())}",
        f"{ours.megabytes:.0f} / {theirs.megabytes:.0f}",
        f"{sum(len(fault['nodes']) for fault in report['faults'])} / {left}",
        ours.wall / check.wall,
        f"{again.wall / ours.wall:.2f}",
    )
    return theirs.wall / ours.wall, ours.wall / check.wall, again.wall / ours.wall


def main():
    header("Fault", "Wall s", "Speed-up", "CPU s", "Probes", "Peak MB", "Nodes left", "Checks", "Repeat")
    results = {}
    for name in [*(name for name in NAMES if name != UNSTEADY), "resnet18", "minilm"]:
        if any(word in name for word in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as folder:
                results[name] = compare(name, Path(folder))
    if speeds := [result[0] for name, result in results.items() if name in NAMES]:
        print(
            f"\nBuried faults: speed-up {statistics.geometric_mean(speeds):.1f}, at least {min(speeds):.1f}"
        )
    for backend in ("tvm", "iree"):
        if some := [result for name, result in results.items() if name.startswith(backend)]:
            checks, repeat = (statistics.median(result[at] for result in some) for at in (1, 2))
            print(f"{backend}: median {checks:.1f} checks; a repeat takes {repeat:.2f} of the first")


if __name__ == "__main__":
    main()
