"""Signs of a ruined model that an SQNR over a whole data set does not show."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bringup.text import quote, share
from bringup.values.arrays import Array, Feeds, flatten
from bringup.values.classes import class_axes
from bringup.values.powers import Power, is_label, paired, power_of, ratios, summed, without_masks

# Squared relative errors. An output of zeros has 1, and so has a constant one against what varies.
_RUINED = 0.5
_BLURRED = 0.25
_KEPT = 64  # Elements of each output and sample, by which to see how the output varies between samples.
_LEAST_VALUES = 8  # With fewer than this, samples can be alike by chance.
_LEAST_VARIATION = 1e-3  # Of the power. An output that varies less than this is as good as constant.
_MOST_ROWS = 4096


@dataclass(frozen=True)
class Evidence:
    """What is kept of one output of numbers on one sample."""

    power: Power
    worst_row: float  # The squared relative error of the worst row of a batch.
    contrast: Power | None  # Of the differences between the classes, if there are classes.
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
        places = np.linspace(0, wanted.size - 1, min(wanted.size, _KEPT)).astype(int)
        found[name] = Evidence(
            power_of(wanted, got),
            _worst_row(wanted, got) if len(wanted) in batches else 0.0,
            _contrast(wanted, got, feeds),
            np.stack([wanted.flat[places], got.flat[places]]),
        )
    return found


def _worst_row(want: Array, have: Array) -> float:
    groups = min(len(want), _MOST_ROWS)
    return max(ratios(list(map(power_of, np.array_split(want, groups), np.array_split(have, groups)))))


def _contrast(want: Array, have: Array, feeds: Feeds) -> Power | None:
    """A level that all classes share decides nothing, yet it can be nearly all of the signal."""
    if not (axes := class_axes(want, feeds)):
        return None
    axis = axes[0]
    power = summed(want - want.mean(axis, keepdims=True), have - have.mean(axis, keepdims=True))
    return Power(power.signal, power.noise, want.size - want.size // want.shape[axis])


def ruins(samples: Sequence[Mapping[str, Evidence]]) -> Iterator[Shortfall]:
    by_output = defaultdict[str, dict[int, Evidence]](dict)
    for place, sample in enumerate(samples):
        for name, evidence in sample.items():
            by_output[name][place] = evidence
    for name, found in by_output.items():
        for look in (_ruined_sample, _blurred_classes, _ignored_inputs):
            if sign := look(list(found.values())):
                yield Shortfall(list(found)[sign.sample], f"{quote(name)} {sign.message}")


def _ruined_sample(found: Sequence[Evidence]) -> Shortfall | None:
    errors = np.maximum(ratios([one.power for one in found]), [one.worst_row for one in found])
    if errors.max() < _RUINED:
        return None
    return Shortfall(
        int(errors.argmax()), f"is ruined on a sample: it is off by {share(errors.max() ** 0.5)}"
    )


def _blurred_classes(found: Sequence[Evidence]) -> Shortfall | None:
    contrasts = {at: one.contrast for at, one in enumerate(found) if one.contrast and one.contrast.signal}
    errors = ratios(list(contrasts.values()))
    if not errors or (error := float(np.mean(errors))) < _BLURRED:
        return None
    message = f"is off by {share(error**0.5)} in how its elements differ from each other"
    return Shortfall(list(contrasts)[int(np.argmax(errors))], message)


def _ignored_inputs(found: Sequence[Evidence]) -> Shortfall | None:
    """What all samples share can be nearly all of the signal, and a constant answer has that too."""
    alike = [at for at, one in enumerate(found) if one.excerpt.shape == found[0].excerpt.shape]
    excerpts = np.stack([found[at].excerpt for at in alike])
    varying = excerpts - excerpts.mean(0)
    power = summed(varying[:, 0], varying[:, 1])
    is_telling = power.size - excerpts.shape[-1] >= _LEAST_VALUES
    if not is_telling or power.signal <= _LEAST_VARIATION * np.square(excerpts[:, 0]).sum():
        return None
    if power.ratio < _RUINED:
        return None
    worst = np.square(varying[:, 1] - varying[:, 0]).sum(1).argmax()
    return Shortfall(alike[worst], f"is off by {share(power.ratio**0.5)} in how it differs between samples")
