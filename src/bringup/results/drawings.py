"""What the HTML reports draw. None of it is in the JSON."""

from dataclasses import dataclass

from bringup.results.differences import ErrorMap


@dataclass(frozen=True)
class Evidence:
    """What the HTML report draws of a fault."""

    nodes: tuple[tuple[str, str, bool], ...]  # Name, operator, and whether it is one of the fault's.
    edges: tuple[tuple[int, int], ...]
    expected: str
    actual: str
    error_map: ErrorMap | None


@dataclass(frozen=True)
class Histogram:
    """A tensor's values in the original, and the range and step of its format."""

    what: str
    low: float
    high: float
    counts: tuple[int, ...]
    grid_low: float
    grid_high: float
    step: float  # 0 for a float format.
