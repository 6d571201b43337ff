"""What fuzzing has seen so far. It guides the next cases, and is stored so that a later run goes on."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from bringup.errors import UsageError
from bringup.fuzzing.cases import Confidence
from bringup.output import write_text
from bringup.output_folder import OutputFolder
from bringup.stored import read_stored
from bringup.sweeping.result import CellFault, Outcome, Trial

STATE_FILE = "fuzz.json"
_FORMAT = 1
_REFUSALS = 3  # With no other outcome, for an operator to count as lacking at a type.
_MOST_TRIALS = 2000  # Distinct ones of a subject. Later ones are only counted, so that memory stays bounded.


class FuzzFinding(msgspec.Struct, frozen=True, rename={"confidence": "standing"}):
    fault: CellFault
    confidence: Confidence
    cause: str  # Equal for the failures that need no diagnosis of their own.


class Pending(msgspec.Struct, frozen=True, rename={"confidence": "standing"}):
    """A failing case that awaits its diagnosis."""

    number: int
    kind: str
    message: str
    confidence: Confidence
    cause: str


class _StoredSubject(msgspec.Struct, rename={"known_causes": "met"}):
    drawn: int
    effort: float
    trials: list[tuple[str, tuple[str, ...], Outcome, int]]
    findings: list[FuzzFinding]
    pending: list[Pending]
    diagnoses: dict[str, int]
    known_causes: list[str]


class _StoredState(msgspec.Struct):
    format: int
    key: str
    subjects: dict[str, _StoredSubject]
    passed_over: int = 0


@dataclass
class SubjectStats:
    """What was seen of one operator, one pattern, or the random graphs."""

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
    passed_over: int = 0  # Cases of earlier runs that are not drawn again, and whose results are not kept.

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
                if trial.outcome in ("right", "wrong", "disputed"):
                    ran.add((name, trial.dtype))
        return {use for use, number in failed.items() if number >= _REFUSALS} - ran

    def save(self, folder: OutputFolder) -> None:
        subjects = {}
        for name, one in self.subjects.items():
            trials = [(trial.dtype, trial.features, trial.outcome, n) for trial, n in one.trials.items()]
            subjects[name] = _StoredSubject(
                one.drawn,
                one.effort,
                trials,
                one.findings,
                one.pending,
                dict(one.diagnoses),
                one.known_causes,
            )
        stored = msgspec.to_builtins(_StoredState(_FORMAT, self.key, subjects, self.passed_over))
        with folder.replacing(STATE_FILE):
            write_text(folder.path / STATE_FILE, json.dumps(stored))

    @classmethod
    def read(cls, path: Path) -> FuzzState:
        stored = read_stored(path, _StoredState, ("format", _FORMAT), UsageError, "Move it, or use -o.")
        subjects = {}
        for name, one in stored.subjects.items():
            trials = Counter({Trial(dtype, features, way): n for dtype, features, way, n in one.trials})
            subjects[name] = SubjectStats(
                one.drawn,
                one.effort,
                trials,
                one.findings,
                one.pending,
                Counter(one.diagnoses),
                one.known_causes,
            )
        return cls(stored.key, subjects, stored.passed_over)
