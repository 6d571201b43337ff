"""What `rewrite` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from bringup.results.verdicts import NotCompared

if TYPE_CHECKING:
    import onnx_ir as ir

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
class Equivalence:
    verdict: Literal["pass", "fail"]
    message: str  # The first difference, or a caveat on a pass.
    samples: int
    inner_values: int  # Compared besides the outputs.
    max_error: float | None  # In the outputs.
    not_compared: tuple[NotCompared, ...] = ()


@dataclass(frozen=True)
class Rewrite:
    verdict: Literal["rewritten", "unchanged", "failed"]
    model: ir.Model | None = field(repr=False)  # None if it failed the check.
    output: Path | None
    stopped: Stop
    nodes_before: int
    nodes_after: int
    fired: tuple[Firing, ...]
    skipped: tuple[Skipped, ...]
    check: Equivalence | None  # None if nothing fired, or no check was wanted.
    notes: tuple[str, ...]
