"""Running PyTorch as the reference: plainly, or with the noise that any real backend has."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from bringup.values.noise import noise_sizes

_EXACT = re.compile(
    r"to_copy|cat|stack|clone|index|index_select|index_put|gather|embedding|where|masked_fill|relu|abs|neg|"
    r"clamp|max|min|amax|amin|maximum|minimum|max_?pool\w*|arg\w+|topk|sort|round|floor|ceil|trunc|sign|eq|ne|"
    r"lt|le|gt|ge|arange|zero\w*|ones\w*|full\w*|fill|tri[lu]|copy|pad|repeat|flip|roll|tensor"
)
# These may return their input itself, or no tensor. A noisy copy would cut the link to the input's memory.
_PASSED_ON = re.compile(r"[gs]et(item)?|float|half|double|bfloat16|type(_as)?|cpu|\w*dropout\w*|size|dim|len")
_ROUNDS_ONCE = re.compile(r"[ir]?(add|sub|mul|(true)?div|sqrt)")
_APPROXIMATED = re.compile(r"sigmoid|tanh|erf|gelu|silu|softplus|mish|elu|sin|cos|log")
_SUMS = re.compile(r"mm|matmul|linear|sum|mean|var|std|norm|softmax|attention|avg|dot")
_DRAWS = 8191


def _name_of(target: Any) -> str:
    return str(getattr(target, "__name__", target)).partition(".")[0]


def is_uninitialised(target: Any) -> bool:
    return re.fullmatch(r"(new_)?empty(_like|_strided|_permuted)?", _name_of(target)) is not None


class EagerMode(TorchFunctionMode):
    """With a `rounding`, even of 0, every inexact call is a little off."""

    def __init__(self, rounding: float | None) -> None:
        super().__init__()
        self._rounding = rounding
        self._random = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(func)
        kwargs = kwargs or {}
        if is_uninitialised(func):
            # Real garbage could be NaN, and blind all that follows. Random bits show what depends on it.
            made = func(*args, **kwargs)
            return made.copy_(torch.rand(made.shape) < 0.5)
        plain = name.strip("_").removeprefix("foreach_")
        # A backend of low precision rounds each input on the way in, so there no call is exact.
        is_exact = _EXACT.fullmatch(plain) and not self._rounding
        if self._rounding is None or is_exact or _PASSED_ON.fullmatch(plain) or _is_view(name):
            return func(*args, **kwargs)
        in_place = bool(re.search(r"[^_]_$|^__i", name) or kwargs.get("inplace") or "out" in kwargs)
        terms = _terms(plain, args)
        rounds_once = _ROUNDS_ONCE.fullmatch(plain) and not self._rounding
        if args and isinstance(args[0], torch.Tensor) and not in_place and not rounds_once:
            args = (self._shaken(args[0], terms, False), *args[1:])

        def shake(tensor: torch.Tensor) -> torch.Tensor:
            shaken = self._shaken(tensor, terms, bool(_APPROXIMATED.search(plain)))
            return tensor.copy_(shaken) if in_place else shaken

        return pytree.tree_map_only(torch.Tensor, shake, func(*args, **kwargs))

    def _shaken(self, tensor: torch.Tensor, terms: int, is_approximated: bool) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        size, bound = noise_sizes(torch.finfo(tensor.dtype).eps, self._rounding or 0.0, terms)
        wide = tensor if tensor.itemsize >= 4 else tensor.float()
        shaken = wide * self._draw(tensor, 1 - size, 1 + size)
        if is_approximated:
            shaken += self._draw(tensor, -bound, bound)
        largest = torch.finfo(tensor.dtype).max  # A mask of the lowest number must not become infinite.
        shaken = torch.where(tensor.isinf(), wide, shaken.clamp_(-largest, largest))
        return torch.empty_like(tensor).copy_(shaken)

    def _draw(self, like: torch.Tensor, low: float, high: float) -> torch.Tensor:
        """Drawing is slow, so a few numbers are repeated."""
        some = torch.empty(min(like.numel(), _DRAWS)).uniform_(low, high, generator=self._random)
        return some.repeat(like.numel() // _DRAWS + 1)[: like.numel()].view(like.shape)


@functools.cache
def _is_view(name: str) -> bool:
    packet: Any = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    return callable(packet) and any(getattr(packet, overload).is_view for overload in packet.overloads())


def _terms(name: str, args: Sequence[Any]) -> int:
    """Estimate how many numbers go into each element of a result."""
    tensors = [item for item in args if isinstance(item, torch.Tensor)]
    if "conv" in name and len(tensors) > 1:
        return math.prod(tensors[1].shape[1:])
    return max((size for tensor in tensors for size in tensor.shape), default=1) if _SUMS.search(name) else 1
