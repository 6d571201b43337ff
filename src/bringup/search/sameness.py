"""When two failures are the same fault. How much may differ depends on how far apart they were seen.

| Level | Seen in | What must be equal |
|---|---|---|
| `Failure.matches` | Two cuts of one model | An error's site and words. Any two wrong answers match |
| `in_one_model` | Two places of one model | The kind, the error, and the operators |
| `across_models` | Two models, on one build | The kind and the operators, and an error's words |
| `across_cases` | Two generated cases | An error's site and words, or else the operators |
| `across_builds` | A baseline and tonight's build | The kind and the operators. Words change with builds |
| `across_releases` | One model, on releases years apart | The end of an error, or the wrong outputs |
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence

from bringup.search.failure import Failure
from bringup.text import error_signature

_WORDLESS = ("wrong-value", "wrong-shape", "crash", "hang")
_TELLING_WORDS = 5


def in_one_model(failure: Failure, ops: Iterable[str], form: Hashable) -> Hashable:
    """`form` tells nodes of other operators or settings apart. A wrong answer has nothing else to go by."""
    return (failure.kind, form) if failure.is_silent else (failure.kind, failure.signature, frozenset(ops))


def across_builds(kind: str, ops: Iterable[str]) -> tuple[str, tuple[str, ...]]:
    return kind, tuple(sorted(set(ops)))


def across_models(kind: str, ops: Sequence[str], nodes: Sequence[str], message: str) -> Hashable:
    words = "" if kind in _WORDLESS else error_signature(message, "", {*nodes, *ops})
    return *across_builds(kind, ops), words


def across_cases(failure: Failure, ops: Sequence[str]) -> str:
    """One error from several operators is one bug. A crash or a wrong answer has no words to tell by."""
    # Dynamo's graphs name a call without its `aten.`.
    names = {op.split(".")[1] if op.startswith("aten.") else op for op in ops}
    return f"{failure.kind} {failure.signature or '+'.join(sorted(names))}"


def across_releases(known: Failure, other: Failure) -> bool:
    """This is the strictest level: years of releases hold other faults of the same nodes."""
    if other.kind != known.kind:
        return False
    if known.kind in ("crash", "hang"):
        return other.signature == known.signature
    if known.is_silent:
        return _wrong_outputs(other) == _wrong_outputs(known)
    # Releases differ in the layers that put their own words before an error.
    short, long = sorted((plain_words(other.message), plain_words(known.message)), key=len)
    return short == long or (len(short) >= _TELLING_WORDS and long[-len(short) :] == short)


def plain_words(message: str) -> list[str]:
    """Return all the words but numbers, paths and files' names, which change from release to release.

    A failure's signature has only the first few, and a runtime may begin every error with the same ones.
    """
    tokens = (token.strip(".") for token in re.split(r"""[\s,;:()'"`=]+""", message))
    return [token for token in tokens if re.fullmatch(r"[A-Za-z_-]+", token)]


def _wrong_outputs(failure: Failure) -> set[tuple[str, str]]:
    return {(entry.output, entry.actual_type) for entry in failure.differences}
