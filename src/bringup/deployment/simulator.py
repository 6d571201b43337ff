"""`sim`: a backend that runs what a target takes in the target's number formats, or all of a model in one."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bringup.backends.abilities import WorkTaken
from bringup.backends.base import Backend, Runner
from bringup.backends.composite import Composite, blaming
from bringup.backends.ort import NO_SPINNING, Reference
from bringup.backends.ort_sessions import compile_ort
from bringup.backends.registry import COMPOSED
from bringup.backends.reopening import opening_by_spec
from bringup.backends.work_taken import work_in
from bringup.deployment.invocations import Invocations, of_every_node, on_target
from bringup.deployment.readings import watch
from bringup.deployment.simulated import SimulatedGraph
from bringup.errors import BackendError
from bringup.graph.collector import collector_paused
from bringup.graph.copy import copy_model
from bringup.graph.external import in_memory, reference_to
from bringup.graph.load import load
from bringup.graph.protos import to_proto
from bringup.ort_corrections import corrected, may_need_correcting
from bringup.results.simulation import Simulation
from bringup.targets.formats import format_name, relative_step
from bringup.targets.numbers import Numbers, parse_format
from bringup.targets.registry import find_target
from bringup.text import quote


class Simulator(Composite):
    name = "sim"
    known_options = COMPOSED[name]

    def __init__(self, options: Mapping[str, str] | None = None) -> None:
        super().__init__(options)
        if ("target" in self.options) == ("format" in self.options):
            raise BackendError(
                "sim needs a target or else a format, as in sim:target=hlscnn, sim:target=FILE.toml or "
                "sim:format=float16."
            )
        if self.options.get("match", "flexible") not in ("exact", "flexible"):
            raise BackendError("sim: match must be exact or flexible.")
        self._target: str | None = None
        if "format" in self.options:
            kind = parse_format(self.options["format"])
            self._title = format_name(kind)
            self._numbers = Numbers(weights=kind, activations=kind)
            return
        target = find_target(given := self.options["target"])
        if target.numbers == Numbers():
            raise BackendError(
                f"The target {quote(target.name)} declares no number format, so there is nothing to "
                "simulate. Give its file a [numbers] table."
            )
        self._title = target.label
        self._numbers = target.numbers
        self._target = str(Path(given).absolute()) if target.file else given  # A script may run elsewhere.

    @property
    def parts(self) -> Sequence[Backend]:
        return [Reference()]

    @property
    def spec(self) -> str:
        """What opens it from any folder."""
        if self._target is None:
            return f"sim:format={self._title}"
        return f"sim:target={self._target},match={self.options.get('match', 'flexible')}"

    def opening(self, variable: str) -> list[str]:
        return opening_by_spec(variable, self.spec)

    @property
    def rounding(self) -> float:
        return max(relative_step(kind) for kind in vars(self._numbers).values() if kind is not None)

    @property
    def is_concurrent(self) -> bool:
        return True

    @property
    def falls_back_on(self) -> str:
        return "" if self._target is None else "the reference"

    def work_taken(self, path: Path, feeds: Mapping[str, Any]) -> WorkTaken:
        invocations = self._invocations(path)
        return work_in(invocations.model, (node for one in invocations.every for node in one.nodes))

    def sources(self) -> list[Path]:
        is_file = self._target is not None and Path(self._target).is_absolute()
        return [*super().sources(), *([Path(str(self._target))] if is_file else [])]

    @collector_paused()
    def compile(self, path: Path) -> Runner:
        return _compile(path, SimulatedGraph(self._invocations(path), self._numbers).plain())

    @collector_paused()
    def report(self, path: Path, feeds: Mapping[str, Any]) -> Simulation:
        return watch(self._title, self._invocations(path), self._numbers, partial(_compile, path), feeds)

    def _invocations(self, path: Path) -> Invocations:
        if self._target is None:
            return of_every_node(_load(path))
        return on_target(
            _load(path), find_target(self._target), flexible=self.options.get("match") != "exact"
        )


def _load(path: Path) -> ir.Model:
    """Load a model whose weights stay in their file, which edits of it can so share."""
    folder = path.resolve().parent

    def relative(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor) or not Path(tensor.path).is_relative_to(folder):
            return in_memory(tensor)
        return reference_to(
            tensor, str(Path(tensor.path).relative_to(folder)), tensor.offset or 0, str(folder)
        )

    return copy_model(load(path), relative)


def _compile(path: Path, model: ir.Model) -> Runner:
    data = to_proto(model).SerializeToString()
    # What rounds here is pairs of casts, which need no correction.
    data = (corrected(data) if may_need_correcting(path.read_bytes()) else None) or data
    with blaming(Reference(), compiling=True):
        runner = compile_ort(path.resolve(), "ORT_DISABLE_ALL", edited=data, config=NO_SPINNING)
    return blaming(Reference(), compiling=False)(runner)
