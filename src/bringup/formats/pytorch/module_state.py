"""The weights that an FX call keeps inside it: those of a module that it calls, or of a branch's body."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from torch import fx

from bringup.formats.pytorch.calls import FxCall, pack, unpack
from bringup.formats.pytorch.tensors import from_numpy, to_numpy
from bringup.values.arrays import Array
from bringup.values.case import StoredArray

_UNREADABLE = np.arange(2.0)  # Stands for state that is no plain tensor.


def arrays_in_call(node: ir.Node) -> Iterator[StoredArray]:
    if "call" not in node.attributes:
        return
    call = unpack(node)
    parts = list[object]()
    fx.node.map_aggregate((call.module, call.args, call.kwargs), parts.append)  # type: ignore[type-var]
    for module in (part for part in parts if isinstance(part, torch.nn.Module)):
        kind = type(module).__name__
        tensors = dict(_plain_tensors(module))
        for name, tensor in tensors.items():
            yield StoredArray(f"{kind}.{name}", to_numpy(tensor), partial(_put, node, call, tensor))
        for name in sorted(module.state_dict().keys() - tensors.keys()):  # Such as packed quantised weights.
            yield StoredArray(f"{kind}.{name}", _UNREADABLE, None)


def _plain_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for path, inner in module.named_modules(remove_duplicate=False):
        for name, item in (inner._parameters | inner._buffers | vars(inner)).items():
            if isinstance(item, torch.Tensor) and item.layout == torch.strided and not item.is_quantized:
                yield f"{path}.{name}".lstrip("."), item


def _put(node: ir.Node, call: FxCall, tensor: torch.Tensor, array: Array) -> None:
    # A new storage, since the old one may be a view's, and be saved whole.
    tensor.data = torch.empty_like(tensor.data).copy_(from_numpy(array))
    node.attributes["call"] = pack(call, None)
