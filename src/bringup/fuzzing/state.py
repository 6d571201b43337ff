"""What fuzzing has seen so far. It guides the next cases, and is stored so that a later run goes on."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from bringup.output import write_text
from bringup.sweeping.report import from_json
from bringup.sweeping.result import CellFault, Trial

STATE_FILE = "fuzz.json"
_FORMAT = 1
_REFUSALS = 3  # With no other outcome, for an operator to count as lacking at a type.
_MOST_TRIALS = 2000  # Distinct ones of a subject. Later ones are only counted, so that memory stays bounded.


@dataclass(frozen=True)
class FuzzFinding:
    fault: CellFault
    confidence: int
    cause: str  # Equal for the failures that need no diagnosis of their own.


@dataclass(frozen=True)
class Pending:
    """A failing case that awaits its diagnosis."""

    number: int
    kind: str
    message: str
    confidence: int
    cause: str


@dataclass
class SubjectStats:
    drawn: int = 0
    effort: float = 0.0  # The subject with the least goes next.
    trials: Counter[Trial] = field(default_factory=Counter)
    findings: list[FuzzFinding] = field(default_factory=list)
    pending: list[Pending] = field(default_factory=list)
    diagnoses: Counter[str] = field(default_factory=Counter)  # By cause: those that brought nothing new.
    known_causes: list[str] = field(default_factory=list)  # The causes of its failures that others had found.

    def count(self, trial: Trial) -> None:
        has_room = trial in self.trials or len(self.trials) < _MOST_TRIALS
        self.trials[trial if has_room else replace(trial, features=())] += 1


@dataclass
class FuzzState:
    key: str  # Of all that the cases and their results depend on.
    subjects: dict[str, SubjectStats] = field(default_factory=dict)

    @property
    def cases(self) -> int:
        return sum(subject.trials.total() for subject in self.subjects.values())

    def best(self) -> dict[str, FuzzFinding]:
        """Return the surest finding of each cause."""
        found = (finding for subject in self.subjects.values() for finding in subject.findings)
        return {one.cause: one for one in sorted(found, key=lambda one: one.confidence)[::-1]}

    def refused(self) -> set[tuple[str, str]]:
        """Return each operator and type that the backend has never yet run, in several tries."""
        failed = Counter[tuple[str, str]]()
        ran = set()
        for name, subject in self.subjects.items():
            for trial, number in subject.trials.items():
                failed[name, trial.dtype] += number
                ran |= {(name, trial.dtype)} if trial.outcome in ("right", "wrong", "disputed") else set()
        return {use for use, number in failed.items() if number >= _REFUSALS} - ran

    def save(self, folder: Path) -> None:
        subjects = {
            name: {key: value for key, value in vars(one).items() if key != "known_causes"}
            | {"met": one.known_causes}
            | {key: list(map(asdict, getattr(one, key))) for key in ("findings", "pending")}
            | {"trials": [(trial.dtype, trial.features, trial.outcome, n) for trial, n in one.trials.items()]}
            for name, one in self.subjects.items()
        }
        write_text(
            folder / STATE_FILE, json.dumps({"format": _FORMAT, "key": self.key, "subjects": subjects})
        )

    @classmethod
    def read(cls, path: Path) -> FuzzState:
        stored = json.loads(path.read_bytes())
        if stored["format"] != _FORMAT:
            raise ValueError(f"its format is not {_FORMAT}")
        subjects = {
            name: SubjectStats(
                one["drawn"],
                one["effort"],
                Counter({Trial(dtype, tuple(features), way): n for dtype, features, way, n in one["trials"]}),
                [
                    FuzzFinding(**each | {"fault": from_json(CellFault, each["fault"])})
                    for each in one["findings"]
                ],
                [Pending(**each) for each in one["pending"]],
                Counter(one["diagnoses"]),
                one["met"],
            )
            for name, one in stored["subjects"].items()
        }
        return cls(stored["key"], subjects)
