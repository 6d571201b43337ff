"""Running an FX graph once, to see what its calls really do: no schema covers every kind of target."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from bringup.formats.pytorch.eager import is_uninitialised


@dataclass(frozen=True)
class TensorFacts:
    dtype: torch.dtype
    shape: tuple[int, ...]
    layout: list[int] | None  # None when it is contiguous.


@dataclass
class Observed:
    results: dict[fx.Node, Any] = field(default_factory=dict)  # With TensorFacts in place of tensors.
    attributes: dict[fx.Node, Any] = field(default_factory=dict)
    random: set[fx.Node] = field(default_factory=set)
    mutates: dict[fx.Node, list[fx.Node]] = field(default_factory=dict)
    # A call that wrote to one input, and returned it or nothing: later readers of it mean the call.
    replaces: dict[fx.Node, fx.Node] = field(default_factory=dict)
    return_nothing: set[fx.Node] = field(default_factory=set)  # Those of them that returned nothing.
    # Whether something depends on a call by no edge: through a view, or a mode such as autocast.
    tangled: bool = False
    output: Any = None
    is_copying: bool = False
    # If so: copies of each result as it was made, and of each input that had changed when it was read.
    made: dict[fx.Node, Any] = field(default_factory=dict)
    read: dict[tuple[fx.Node, fx.Node], Any] = field(default_factory=dict)


def observe(module: fx.GraphModule, inputs: list[Any], *, copying: bool = False) -> Observed:
    observer = _Observer(module, copying)
    observer.seen.output = observer.run(*inputs, enable_io_processing=False)
    return observer.seen


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _copy(value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, value)


def _facts(tensor: torch.Tensor) -> TensorFacts:
    plain = tensor.is_contiguous() or 0 in tensor.stride()
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    return TensorFacts(tensor.dtype, tuple(tensor.shape), None if plain else order)


class _Observer(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, copying: bool) -> None:
        super().__init__(module)
        self._first_versions: dict[fx.Node, list[int]] = {}
        self.extra_traceback = False
        self.seen = Observed(is_copying=copying)
        self._versions: dict[fx.Node, list[int]] = {}

    def _version(self, node: fx.Node) -> list[int]:
        return [tensor._version for tensor in _tensors(self.env[node])]

    def run_node(self, n: fx.Node) -> Any:
        seen = self.seen
        sources = n.all_input_nodes
        before = {source: self._version(source) for source in sources}
        # Views share a version counter, so this finds writes through any of them.
        seen.tangled |= any(before[source] != self._versions[source] for source in sources)
        seen.tangled |= "autocast" in str(n.target) and n.op == "call_function"
        if seen.is_copying:
            for source in sources:
                if before[source] != self._first_versions[source]:
                    seen.read[n, source] = _copy(self.env[source])
        state = torch.get_rng_state()
        result = super().run_node(n)
        if n.op == "get_attr":
            seen.attributes[n] = result
            # The write would reach the user's own module.
            result = result.clone() if isinstance(result, torch.Tensor) else result
        if not torch.equal(state, torch.get_rng_state()) or (
            n.op != "call_module" and is_uninitialised(n.target)
        ):
            seen.random.add(n)
        if changed := [source for source in sources if self._version(source) != before[source]]:
            seen.mutates[n] = changed
            if len(changed) == 1 and (result is None or result is self.env[changed[0]]):
                seen.replaces[n] = changed[0]
                seen.return_nothing.update([n] if result is None else [])
                self._versions[changed[0]] = self._version(changed[0])
            else:
                seen.tangled = True
        self._versions[n] = self._first_versions[n] = [tensor._version for tensor in _tensors(result)]
        kept = self.env[seen.replaces[n]] if n in seen.replaces else result
        seen.results[n] = pytree.tree_map_only(torch.Tensor, _facts, kept)
        if seen.is_copying:
            seen.made[n] = _copy(kept)
        return result
