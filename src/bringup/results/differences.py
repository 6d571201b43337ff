"""How a tensor differs from the expected one."""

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
