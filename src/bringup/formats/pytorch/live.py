"""A graph that `torch.compile` is running in this process, as a case to compare."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from bringup.formats.pytorch.tensors import to_numpy
from bringup.values.arrays import Value
from bringup.values.case import Case


def copies(inputs: Sequence[Any]) -> list[Any]:
    return [value.detach().clone() if isinstance(value, torch.Tensor) else value for value in inputs]


def results_of(outputs: Any, inputs: Sequence[Any]) -> dict[str, Value]:
    """Dynamo makes inputs of a module's buffers, so the inputs after a call are all that it can change."""
    leaves = [leaf for leaf in pytree.tree_leaves(outputs) if leaf is not None]
    return {
        "outputs": [to_numpy(torch.as_tensor(leaf)) for leaf in leaves],
        "inputs after the call": [to_numpy(value) for value in inputs if isinstance(value, torch.Tensor)],
    }


def eager_case(module: Callable[..., Any], inputs: Sequence[Any]) -> Case:
    """Run a graph eagerly, leaving the inputs and the random state as they were. The case has no model."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        state = torch.get_rng_state()
        own = copies(inputs)
        expected = results_of(module(*own), own)
        is_random = not torch.equal(state, torch.get_rng_state())
    nothing = ir.Model(ir.Graph([], [], nodes=[]), ir_version=10)
    return Case(nothing, {}, expected, frozenset(expected if is_random else ()))
