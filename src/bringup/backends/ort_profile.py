"""Reading what ONNX Runtime's profiler wrote."""

import json
import re
import statistics
from collections import defaultdict
from pathlib import Path

from bringup.backends.abilities import KernelTime

_CHANGES_OF_LAYOUT = ("ReorderInput", "ReorderOutput")
_RESHAPE_FOR_GEMM = re.compile(r"gemm_(input|output)_reshape(_token_\d+)?")


def read_kernel_times(trace: Path, optimised: Path, runs: int) -> list[KernelTime]:
    """Return the median time of each node of the optimised model, over the last `runs` of the trace.

    The nodes in the body of an If or a Loop have events too. They are left out: their owner's holds them.
    """
    import onnx

    times: dict[str, list[float]] = defaultdict(list)
    for event in json.loads(trace.read_bytes()):
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            times[event["name"].removesuffix("_kernel_time")].append(event["dur"] / 1e6)
    nodes = {node.name: node for node in onnx.load(optimised, load_external_data=False).graph.node}
    made = {name for node in nodes.values() for name in node.output}
    # A MatMul and an Add become a Gemm between two new Reshapes, which have the model's names for its ends.
    added = {name: node for name, node in nodes.items() if _RESHAPE_FOR_GEMM.fullmatch(name)}
    before = {node.output[0]: node.input[0] for node in added.values() if "input" in node.name}
    after = {node.input[0]: node.output[0] for node in added.values() if "output" in node.name}
    kernels = []
    for name in filter(nodes.__contains__, times):
        node = nodes[name]
        seconds = statistics.median(times[name][-runs:])
        if name in added or node.op_type in _CHANGES_OF_LAYOUT:
            kernels.append(KernelTime(node.op_type, seconds))
            continue
        writes = [after.get(value, value) for value in node.output]
        # A node in the blocked layout loses the name of its output, and is itself named after that.
        names = (name, re.sub(r"(_bn|_mul)?_nchwc(_token_\d+)?$", "", name), *writes)
        reads = filter(made.__contains__, (before.get(value, value) for value in node.input))
        kernels.append(KernelTime(node.op_type, seconds, names, tuple(reads)))
    return kernels
