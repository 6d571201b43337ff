"""`sim:target=NAME`: a backend that runs what a target takes in the target's number formats."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bringup.backends.base import Backend, Runner
from bringup.backends.composite import Composite
from bringup.backends.ort import Reference
from bringup.deployment.simulated import Simulated
from bringup.errors import BackendError
from bringup.results.simulation import Simulation
from bringup.targets.formats import relative_step
from bringup.targets.registry import find_target
from bringup.text import quote


class Simulator(Composite):
    name = "sim"
    known_options = ("target", "match")

    def __init__(self, options: Mapping[str, str] | None = None) -> None:
        super().__init__(options)
        if "target" not in self.options:
            raise BackendError("sim needs a target, as in sim:target=hlscnn or sim:target=FILE.toml.")
        if self.options.get("match", "flexible") not in ("exact", "flexible"):
            raise BackendError("sim: match must be exact or flexible.")
        target = find_target(self.options["target"])
        self._formats = [kind for kind in vars(target.numbers).values() if kind is not None]
        if not self._formats:
            raise BackendError(
                f"The target {quote(target.name)} declares no number format, so there is nothing to "
                "simulate. Give its file a [numbers] table."
            )
        given = self.options["target"]
        self._target = str(Path(given).absolute()) if target.file else given  # A script may run elsewhere.

    @property
    def parts(self) -> Sequence[Backend]:
        return [Reference()]

    @property
    def arguments(self) -> tuple[str, ...]:
        return (f"sim:target={self._target},match={self.options.get('match', 'flexible')}",)

    @property
    def rounding(self) -> float:
        return max(map(relative_step, self._formats))

    def sources(self) -> list[Path]:
        return [*super().sources(), *([Path(self._target)] if Path(self._target).is_absolute() else [])]

    def compile(self, path: Path) -> Runner:
        return self._simulated(path).run

    def report(self, path: Path, feeds: Mapping[str, Any]) -> Simulation:
        return self._simulated(path).watch(feeds)

    def _simulated(self, path: Path) -> Simulated:
        return Simulated(path, find_target(self._target), flexible=self.options.get("match") != "exact")
