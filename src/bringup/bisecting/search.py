"""One bisection: learn the fault from the bad end, check the good end, and narrow what lies between."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from bringup.backends.base import Backend
from bringup.bisecting.line import BuildLine, NamedBuild
from bringup.bisecting.result import BuildTrial
from bringup.bisecting.trials import BuildTester, KnownFault, UnusableError
from bringup.errors import OutOfTimeError, UndecidedError, UsageError
from bringup.search.failure import Failure
from bringup.search.minimise import shortest_prefix
from bringup.text import shorten


@dataclass(frozen=True)
class Narrowed:
    failure: Failure
    before: str
    candidates: tuple[str, ...]
    trials: tuple[BuildTrial, ...]
    finished: bool


def narrow_line(
    line: BuildLine, trials: BuildTester, vet: Callable[[str, Failure], None], show: Callable[[str], None]
) -> Narrowed:
    """`vet` gets the bad end's name and failure, and raises if that is not the fault that the user means."""
    show(f"Trying {line.bad.name}, the bad end")
    trials, known, bad = _learn_fault(line.bad, trials)
    vet(line.bad.name, known.failure)
    show(f"Trying {line.good.name}, the good end")
    _require_good(good := trials.judge(line.good, known))
    tried = {bad.build: bad, good.build: good}
    boundary = Boundary(len(line.builds))
    finished = True

    def has_changed(place: int) -> bool | None:
        build = line.builds[place]
        show(f"Trying {build.name}, with {boundary.high - boundary.low - 1} left between the ends")
        trial = tried[build.name] = trials.judge(build, known)
        return None if trial.status == "skipped" else (trial.status == "good") == line.seeks_fix

    try:
        boundary.narrow(has_changed)
    except OutOfTimeError:
        finished = False
    names = [build.name for build in line.builds]
    return Narrowed(
        known.failure,
        names[boundary.low],
        tuple(names[boundary.low + 1 : boundary.high + 1]),
        tuple(tried[name] for name in names if name in tried),
        finished,
    )


def _learn_fault(build: NamedBuild, trials: BuildTester) -> tuple[BuildTester, KnownFault, BuildTrial]:
    try:
        backend, form = trials.set_up(build)
        first = trials.failing(backend, form)
        if first is None or first.failure is None:
            raise UsageError(
                f"The bad end, {build.name}, agrees with the reference, or differs only by rounding. "
                "Give as --bad one that has the fault, and the inputs and options that show it."
            )
        trials = trials.of_sample(first)
        outcomes = trials.repeated(backend, form, first)
    except UnusableError as error:
        raise UsageError(f"The bad end, {build.name}, {_sentence(str(error))} Give another --bad.") from None
    steady = KnownFault(first, first.failure, trials.check.policy.tolerance)
    for known in (steady, replace(steady, has_steady_values=False)):
        if all(outcome and known.is_shown_by(outcome) for outcome in outcomes):
            # An older header must not be what cures the fault, or every old build would look good.
            older = trials.forms[trials.forms.index(form) + 1 :]
            forms = [form, *(one for one in older if _shows(known, trials, backend, one))]
            trial = replace(
                trials.described(build, backend, form), status="bad", message=known.failure.message
            )
            return replace(trials, forms=forms), known, trial
    raise UndecidedError(
        f"The bad end, {build.name}, does not fail in the same way in every run, so a build that passes "
        "would prove nothing. Find inputs on which it always fails."
    )


def _shows(known: KnownFault, trials: BuildTester, backend: Backend, form: ir.Model) -> bool:
    with suppress(UnusableError):
        outcome = trials.failing(backend, form)
        return outcome is not None and known.is_shown_by(outcome)
    return False


def _require_good(trial: BuildTrial) -> None:
    if trial.status == "bad":
        raise UsageError(
            f"The good end, {trial.build}, has the fault too. Give a --good that is further from --bad."
        )
    if trial.status == "skipped":
        raise UsageError(f"The good end, {trial.build}, {_sentence(trial.message)} Give another --good.")


def _sentence(reason: str) -> str:
    return shorten(reason, 400).rstrip(".") + "."


class _SkippedError(Exception):
    pass


class Boundary:
    """Invariant: the build at `low` is before the change, and that at `high` is after it. Both were tried."""

    def __init__(self, length: int) -> None:
        self.low = 0
        self.high = length - 1
        self._skipped: set[int] = set()

    def narrow(self, has_changed: Callable[[int], bool | None]) -> None:
        """Go on until only builds that gave None lie between. If this raises, the invariant still holds."""

        def is_enough(places: list[int], size: int) -> bool:
            place = places[size - 1]
            if (changed := has_changed(place)) is None:
                self._skipped.add(place)
                raise _SkippedError
            self.low, self.high = (self.low, place) if changed else (place, self.high)
            return changed

        while between := [at for at in range(self.low + 1, self.high) if at not in self._skipped]:
            with suppress(_SkippedError):
                shortest_prefix(len(between) + 1, partial(is_enough, between))
