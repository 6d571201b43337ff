"""How a tensor differs from the expected one."""

import math
from dataclasses import dataclass
from typing import Literal

from bringup.text import quote

Scalar = float | int | str


@dataclass(frozen=True)
class Difference:
    """How one output compares, and its worst element."""

    output: str
    kind: Literal["wrong-value", "wrong-shape"] | None  # None when it agrees.
    expected_type: str
    actual_type: str
    size: int = 0
    wrong: int = 0
    max_error: float = 0.0
    index: tuple[int, ...] | None = None
    expected: Scalar | None = None
    actual: Scalar | None = None
    rtol: float = 0.0
    atol: float = 0.0

    @property
    def excess(self) -> float:
        """How many times its tolerance the worst element is off. Errors of other outputs compare by this."""
        if self.kind is None:
            return 0.0
        size = abs(self.expected) if isinstance(self.expected, float) else 0.0
        allowed = self.atol + self.rtol * size
        if self.kind == "wrong-shape" or not allowed > 0 or math.isnan(ratio := self.max_error / allowed):
            return math.inf
        return ratio

    def __str__(self) -> str:
        if self.kind == "wrong-shape":
            return f"{quote(self.output)} is {self.actual_type}, expected {self.expected_type}"
        return (
            f"{quote(self.output)}: {self.wrong:,} of {self.size:,} values differ; at "
            f"{list(self.index or ())} expected {show(self.expected)}, got {show(self.actual)}"
        )


def show(value: Scalar | None) -> str:
    return (
        f"{value:.7g}" if isinstance(value, float) else quote(value) if isinstance(value, str) else str(value)
    )


@dataclass(frozen=True)
class ErrorMap:
    output: str
    shape: tuple[int, ...]
    wrong: int
    cells: tuple[tuple[float, ...], ...]
