"""Telling samples from what people keep beside them: labels, expected outputs, and facts about the set."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bringup.errors import InputError
from bringup.text import quote

# No one sample is called this.
_OF_THE_SET = frozenset("labels targets classes classnames outputs annotations metadata filenames".split())
# These may also be the name of a class, or of what a picture shows.
_SIDE_WORDS = _OF_THE_SET | frozenset(
    "label lbl target class y gt groundtruth truth annotation output out expected golden reference ref "
    "logits probs pred preds prediction predictions meta info config manifest index indices names filename "
    "path paths mean std".split()
)
_INPUT_WORDS = frozenset(
    "input inputs in x image images img imgs data sample samples feature features".split()
)
_FILLERS = frozenset(["ground", "true"])


@dataclass(frozen=True)
class Names:
    """Those of a model's inputs and outputs."""

    inputs: list[str]
    outputs: Sequence[str] = ()


def words_of(name: str) -> list[str]:
    """Split a name at punctuation, capitals and digits. Numbers lose their leading zeros."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    return [str(int(word)) if word.isdecimal() else word for word in re.findall(r"\d+|[^\W\d_]+", spaced)]


def without(words: list[str], name: str) -> list[str] | None:
    """Return words without those of a name that begins or ends them, or None if it does neither."""
    own = words_of(name)
    if own and words[: len(own)] == own:
        return words[len(own) :]
    return words[: -len(own)] if own and words[-len(own) :] == own else None


def is_side_name(name: str) -> bool:
    return not _SIDE_WORDS.isdisjoint(words_of(name))


def side_paths(paths: Sequence[Path], names: Names, are_alike: Callable[[Path, Path], bool]) -> list[Path]:
    """Return those of a folder's files and folders that hold no samples.

    A name alone is weak evidence. So a path must also answer to the samples, as `output_3` does to
    `input_3`, or hold something else than they do.
    """
    named = [path for path in paths if _is_named_so(_stem(path), names)]
    if len(named) == len(paths):  # As with `class_0_001.npy`, or the outputs of an earlier model.
        named = [path for path in named if _is_of_the_set(path) or not re.search(r"\d", path.name)]
    left_out = set(named)
    if not (samples := [path for path in paths if path not in left_out]):
        return [path for path in paths if _is_of_the_set(path)]
    answered = {_subject(path, names) for path in named}
    subjects = {_subject(path, names) for path in samples}
    is_paired = subjects <= answered
    for path in named:
        is_certain = _is_of_the_set(path) or (is_paired and _subject(path, names) in subjects)
        if not is_certain and are_alike(path, samples[0]):
            raise InputError(
                f"{path.parent}: {quote(path.name)} is named like a label or an output, and holds the same "
                f"kind of data as {quote(samples[0].name)}. Move it away, or if it is a sample, rename it "
                "or give a list of files."
            )
    return named


def _stem(path: Path) -> str:
    return path.name if path.is_dir() else path.stem


def _is_of_the_set(path: Path) -> bool:
    words = words_of(_stem(path))
    return not _OF_THE_SET.isdisjoint(words) and not any(word.isdecimal() for word in words)


def _is_named_so(stem: str, names: Names) -> bool:
    """A model may itself take `y` or `target_ids`, and older exporters call an output 23."""
    words = words_of(stem)
    rest = _less(words, _worded(names.inputs))
    is_output = _less(words, _worded(names.outputs))
    return not _SIDE_WORDS.isdisjoint(rest) or len(is_output) < len(rest)


def _subject(path: Path, names: Names) -> tuple[str, ...]:
    """Return what a name says of the sample that it belongs to."""
    words = _less(words_of(_stem(path)), _worded([*names.inputs, *names.outputs]))
    return tuple(
        word for word in words if not any(word in some for some in (_SIDE_WORDS, _INPUT_WORDS, _FILLERS))
    )


def _worded(names: Iterable[str]) -> list[str]:
    return [name for name in names if not all(word.isdecimal() for word in words_of(name))]


def _less(words: list[str], names: Iterable[str]) -> list[str]:
    return min((rest for name in names if (rest := without(words, name)) is not None), key=len, default=words)
