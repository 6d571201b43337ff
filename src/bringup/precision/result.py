"""What `compare` returns."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from bringup.results.drawings import Histogram
from bringup.results.samples import NotCompared, SampleResult
from bringup.results.verdict import Judged

Cause: TypeAlias = Literal[
    "mask",
    "outlier",
    "clipping",
    "too-few-steps",
    "overflow",
    "underflow",
    "other-weights",
    "other-nodes",
    "several",
    "does-not-run",
    "no-kernel",
]
_BLAME = dict.fromkeys(("mask", "outlier", "clipping"), "recipe")
_BLAME |= dict.fromkeys(("too-few-steps", "overflow", "underflow"), "format")
_BLAME |= dict.fromkeys(("several", "no-kernel"), "unknown")


def blame_of(cause: Cause) -> str:
    """`recipe`: other ranges would do better.

    `format`: it needs more bits. `edit`: it is no matter of rounding.
    """
    return _BLAME.get(cause, "edit")


@dataclass(frozen=True)
class LayerEffect:
    nodes: tuple[str, ...]  # Names in the original.
    ops: tuple[str, ...]
    value: str  # The one that they make.
    effect: (
        float  # The relative error of the outputs, if this layer alone is changed. It is at most 1: ruined.
    )
    cause: Cause
    blame: str  # See `blame_of`.
    explanation: str
    depth: float  # From 0, the original's first node, to 1.
    score: float | None = None  # The metric then, if one was asked for.
    is_input: bool = False  # Then `value` is an input of the model, and `nodes` are its readers.
    histogram: Histogram | None = field(default=None, repr=False, compare=False)

    @property
    def place(self) -> str:
        return self.value if self.is_input or not self.nodes else self.nodes[-1]

    @property
    def point(self) -> tuple[float, float]:
        return self.depth, self.effect


@dataclass(frozen=True)
class BackendShare:
    """Relative errors of the outputs, on the first samples."""

    backend: str
    error_on_reference: float  # The changed model's against the original: the loss that is not the backend's.
    error_on_backend: float
    own_error: float  # The changed model on the backend, against itself on the reference.
    is_rounding: bool  # Whether that is no more than rounding-sized noise explains.
    metrics_on_reference: dict[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class ModelComparison(Judged):
    verdict: Literal["pass", "fail", "undecided"]
    original: str
    changed: str
    reference: str
    criterion: str  # What the verdict goes by, in words.
    metrics: dict[str, float] = field(hash=False)  # Over all samples; on the backend, if one was named.
    layers: tuple[LayerEffect, ...]  # The worst first.
    first_difference: str | None  # The `place` of the first layer with any effect: its last node.
    aligned: int  # How many of the original's values were found in the changed model,
    values: int  # of how many.
    backend: BackendShare | None
    samples: tuple[SampleResult, ...]
    finished: bool  # False if the budget left layers unmeasured.
    seconds: float
    notes: tuple[str, ...]
    not_compared: tuple[NotCompared, ...] = ()


@dataclass(frozen=True)
class Tradeoff:
    """One model that `repair --original` tried."""

    remedies: int
    score: float  # On the samples of the search.
    bytes: int  # Of its weights.
    low_precision_share: float  # Of the multiply-adds: those still in the changed model's format.
    low_precision_kernels: int
    is_chosen: bool = False
