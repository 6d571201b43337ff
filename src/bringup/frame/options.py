"""The arguments that jobs share. Importing this is cheap."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from bringup.errors import UsageError

if TYPE_CHECKING:
    from bringup.backends.registry import BackendSpec
    from bringup.values.given import Inputs, OneInput
    from bringup.values.metrics import MetricSpec


class Options(TypedDict, total=False):
    """Keyword arguments of `check` and `diagnose`. Each is the command's option of the same name."""

    inputs: Inputs | None
    params: OneInput | None
    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[int]]
    samples: int
    seed: int
    reference: BackendSpec
    rtol: float | None
    atol: float | None
    timeout: float | None
    budget: float | None
    memory_limit: float | None
    jobs: int | None
    device: str | None
    cache: bool
    metric: MetricSpec | None
    at_least: float | None
    judge: str | Sequence[str]
    steps: int | None
    feed: Mapping[str, str]
    special_values: bool


@dataclass(frozen=True)
class Settings:
    inputs: Inputs | None = None
    params: OneInput | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    samples: int = 1
    seed: int = 0
    reference: BackendSpec = "reference"
    rtol: float | None = None
    atol: float | None = None
    timeout: float | None = None
    budget: float | None = None
    memory_limit: float | None = None
    jobs: int | None = None
    device: str | None = None
    cache: bool = True
    metric: MetricSpec | None = None
    at_least: float | None = None
    judge: str | Sequence[str] = ()
    steps: int | None = None
    feed: Mapping[str, str] = field(default_factory=dict)
    special_values: bool = False

    def __post_init__(self) -> None:
        for name in ("timeout", "budget", "memory_limit"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise UsageError(
                    f"--{name.replace('_', '-')} must be a finite number above zero, not {value}."
                )
        if self.at_least is not None and (self.metric is None or not math.isfinite(self.at_least)):
            raise UsageError("--at-least takes a finite number, and needs a --metric, such as cosine.")
        if self.feed and self.steps is None:
            raise UsageError("--feed says what each step takes from the one before. Give --steps N too.")
        for name, low, high in (
            ("samples", 1, 10_000),
            ("steps", 1, 10_000),
            ("jobs", 1, 256),
            ("seed", 0, 2**63),
        ):
            if getattr(self, name) is not None and not low <= getattr(self, name) <= high:
                raise UsageError(f"--{name} must be from {low} to {high:,}, not {getattr(self, name)}.")


def listed(given: Any) -> list[Any]:
    """Take one thing where a list of them is expected."""
    return list(given) if isinstance(given, list | tuple | Set | Iterator) else [given]
