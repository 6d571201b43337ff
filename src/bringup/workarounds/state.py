"""What every step of a repair works with, and the record that the steps add to."""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from bringup.backends.base import Backend
from bringup.comparison.analysis import GraphAnalysis
from bringup.comparison.compare import Policy
from bringup.comparison.oracle import Oracle
from bringup.comparison.recording import record
from bringup.comparison.samples import Sample
from bringup.diagnosis.program import GraphProgram
from bringup.diagnosis.result import Fault
from bringup.formats.dialect import Dialect
from bringup.results.samples import Progress
from bringup.search.failure import is_fault
from bringup.values.case import Case
from bringup.workarounds.result import RejectedRewrite
from bringup.workarounds.setup import Setup


@dataclass(frozen=True)
class RepairState:
    oracle: Oracle  # Its graph is the original model's.
    backend_for: Callable[[Setup], Backend]
    on_progress: Callable[[Progress], None]
    policy: Policy  # That of `check`.
    faults: list[Fault] = field(default_factory=list)
    rejected: list[RejectedRewrite] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_low_precision(self) -> bool:
        return self.oracle.settings.rounding > 0

    @property
    def dialect(self) -> Dialect:
        return self.oracle.graph.dialect

    def announce(self, activity: str, nodes: int) -> None:
        self.on_progress(Progress(activity, nodes, self.oracle.runner.probes, len(self.faults)))

    def oracle_for(self, setup: Setup) -> Oracle:
        return self.oracle if setup == Setup() else self.oracle.using(variant=self.backend_for(setup))

    def works(self, case: Case, setup: Setup, attempts: int = 1) -> bool:
        """Say whether the backend, so set up, agrees on a case or only drifts."""
        return not is_fault(self.oracle_for(setup).using(attempts=attempts).judge(case))

    def program(self, model: ir.Model, sample: Sample) -> GraphProgram:
        """Record a model, so that it can be cut at a sample's sizes."""
        recording = record(self.oracle.reference, GraphAnalysis(model, self.dialect), sample.case.feeds)
        return GraphProgram(recording, dynamic=False)
