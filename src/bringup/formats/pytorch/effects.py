"""All that a caller can see of a graph that writes to its inputs.

Reproducers hold copies of these functions, so they follow the rule in backends/scripts.py.
"""

from typing import Any


def shared_memory(outputs: Any, others: Any) -> Any:
    """Say, for each output and each other tensor, whether a write to one would change the other."""
    import numpy as np
    import torch

    def bytes_of(tensor: Any) -> Any:
        same_size = getattr(torch, f"int{8 * tensor.itemsize}", None)
        return (tensor.detach().view(same_size) if same_size and not tensor.is_complex() else tensor).numpy()

    shares = [np.shares_memory(bytes_of(a), bytes_of(b)) for a in outputs for b in others]
    return torch.tensor(shares, dtype=torch.bool).reshape(len(outputs), len(others))


def call_twice(function: Any, inputs: Any) -> list[Any]:
    """Return the outputs and the inputs after each of two calls, and which of them share memory."""
    seen = []
    for _ in range(2):
        outputs = function(*inputs)
        outputs = list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]
        seen += [tensor.clone() for tensor in (*outputs, *inputs)]
    return [*seen, shared_memory(outputs, [*outputs, *inputs])]
