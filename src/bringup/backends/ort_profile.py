"""Reading what ONNX Runtime's profiler wrote."""

from __future__ import annotations

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bringup.backends.abilities import KernelTime

if TYPE_CHECKING:
    from onnx import NodeProto

_CHANGES_OF_LAYOUT = ("ReorderInput", "ReorderOutput")
_RESHAPE_FOR_GEMM = re.compile(r"gemm_(input|output)_reshape(_token_\d+)?")
_BLOCKED = re.compile(r"(_bn|_mul)?_nchwc(_token_\d+)?$")
_INSIDE_FUNCTION = "_inlfunc_"  # The start of each name that comes of expanding a function.
_KERNEL = "_kernel_time"


def read_kernel_times(trace: Path, model: Path, optimised: Path, runs: int) -> list[KernelTime]:
    """Return the median time of each node of the optimised model, over the last `runs` of the trace.

    The nodes of an expanded function count as one, since the model has one node for them.
    """
    import onnx

    nodes = list(onnx.load(optimised, load_external_data=False).graph.node)
    own = {name for node in onnx.load(model, load_external_data=False).graph.node for name in node.output}
    made = {name for node in nodes for name in node.output}
    # A MatMul and an Add become a Gemm between two new Reshapes, which have the model's names for its ends.
    added = [node for node in nodes if _RESHAPE_FOR_GEMM.fullmatch(node.name)]
    before = {node.output[0]: node.input[0] for node in added if "input" in node.name}
    after = {node.input[0]: node.output[0] for node in added if "output" in node.name}
    kernels = []
    waiting = dict[str, list[KernelTime]]()  # The steps of a function so far, by the value that they lead to.
    for node, seconds in zip(nodes, _median_seconds(trace, nodes, runs), strict=True):
        if seconds is None:
            continue
        steps = [step for value in node.input for step in waiting.pop(value, ())]
        if _RESHAPE_FOR_GEMM.fullmatch(node.name) or node.op_type in _CHANGES_OF_LAYOUT:
            kernels.append(KernelTime(node.op_type, seconds))
            waiting[node.output[0]] = steps
            continue
        writes = [after.get(value, value) for value in node.output if value]
        # A node in the blocked layout loses the name of its output, and is itself named after that.
        stem = _BLOCKED.sub("", node.name)
        reads = filter(made.__contains__, (before.get(value, value) for value in node.input))
        steps.append(KernelTime(node.op_type, seconds, (node.name, stem, *writes), tuple(reads)))
        if all(_is_inside_function(name, own) for name in (writes if stem == node.name else [stem])):
            waiting[node.output[0]] = steps
        else:
            kernels.append(_joined(steps, own))
    return kernels + [_joined(steps, own) for steps in waiting.values() if steps]


def _is_inside_function(name: str, own: Container[str]) -> bool:
    return name.startswith(_INSIDE_FUNCTION) and name not in own


def _joined(steps: Sequence[KernelTime], own: Container[str]) -> KernelTime:
    return KernelTime(
        "+".join(dict.fromkeys(step.operator for step in steps)),
        sum(step.seconds for step in steps),
        tuple(name for step in steps for name in step.names if name),
        tuple(name for step in steps for name in step.reads or () if not _is_inside_function(name, own)),
    )


def _median_seconds(trace: Path, nodes: Sequence[NodeProto], runs: int) -> list[float | None]:
    """An unnamed node's events are called `OP_INDEX`, by an index that the saved model does not have.

    Nodes are saved in the order in which they run, so of those with one name or operator, the first in the
    trace is the first in the model.
    """
    times: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for event in _outer_events(trace, nodes):
        operator = event["args"]["op_name"]
        index = event["args"]["node_index"]
        times[event["name"].removesuffix(_KERNEL), operator, index].append(event["dur"] / 1e6)
    names = {node.name for node in nodes}
    medians: dict[tuple[str, str], list[float]] = defaultdict(list)
    for (name, operator, _), seconds in reversed(times.items()):
        medians[name if name in names else "", operator].append(statistics.median(seconds[-runs:]))
    return [left.pop() if (left := medians[node.name, node.op_type]) else None for node in nodes]


def _outer_events(trace: Path, nodes: Sequence[NodeProto]) -> list[dict[str, Any]]:
    """The nodes in an If or a Loop have events too, just before their owner's, which holds their time."""
    owners = {node.op_type for node in nodes if any(entry.HasField("g") for entry in node.attribute)}
    events = list[dict[str, Any]]()
    for event in json.loads(trace.read_bytes()):
        if event["cat"] == "Node" and event["name"].endswith(_KERNEL):
            while event["args"]["op_name"] in owners and events and events[-1]["ts"] > event["ts"]:
                events.pop()
            events.append(event)
    return events
