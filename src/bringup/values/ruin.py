"""Signs of a ruined model that an SQNR over a whole data set does not show."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bringup.text import quote, share
from bringup.values.arrays import Array, Feeds, flatten
from bringup.values.classes import class_axes
from bringup.values.powers import Power, is_label, paired, power_of, ratios, summed, without_masks

# Squared relative errors. An output of zeros has 1, and so has a constant one against what varies.
_RUINED = 0.8
_UNVARYING = 0.5
_BLURRED = 0.25
_MISCHOSEN = 0.1
# A faint row may be lost in the noise that all rows have. It is ruined if it has this many times their noise.
_STANDS_OUT = 25
_KEPT = 64  # Elements of each output and sample, by which to see how the output varies between samples.
_LEAST_VALUES = 8  # With fewer than this, samples can be alike by chance.
_LEAST_VARIATION = 1e-3  # Of the power. An output that varies less than this is as good as constant.
_MOST_ROWS = 4096  # Past this, the rows of a batch are taken several at a time.


@dataclass(frozen=True)
class Row:
    """A sample, or one of a batch."""

    power: Power
    is_lost: bool  # Whether hardly any of the expected values is left in the actual ones.


@dataclass(frozen=True)
class Evidence:
    """What is kept of one output of numbers on one sample."""

    rows: Sequence[Row]
    contrast: Power | None  # Of the differences between the classes, if there are classes.
    regret: Power | None  # How far the best class leads, and how far the chosen one is behind it.
    excerpt: Array  # A few elements: a row of expected ones, and a row of actual ones.


@dataclass(frozen=True)
class Shortfall:
    sample: int  # The place of the one that shows it best.
    message: str


def evidence_in(expected: Feeds, actual: Feeds, feeds: Feeds) -> dict[str, Evidence]:
    """Labels give none: a sound model changes one now and then, so only their share tells."""
    batches = {array.shape[0] for array in flatten(feeds).values() if array.ndim > 1}
    found = {}
    for name, want, have in paired(expected, actual):
        if have is None or is_label(want.dtype) or not want.size:
            continue
        if (numbers := without_masks(want, have)) is None:
            continue
        wanted, got = numbers
        rows = min(len(wanted), _MOST_ROWS) if len(wanted) in batches else 1
        axes = class_axes(wanted, feeds)
        places = np.linspace(0, wanted.size - 1, min(wanted.size, _KEPT)).astype(int)
        found[name] = Evidence(
            list(map(_row, np.array_split(wanted, rows), np.array_split(got, rows))),
            _contrast(wanted, got, axes[0]) if axes else None,
            _regret(wanted, got, axes[0]) if axes else None,
            np.stack([wanted.flat[places], got.flat[places]]),
        )
    return found


def _row(want: Array, have: Array) -> Row:
    return Row(power_of(want, have), bool((want * have).sum() < 0.25 * np.square(want).sum()))


def _contrast(want: Array, have: Array, axis: int) -> Power:
    """A level that all classes share decides nothing, yet it can be nearly all of the signal."""
    power = summed(want - want.mean(axis, keepdims=True), have - have.mean(axis, keepdims=True))
    return Power(power.signal, power.noise, want.size - want.size // want.shape[axis])


def _regret(want: Array, have: Array, axis: int) -> Power:
    """One class of many that always wins is little noise. A near tie that tips over is little regret."""
    best = want.max(axis, keepdims=True)
    low = np.quantile(want, 0.25, axis, keepdims=True)
    chosen = np.take_along_axis(want, have.argmax(axis, keepdims=True), axis)
    return summed(best - low, chosen - low)


def ruins(samples: Sequence[Mapping[str, Evidence]]) -> Iterator[Shortfall]:
    by_output = defaultdict[str, dict[int, Evidence]](dict)
    for place, sample in enumerate(samples):
        for name, evidence in sample.items():
            by_output[name][place] = evidence
    for name, found in by_output.items():
        for look in (_ruined_sample, _other_classes, _blurred_classes, _ignored_inputs):
            if sign := look(list(found.values())):
                yield Shortfall(list(found)[sign.sample], f"{quote(name)} {sign.message}")


def _ruined_sample(found: Sequence[Evidence]) -> Shortfall | None:
    places = [at for at, one in enumerate(found) for _ in one.rows]
    rows = [row for one in found for row in one.rows]
    usual_noise = statistics.median_low(row.power.noise for row in rows)
    for place, row, error in zip(places, rows, ratios([row.power for row in rows]), strict=True):
        stands_out = row.is_lost and row.power.noise > _STANDS_OUT * usual_noise
        if error >= (_RUINED / _STANDS_OUT**2 if stands_out else _RUINED):
            return Shortfall(place, f"is ruined on a sample: it is off by {share(row.power.ratio**0.5)}")
    return None


def _other_classes(found: Sequence[Evidence]) -> Shortfall | None:
    return _if_mean_reaches(
        _MISCHOSEN, [one.regret for one in found], "has its largest value at other places"
    )


def _blurred_classes(found: Sequence[Evidence]) -> Shortfall | None:
    return _if_mean_reaches(_BLURRED, [one.contrast for one in found], "has lost how its elements differ")


def _if_mean_reaches(limit: float, powers: Sequence[Power | None], message: str) -> Shortfall | None:
    telling = {at: one for at, one in enumerate(powers) if one and one.signal}
    errors = ratios(list(telling.values()))
    if not errors or np.mean(errors) < limit:
        return None
    return Shortfall(list(telling)[int(np.argmax(errors))], message)


def _ignored_inputs(found: Sequence[Evidence]) -> Shortfall | None:
    """What all samples share can be nearly all of the signal, and a constant answer has that too."""
    alike = [at for at, one in enumerate(found) if one.excerpt.shape == found[0].excerpt.shape]
    excerpts = np.stack([found[at].excerpt for at in alike])
    varying = excerpts - excerpts.mean(0)
    power = summed(varying[:, 0], varying[:, 1])
    is_telling = power.size - excerpts.shape[-1] >= _LEAST_VALUES
    if not is_telling or power.signal <= _LEAST_VARIATION * np.square(excerpts[:, 0]).sum():
        return None
    if power.ratio < _UNVARYING:
        return None
    worst = np.square(varying[:, 1] - varying[:, 0]).sum(1).argmax()
    return Shortfall(alike[worst], "has lost how it differs between samples")
