"""What `rewrite` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from bringup.results.samples import NotCompared
from bringup.results.verdict import Judged

if TYPE_CHECKING:
    pass

Stop = Literal["done", "max-rewrites", "budget"]


@dataclass(frozen=True)
class Firing:
    rule: str
    nodes: tuple[str, ...]  # Their names in the given model.
    approximate: bool


@dataclass(frozen=True)
class Skipped:
    """A rule's pattern fitted a node, and the rule gave a reason to leave it."""

    rule: str
    node: str
    reason: str


@dataclass(frozen=True)
class Equivalence(Judged):
    verdict: Literal["pass", "fail", "undecided"]
    message: str  # The first difference, or a caveat on a pass.
    samples: int
    inner_values: int  # Compared besides the outputs.
    max_error: float | None  # In the outputs.
    not_compared: tuple[NotCompared, ...] = ()


@dataclass(frozen=True)
class Change:
    rule: str  # A rule's name, `fold`, `barrier`, `opset-N`, `inline-functions` or `fix-dims`.
    nodes: tuple[str, ...]  # Empty for a change to the whole model.
