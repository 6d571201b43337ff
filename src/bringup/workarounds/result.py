"""What `repair` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bringup.diagnosis.result import Fault
from bringup.precision.result import Tradeoff
from bringup.results.rewrites import Change
from bringup.results.samples import NotCompared


@dataclass(frozen=True)
class RejectedRewrite:
    """A rewrite that the backend got right, but that does not compute what the model does."""

    rule: str
    nodes: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Proof:
    """The inputs on which the result agrees with the original model on the reference."""

    samples: int
    fresh: int  # How many of them had no part in finding the repair.
    sizes: int  # How many different sets of input shapes they have.
    drifting: int  # How many are outside the tolerance, by no more than rounding explains.
    max_error: float


@dataclass(frozen=True)
class Workload:
    """What still runs on the backend, and how fast, on the first sample."""

    nodes: int
    nodes_on_backend: int
    multiply_adds: int
    multiply_adds_on_backend: int
    seconds: float | None
    reference_seconds: float | None


@dataclass(frozen=True)
class Repair:
    verdict: Literal["repaired", "unchanged", "failed"]
    result: Path | None  # An .onnx file, or a folder. `run` and `check` take either.
    model: str
    backend: str
    reference: str
    rewrites: tuple[Change, ...]
    disabled: tuple[str, ...]  # The compiler's passes that are off.
    each_shape: bool  # Whether it works only if compiled for each shape of input.
    fallback_nodes: tuple[str, ...]  # These run on the reference.
    faults: tuple[Fault, ...]
    rejected: tuple[RejectedRewrite, ...]
    proof: Proof | None
    workload: Workload | None
    message: str  # Why it failed.
    finished: bool  # False when the budget ran out.
    probes: int
    seconds: float
    notes: tuple[str, ...]
    not_compared: tuple[NotCompared, ...] = ()
    # Nodes of disputed faults. They are left alone, and the proof takes the backend's word for them.
    disputed_nodes: tuple[str, ...] = ()
    metrics: dict[str, float] = field(default_factory=dict, hash=False)  # On the samples of the proof.
    # The rest is for a repair of accuracy. The two lists are for the user's own quantiser or converter.
    original: str | None = None
    nodes_to_exclude: tuple[str, ...] = ()
    node_block_list: tuple[str, ...] = ()
    tradeoffs: tuple[Tradeoff, ...] = ()
