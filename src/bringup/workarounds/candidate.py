"""A candidate repair: a model, and how the backend is set up to run it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from bringup.graph.walk import name_of
from bringup.results.rewrites import Change
from bringup.workarounds.setup import Setup


@dataclass(frozen=True)
class Candidate:
    model: ir.Model
    setup: Setup = field(default_factory=Setup)
    changes: tuple[Change, ...] = ()

    def rewritten(self, model: ir.Model, changes: Iterable[Change]) -> Candidate:
        return Candidate(model, self.setup, (*self.changes, *changes)).falling_back(())

    def falling_back(self, names: Iterable[str]) -> Candidate:
        """Put more nodes on the reference. Those that the model no longer has are forgotten."""
        wanted = {*self.setup.fallback_nodes, *names}
        nodes = tuple(name for name in map(name_of, self.model.graph) if name in wanted)
        return replace(self, setup=replace(self.setup, fallback_nodes=nodes))

    @property
    def is_empty(self) -> bool:
        return not self.changes and self.setup == Setup()
