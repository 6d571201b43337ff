"""What it costs to call a backend at all, as on a device or through a command. No node is charged with it."""

from dataclasses import dataclass, field

import numpy as np

from bringup.comparison.runner import BackendRunner, RunOptions
from bringup.formats.dialect import Dialect
from bringup.graph.walk import operations
from bringup.results.timing import Timing
from bringup.values.arrays import size_in_bytes
from bringup.values.case import Case
from bringup.workers.timing import Repeats

_TIMED = RunOptions(repeats=Repeats(0.05, 5, 10.0))
# By their number of inputs. Identity is none of them, since a backend may never call its device for that.
_TRIVIAL = {1: ("Relu", "Abs", "Neg"), 2: ("Add", "Mul", "Sub")}
_TRIVIAL_ON_MANY = ("Sum", "Max", "Min")  # Only ONNX has these.
_CONTROLS = 2  # The quicker counts, since a trivial operator may be the very one that is slow.
_FEW_ELEMENTS = 8
_MOST_EDGES = 64  # Each output of a trivial model reads each of its inputs.
_LEAST_MOVED_BYTES = 1 << 14  # Moving less takes no time that could be told from the noise.
_MOST_MOVED_BYTES = 1 << 25
_NOISE_SHARE = 0.1
# Where each call loads the model, its cost differs between operators by as much as itself, up to this.
_LOADING_NOISE_SECONDS = 2e-3


@dataclass(frozen=True)
class CallCost:
    seconds: float = 0.0
    spread: float = 0.0  # Of the middle half of the runs.

    @property
    def noise(self) -> float:
        """A node that seems to take less than this may take no time at all."""
        return max(_NOISE_SHARE * self.seconds, min(self.seconds, _LOADING_NOISE_SECONDS), 2 * self.spread)


@dataclass
class CallTimer:
    """Times models that compute next to nothing. Each is timed once, so make a new timer for new times."""

    runner: BackendRunner
    reference: BackendRunner
    dialect: Dialect
    _fixed: dict[tuple[object, ...], Timing | None] = field(default_factory=dict)
    _moving: tuple[int, float] = (0, 0.0)  # The most bytes that were moved, and the seconds for each.

    def cost_of(self, case: Case) -> CallCost | None:
        """Return the cost of a call with as many inputs, outputs and bytes. None if no trivial model runs."""
        most_inputs = _MOST_EDGES if self.runner.backend.takes == "onnx" else max(_TRIVIAL)
        inputs = max(1, min(len(case.feeds), most_inputs))
        outputs = min(len(case.outputs), _MOST_EDGES // inputs)
        own = {node.op_type for node in operations(case.model.graph)}
        trivial = sorted(_TRIVIAL.get(inputs, _TRIVIAL_ON_MANY), key=own.__contains__)
        timings = [self._trivial(op, inputs, outputs) for op in trivial[:_CONTROLS]]
        if not any(timings):
            timings = [self._trivial(op, 1, 1) for op in _TRIVIAL[1]]
        fixed = min(filter(None, timings), key=lambda timing: timing.seconds, default=None)
        if fixed is None:
            return None
        moved = size_in_bytes(case.feeds) + size_in_bytes(case.expected)
        return CallCost(fixed.seconds + moved * self._seconds_a_byte(moved), fixed.high - fixed.low)

    def _trivial(self, operator: str, inputs: int, outputs: int) -> Timing | None:
        key = operator, inputs, outputs
        if key not in self._fixed:
            self._fixed[key] = self._time(self.runner, operator, inputs, outputs, _FEW_ELEMENTS)
        return self._fixed[key]

    def _seconds_a_byte(self, moved: int) -> float:
        """Any node reads and writes memory, so moving counts only where it is slower than the reference's."""
        size = min(moved, _MOST_MOVED_BYTES)
        if self.runner is not self.reference and size > max(_LEAST_MOVED_BYTES, 4 * self._moving[0]):
            slower = self._copying(self.runner, size) - self._copying(self.reference, size)
            self._moving = size, max(0.0, slower) / size
        return self._moving[1]

    def _copying(self, runner: BackendRunner, size: int) -> float:
        few = self._time(runner, "Identity", 1, 1, _FEW_ELEMENTS)
        many = self._time(runner, "Identity", 1, 1, size // 8)  # Four bytes go in, and four come out.
        return max(0.0, many.seconds - few.seconds) if few and many else 0.0

    def _time(
        self, runner: BackendRunner, operator: str, inputs: int, outputs: int, elements: int
    ) -> Timing | None:
        # Not all alike, which a link might compress.
        array = np.random.default_rng(0).random((1, elements), np.float32)
        feeds = {f"x{number}": array for number in range(inputs)}
        model = self.dialect.control({f"y{number}": operator for number in range(outputs)}, feeds)
        return runner.run(model, [feeds], _TIMED).timing
