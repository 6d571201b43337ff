"""One number for how near a model's outputs are to the expected ones. Higher is better."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from bringup.errors import UsageError
from bringup.output import expanded
from bringup.text import printable, quote, shorten, suggest
from bringup.user_code import find_function, is_python
from bringup.values.arrays import Array, Feeds, flatten, is_float, is_text, norm, widen

MetricFunction: TypeAlias = Callable[[Any, Any, Any], float]
MetricSpec: TypeAlias = str | MetricFunction
# float32 itself has no more. Without a limit, one exact sample would make any mean infinite.
MOST_DECIBELS = 150.0
_MASK = 1e30  # Models write "minus infinity" as the end of float32's range, or near it.
_NARROW_MASK = 1e4  # What float16 converters make of that.


def _pairs(expected: Feeds, actual: Feeds) -> Iterator[tuple[Array, Array]]:
    """Yield flat arrays without their masks and infinities, which would swamp any norm.

    Where the actual output lacks one of those, or has another shape, it is all NaN.
    """
    got = flatten(actual)
    for name, array in flatten(measurable(expected)).items():
        if name not in got or got[name].shape != array.shape or is_text(got[name].dtype):
            yield np.ones(1), np.full(1, np.nan)
            continue
        want, have = (
            np.concatenate([a.real, a.imag]) if np.iscomplexobj(a) else a for a in _wide(array, got[name])
        )
        if (is_plain := np.abs(want) < _MASK).all():
            yield want, have
            continue
        with np.errstate(all="ignore"):
            is_kept = (np.sign(want) * have >= _NARROW_MASK / 2) | (np.isnan(want) & np.isnan(have))
        yield (
            (want[is_plain], have[is_plain])
            if (is_plain | is_kept).all()
            else (np.ones(1), np.full(1, np.nan))
        )


def _wide(*arrays: Array) -> list[Array]:
    return [widen(array).ravel() for array in arrays]


def measurable(outputs: Feeds) -> dict[str, Any]:
    """Return the outputs that a norm makes sense of: those of floats, or else all those of numbers."""
    kinds = {name: [a.dtype for a in flatten({name: value}).values()] for name, value in outputs.items()}
    floats = [name for name, dtypes in kinds.items() if dtypes and all(map(is_float, dtypes))]
    numbers = [name for name, dtypes in kinds.items() if dtypes and not any(map(is_text, dtypes))]
    return {name: outputs[name] for name in floats or numbers}


def relative_error(expected: Feeds, actual: Feeds) -> float:
    """Return the norm of the error over that of the output, for the worst output. NaN counts as infinite."""
    errors = [0.0]
    for want, have in _pairs(expected, actual):
        with np.errstate(all="ignore"):
            gap = norm(have - want)
            size = norm(want)
        errors.append(0.0 if gap == 0 else gap / size if size and math.isfinite(gap) else math.inf)
    return max(errors)


def cosine(expected: Feeds, actual: Feeds, _: Feeds) -> float:
    scores = [1.0]
    for want, have in _pairs(expected, actual):
        if not np.isfinite(have).all():
            return math.nan
        sizes = norm(want) * norm(have)
        scores.append(float((want * have).sum()) / sizes if sizes else float(np.array_equal(want, have)))
    return min(scores)


def sqnr(expected: Feeds, actual: Feeds, _: Feeds) -> float:
    error = relative_error(expected, actual)
    return min(MOST_DECIBELS, -20 * math.log10(error)) if error else MOST_DECIBELS


def top1(expected: Feeds, actual: Feeds, _: Feeds) -> float:
    """The share of rows whose largest element is in the expected place. Labels must be equal."""
    scores = [1.0]
    got = flatten(actual)
    for name, want in flatten(measurable(expected)).items():
        if name not in got or got[name].shape != want.shape:
            return math.nan
        if not want.size:
            continue
        if not is_float(want.dtype):
            scores.append(float(np.mean(want == got[name])))
            continue
        axes = [axis for axis, size in enumerate(want.shape) if size > 1]  # Classes may be [N, C, 1, 1].
        wanted, have = (widen(a).reshape(-1, want.shape[axes[-1]] if axes else 1) for a in (want, got[name]))
        chosen = np.take_along_axis(wanted, have.argmax(1)[:, None], 1)[:, 0]
        scores.append(float(np.mean((chosen == wanted.max(1)) & ~np.isnan(have).any(1))))
    return min(scores)


BUILT_IN: dict[str, MetricFunction] = {"cosine": cosine, "sqnr": sqnr, "top1": top1}


@dataclass(frozen=True)
class Metric:
    name: str
    function: MetricFunction
    at_least: float | None = None

    @property
    def is_built_in(self) -> bool:
        return self.function in BUILT_IN.values()

    def is_met(self, score: float) -> bool:
        return self.at_least is None or score >= self.at_least

    def score(self, expected: Feeds, actual: Feeds, feeds: Feeds) -> float:
        if self.is_built_in:
            return self.function(expected, actual, feeds)
        try:
            with np.errstate(all="ignore"):
                result = self.function(*(copy.deepcopy(dict(values)) for values in (expected, actual, feeds)))
        except Exception as error:
            raise UsageError(
                f"The metric {self.name} raised {type(error).__name__}: "
                f"{shorten(printable(str(error)), 300)}. "
                f"It is called as {self.name}(expected, actual, feeds), with the outputs "
                f"{', '.join(map(quote, list(expected)[:8]))}."
            ) from error
        try:
            return float(np.asarray(result).item())
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The metric {self.name} returned {shorten(printable(repr(result)), 80)}. Return one number."
            ) from error


def mean(scores: Sequence[float]) -> float:
    """One NaN makes the mean NaN, which meets no threshold."""
    return sum(scores) / len(scores)


def open_metric(spec: MetricSpec | None, at_least: float | None) -> Metric | None:
    if spec is None:
        return None
    if callable(spec):
        return Metric(getattr(spec, "__name__", "metric"), spec, at_least)
    file, _, function = expanded(spec).rpartition(":")
    if is_python(file) or is_python(spec):
        if not Path(file).is_file() or not function:
            raise UsageError(
                f"Give --metric as FILE.py:FUNCTION, with a file that exists, not {quote(spec)}."
            )
        return Metric(function, find_function(Path(file).absolute(), function, UsageError), at_least)
    if (name := spec.strip().lower().replace("-", "").replace("_", "")) not in BUILT_IN:
        raise UsageError(
            f"There is no metric {quote(spec)}.{suggest(name, BUILT_IN)} "
            f"Choose from {', '.join(BUILT_IN)} and FILE.py:FUNCTION."
        )
    most = MOST_DECIBELS if name == "sqnr" else 1.0
    if at_least is not None and at_least > most:
        raise UsageError(
            f"{name} is at most {most:g}, so --at-least {at_least:g} can never be met. Lower it."
        )
    return Metric(name, BUILT_IN[name], at_least)
