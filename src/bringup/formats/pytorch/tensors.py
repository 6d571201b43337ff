"""Tensors to and from numpy, with the types that only ml_dtypes gives numpy."""

from typing import Any

import numpy as np
import torch


def to_numpy(tensor: torch.Tensor) -> Any:
    """Return an array that shares the tensor's memory where it can."""
    import ml_dtypes

    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    name = str(tensor.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return tensor.numpy()
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy().view(getattr(ml_dtypes, name))


def from_numpy(array: Any, layout: list[int] | None = None) -> torch.Tensor:
    """Return a copy. `layout` lists the axes as they lie in memory, the outermost first."""
    order = layout or list(range(array.ndim))
    copy = np.array(array.transpose(order), order="C")
    if array.dtype.isbuiltin == 2:
        tensor = torch.from_numpy(copy.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    else:
        tensor = torch.from_numpy(copy)
    return tensor.permute([order.index(axis) for axis in range(array.ndim)]) if layout else tensor
