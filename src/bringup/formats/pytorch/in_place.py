"""A program as graphs that keep its writes and views, for faults that need them.

The usual graph copies what a call writes to, so that every cut has one right answer on recorded values. These
do not. Any of their cuts is still a program, and eager PyTorch says what it should give.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import fx
from torch.utils import _pytree as pytree

from bringup.errors import ModelError
from bringup.formats.opened import TracedRun
from bringup.formats.pytorch import DOMAIN, EFFECTS, IN_PLACE
from bringup.formats.pytorch.encode import Encoder, placeholder_values
from bringup.formats.pytorch.observe import observe
from bringup.formats.pytorch.program import TorchProgram, explained, tensors_in, undisturbed
from bringup.formats.pytorch.tensors import from_numpy, to_numpy
from bringup.graph.walk import name_of, real_inputs
from bringup.values.arrays import Feeds
from bringup.values.case import Case


def traced_runs(program: TorchProgram, feeds: Feeds) -> Iterator[TracedRun]:
    """Yield the exported graph, whose names are those of the usual one, and then the graphs of Dynamo's."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (program.args, program.kwargs))
    program = replace(program, args=args, kwargs=kwargs)
    for name, tensor in tensors_in(program.inputs()).items():
        if name in feeds:
            tensor.detach().copy_(from_numpy(feeds[name]))
    own = isinstance(program.module, fx.GraphModule) and program.exported is None
    module: Any = program.module if own else program.export().module()
    with suppress(ModelError):  # With no such graph, the failure stays undecided.
        yield _traced(program, module, placeholder_values(program, module, own))
    with suppress(ModelError):
        if not own:
            for graph, given in _captured(program):
                yield _traced(program, graph, given)


def with_effects_seen(case: Case) -> Case:
    """Add a node whose outputs are what `call_twice` returns after the first call's."""
    graph = case.model.graph
    inputs = list(map(name_of, real_inputs(graph)))
    names = [
        *(f"{name} after the call" for name in inputs),
        *(f"{name} of a second call" for name in case.outputs),
        *(f"{name} after a second call" for name in inputs),
        "shared memory",
    ]
    node = ir.Node(DOMAIN, EFFECTS, [], outputs=[ir.Value(name=name) for name in names])
    graph.append(node)
    graph.outputs.extend(node.outputs)
    return replace(case, unchecked=frozenset())


def _captured(program: TorchProgram) -> list[tuple[fx.GraphModule, dict[str, Any]]]:
    """Return the graphs that `torch.compile` hands a backend, each with its inputs."""
    found = []

    def capture(module: fx.GraphModule, _: Any) -> Any:
        def run(*inputs: Any) -> Any:
            names = [node.name for node in module.graph.nodes if node.op == "placeholder"]
            found.append(
                (module, dict(zip(names, pytree.tree_map_only(torch.Tensor, _copy, inputs), strict=True)))
            )
            return module(*inputs)

        return run

    with explained(program.label, "cannot be traced"), undisturbed(program.module):
        torch.compile(program.module, backend=capture, dynamic=False)(*program.args, **program.kwargs)
    return found


def _traced(program: TorchProgram, module: fx.GraphModule, given: dict[str, Any]) -> TracedRun:
    with explained(program.label, "cannot be run as an FX graph"), undisturbed(program.module):
        module, given = _with_state_as_inputs(module, given)
        seen = observe(module, list(given.values()), copying=True)
        encoder = Encoder(module, seen, program)
        model = encoder.model(given, [])
    model.metadata_props[IN_PLACE] = "1"
    names = {node: name_of(value) for node, value in encoder.values.items()}
    return TracedRun(
        model,
        {names[n]: to_numpy(t) for n, t in seen.made.items() if n in names and isinstance(t, torch.Tensor)},
        {
            (reader.name, names[node]): to_numpy(tensor)
            for (reader, node), tensor in seen.read.items()
            if node in names and isinstance(tensor, torch.Tensor)
        },
        frozenset(node.name for node in seen.mutates),
    )


def _with_state_as_inputs(
    module: fx.GraphModule, given: dict[str, Any]
) -> tuple[fx.GraphModule, dict[str, Any]]:
    """Make inputs of the weights and buffers, as Dynamo does, so that a write to one shows like any other."""
    graph = fx.Graph()
    copies = dict[fx.Node, fx.Node]()
    state = dict[str, fx.Node]()
    given = dict(given)
    nodes = list(module.graph.nodes)
    for node in nodes:
        if node.op == "placeholder":
            copies[node] = graph.placeholder(node.name)
    for node in nodes:
        item = torch.fx.graph_module._get_attr(module, str(node.target)) if node.op == "get_attr" else None
        if isinstance(item, torch.Tensor):
            if node.target not in state:
                state[str(node.target)] = made = graph.placeholder(node.name)
                given[made.name if made.name not in given else f"self_{made.name}"] = _copy(item)
            copies[node] = state[str(node.target)]
    for node in nodes:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule(module, graph), given


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()
