"""A backend that runs some nodes of a model on other backends, and the rest on a host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bringup.backends.abilities import WorkTaken
from bringup.backends.base import Backend, Runner
from bringup.backends.composite import Composite, host_among, parts_under_test
from bringup.backends.reopening import opening_of, opening_of_split
from bringup.errors import BackendError
from bringup.text import count, listing, quote, suggest

if TYPE_CHECKING:
    import onnx_ir as ir

    from bringup.graph.partition import Piece


def region_names(model: ir.Model, node: ir.Node) -> tuple[str, ...]:
    """Return the name of the region that a node calls and that of its target, or nothing."""
    from bringup.graph.partition import TARGET

    function = model.functions.get(node.op_identifier())
    if function is None or not node.domain.startswith("bringup."):
        return ()
    label = function.metadata_props.get(TARGET) or node.metadata_props.get(TARGET)
    return function.name, (label or node.domain.removeprefix("bringup.")).partition(":")[0]


class Split(Composite):
    """`nodes` places nodes by name. `regions` places those of a partitioned model, by name or by target.

    Pieces with open shapes are compiled as `run` would compile them.
    With `tests_host`, as in a repair, the host is the backend under test and the others stand in for it.
    """

    def __init__(
        self,
        host: Backend,
        *,
        nodes: Mapping[str, Backend] | None = None,
        regions: Mapping[str, Backend] | None = None,
        tests_host: bool = False,
    ) -> None:
        self.name = "split"
        super().__init__()
        self.host = host
        self.nodes = dict(nodes or {})
        self.regions = dict(regions or {})
        self.tests_host = tests_host
        self.has_integer_kernels = any(part.has_integer_kernels for part in self.parts)
        if other := next((part for part in self.parts if part.takes != self.takes), None):
            raise BackendError(f"split: {other.label} does not take ONNX. Choose another backend.")

    @property
    def parts(self) -> Sequence[Backend]:
        return list(dict.fromkeys([self.host, *self.regions.values(), *self.nodes.values()]))

    @property
    def _tested(self) -> list[Backend]:
        return [self.host] if self.tests_host else parts_under_test(self.parts)

    @property
    def falls_back_on(self) -> str:
        return host_among(self.parts, self._tested)

    def work_taken(self, path: Path, feeds: Mapping[str, Any]) -> WorkTaken:
        from bringup.backends.work_taken import together
        from bringup.deployment.variants import at_shapes_of, work_taken_of
        from bringup.graph.load import load

        pieces = self.pieces(at_shapes_of(load(path), feeds))
        return together(
            [work_taken_of(part, piece.model, feeds) for part, piece in pieces if part in self._tested]
        )

    def opening(self, variable: str) -> list[str]:
        return opening_of_split(variable, self.host, self.nodes, self.regions, opening_of)

    @property
    def label(self) -> str:
        def entry(key: str, backend: Backend) -> str:
            return f"{key}=[{backend.label}]" if "," in backend.label else f"{key}={backend.label}"

        entries = [entry(key, backend) for key, backend in self.regions.items()]
        for backend in dict.fromkeys(self.nodes.values()):
            names = [name for name, chosen in self.nodes.items() if chosen is backend]
            entries.append(
                entry(f"node:{names[0]}" if len(names) == 1 else count(len(names), "node"), backend)
            )
        return f"split:{','.join([*entries, entry('host', self.host)])}"

    @property
    def identity(self) -> str:
        return f"{super().identity} at {[(key, self.parts.index(part)) for key, part in self.nodes.items()]}"

    def preload(self) -> None:
        super().preload()
        import bringup.deployment.variants  # noqa: F401

    def admit(self, model: ir.Model) -> None:
        regions = list(
            dict.fromkeys(name for node in model.graph for name in region_names(model, node)[::-1])
        )
        if unknown := [key for key in self.regions if key not in regions]:
            way = (
                f"It has {listing(regions)}." if regions else "Partition it first, with `bringup offload -o`."
            )
            raise BackendError(f"split: the model has no region or target {quote(unknown[0])}. {way}")
        names = {node.name or "" for node in model.graph}
        if unknown := [key for key in self.nodes if key not in names]:
            raise BackendError(
                f"split: the model has no node {quote(unknown[0])}.{suggest(unknown[0], names)}"
            )

    def pieces(self, model: ir.Model) -> list[tuple[Backend, Piece]]:
        """Cut a model, which may be changed on the way, and return each piece with its backend."""
        from dataclasses import replace

        from bringup.deployment.specialise import fold_shapes
        from bringup.graph.opsets import inline_functions
        from bringup.graph.partition import drop_unused_domains, partition
        from bringup.graph.shapes import dims_of, is_static
        from bringup.graph.walk import real_inputs

        sides = {backend: side for side, backend in enumerate(self.parts)}

        def side_of(node: ir.Node) -> int:
            by_region = (self.regions[name] for name in region_names(model, node) if name in self.regions)
            return sides[self.nodes.get(node.name or "") or next(by_region, self.host)]

        # A shape that crossed a cut as data would keep the next piece from being compiled ahead of time.
        if all(is_static(dims_of(value)) for value in real_inputs(model.graph)):
            fold_shapes(model)
        found = []
        backends = list(sides)
        for piece in partition(model, side_of):
            if piece.model.functions:
                piece = replace(piece, model=inline_functions(piece.model))
                drop_unused_domains(piece.model)
            found.append((backends[piece.side], piece))
        return found

    def compile(self, path: Path) -> Runner:
        from bringup.deployment.pipeline import PieceRunner, chain
        from bringup.deployment.variants import runner_for
        from bringup.graph.load import load
        from bringup.graph.walk import name_of

        model = load(path)
        steps = [
            PieceRunner(backend, piece.inputs, piece.outputs, runner_for(backend, piece.model))
            for backend, piece in self.pieces(model)
        ]
        return chain(steps, list(map(name_of, model.graph.outputs)))
