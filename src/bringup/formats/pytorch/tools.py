"""Counting and cutting FX graphs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bringup.errors import UsageError

if TYPE_CHECKING:
    from torch import export, fx


def _module(model: fx.GraphModule | export.ExportedProgram) -> fx.GraphModule:
    import torch

    if isinstance(model, torch.export.ExportedProgram):
        return model.module(check_guards=False)
    if not isinstance(model, torch.fx.GraphModule):
        raise UsageError("Give an FX graph: torch.fx.symbolic_trace(module), or torch.export.export(...).")
    return model


def count_calls(model: fx.GraphModule | export.ExportedProgram) -> int:
    """Return how many nodes of an FX graph call a function, a method or a module."""
    return sum(node.op.startswith("call") for node in _module(model).graph.nodes)


def cut_after_call(model: fx.GraphModule | export.ExportedProgram, number: int) -> fx.GraphModule:
    """Return a new module that takes the same inputs, and returns the result of call `number`, from 1."""
    from torch import fx

    module = _module(model)
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    if not 1 <= number <= len(calls):
        raise UsageError(f"The graph has {len(calls)} calls, so it cannot be cut after call {number}.")
    kept = set(calls[:number])
    kept |= {source for node in kept for source in node.all_input_nodes}
    graph = fx.Graph()
    copies = dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        if node in kept or node.op == "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[calls[number - 1]])
    return fx.GraphModule(module, graph)
