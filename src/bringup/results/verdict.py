"""The one verdict. A pass is made here and nowhere else, from what was asked and what was compared."""

from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

from bringup.text import count

Passed = TypeVar("Passed", bound=str)
Failed = TypeVar("Failed", bound=str)

EXIT_STATUS = {
    **dict.fromkeys(("pass", "repaired", "unchanged", "rewritten", "measured", "found"), 0),
    **dict.fromkeys(("fail", "failed", "fault", "drift", "slow"), 1),
    "error": 2,
    "undecided": 3,
}


@dataclass(frozen=True)
class Coverage:
    """How many things of one kind a job was asked to compare, and how many of them it did."""

    what: str  # Such as "sample".
    asked: int
    compared: int
    why: str = ""  # What to say if it falls short: the cause, and the way out.

    @property
    def gap(self) -> str:
        if self.compared >= self.asked:
            return ""
        return self.why or f"Only {self.compared:,} of {count(self.asked, self.what)} could be compared."


@dataclass(frozen=True)
class Verdict:
    """It passes only on evidence: with no coverage, or one that asks for nothing, it is undecided."""

    coverage: tuple[Coverage, ...] = ()
    fails: bool = False
    doubts: tuple[str, ...] = ()  # Why what was compared does not settle it.

    @property
    def gaps(self) -> tuple[str, ...]:
        """All that stands between this and a pass, apart from a failure."""
        gaps = [*(one.gap for one in self.coverage), *self.doubts]
        if not any(gaps) and not any(one.compared for one in self.coverage):
            gaps.append("Nothing was compared.")
        return tuple(dict.fromkeys(filter(None, gaps)))

    @property
    def passes(self) -> bool:
        return not self.fails and not self.gaps

    def doubting(self, *doubts: str) -> Self:
        return replace(self, doubts=(*self.doubts, *filter(None, doubts)))

    def covering(self, *coverage: Coverage) -> Self:
        return replace(self, coverage=(*self.coverage, *coverage))

    def word(self, passed: Passed, failed: Failed) -> Passed | Failed | Literal["undecided"]:
        """Return it in a job's own words."""
        if self.fails:
            return failed
        return passed if self.passes else "undecided"


class Judged:
    """A result that has a verdict. It is true only if its command would exit with 0."""

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[vars(self)["verdict"]]

    def __bool__(self) -> bool:
        return self.exit_status == 0
