"""The user's program as `torch.compile` gets it, held as a model of one node.

Its outputs are all that a caller can see, since a compiler can get any of them wrong: what two calls
return, the inputs and the buffers after them, and which tensors share memory.
"""

import copy
import io
import os
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from bringup.formats.dialect import CALLS
from bringup.formats.pytorch import DOMAIN, EFFECT, RANDOM
from bringup.formats.pytorch.calls import pickler_for
from bringup.formats.pytorch.effects import shared_memory
from bringup.formats.pytorch.program import TorchProgram, named_leaves, tensors_in
from bringup.formats.pytorch.tensors import from_numpy, to_numpy
from bringup.graph.copy import Copier, graph_like
from bringup.user_code import own_modules
from bringup.values.arrays import Array, Feeds
from bringup.values.compare import EXACTLY, agree

_OP = "Program"
_CALLS = (1, 2)  # State that the first call leaves wrong shows in the second.
ALIASING = "shared memory"


def to_untouched(
    program: TorchProgram, graph: ir.Model, outputs: Sequence[str], written: Sequence[str]
) -> ir.Model:
    """`graph` is the same program as FX calls, and `written` names the tensors that it writes to."""
    module: Any = program.module
    if program.exported is not None:  # Its module does not survive pickling.
        torch.export.save(program.exported, module := io.BytesIO())
    # Unlike a plain pickle, `torch.save` keeps the strides of tensors and the memory that they share.
    pickling: Any = SimpleNamespace(__name__="pickle", Pickler=pickler_for(program.code_file))
    torch.save((module, program.args, program.kwargs), saved := io.BytesIO(), pickling)
    inputs = [Copier().value(value) for value in graph.graph.inputs]
    # A compiler may write to an input that the program leaves alone, so all of those are watched.
    watched = list(dict.fromkeys([*tensors_in(program.inputs()), *written]))
    names = [
        *outputs,
        *(f"{name} after the call" for name in watched),
        ALIASING,
        *(f"{name} of a second call" for name in outputs),
        *(f"{name} after a second call" for name in watched),
    ]
    attributes: dict[str, Any] = {
        "program": ir.Tensor(np.frombuffer(saved.getbuffer(), np.uint8)),
        "watched": ir.AttrStrings("watched", watched),
        "paths": ir.AttrStrings("paths", [os.path.abspath(entry) for entry in sys.path]),
    }
    if program.python_file:
        attributes["file"] = program.python_file
    node = ir.node(_OP, inputs, attributes, domain=DOMAIN, outputs=[ir.Value(name=name) for name in names])
    results = {*outputs, *(f"{name} of a second call" for name in outputs)}
    for value in (value for value in node.outputs if value.name not in results):
        value.metadata_props[EFFECT] = "1"
    if any(RANDOM in call.metadata_props for call in graph.graph):
        node.metadata_props[RANDOM] = "1"
    return ir.Model(
        graph_like(graph.graph, inputs, node.outputs, [node], []),
        ir_version=graph.ir_version,
        metadata_props={CALLS: str(len(graph.graph))},
    )


def is_untouched(model: ir.Model) -> bool:
    return any("program" in node.attributes for node in model.graph)


def run_untouched(model: ir.Model, compile_program: Callable[[Any], Any], feeds: Feeds) -> list[Array]:
    """Load the program afresh, so that its state is the user's, and compile it and call it twice."""
    attributes = model.graph[0].attributes
    sys.path += [entry for entry in attributes["paths"].as_strings() if entry not in sys.path]
    with own_modules(attributes.get_string("file")):
        return _called_twice(model, compile_program, feeds)


def _called_twice(model: ir.Model, compile_program: Callable[[Any], Any], feeds: Feeds) -> list[Array]:
    attributes = model.graph[0].attributes
    module, *example = torch.load(io.BytesIO(attributes["program"].as_tensor().tobytes()), weights_only=False)
    if isinstance(module, io.BytesIO):
        module = torch.export.load(module).module(check_guards=False)
    watches = any(EFFECT in value.metadata_props for value in model.graph.outputs)
    compiled = compile_program(module)
    results = list[torch.Tensor]()
    for call in _CALLS:
        args, kwargs = copy.deepcopy(example)
        program = TorchProgram(module, args, kwargs, "")
        for name, tensor in tensors_in(program.inputs()).items():
            if name in feeds and not agree(to_numpy(tensor), feeds[name], EXACTLY):
                tensor.copy_(from_numpy(feeds[name]))
        outputs = list(tensors_in(named_leaves(compiled(*args, **kwargs), "output")).values())
        after = program.tensors()
        watched = attributes["watched"].as_strings() if watches else ()
        results += [tensor.clone() for tensor in (*outputs, *(after[name] for name in watched))]
        if call == 1 and watches:
            results.append(shared_memory(outputs, [*outputs, *after.values()]))
    return list(map(to_numpy, results))
