"""Reading options as people type them. Each function raises ValueError with how to write its option."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

_SECONDS = {"s sec secs": 1, "ms": 1e-3, "m min mins": 60, "h hr": 3600}
_GIBIBYTES = {"g gb gi gib": 1, "m mb mi mib": 2**-10, "t tb ti tib": 2**10}
# After its name and = or :, a shape may be 1,3 or 1x3, with or without brackets. A comma may join several.
_DIM = re.compile(r"\s*(.+?)\s*[=:]\s*(\d{1,12})\s*(?:,|$)")
_SHAPE = re.compile(
    r"\s*(.+?)\s*[=:]\s*[\[(]?((?:\d{1,12}(?:\s*[,x]\s*\d{1,12}(?![\w.]*\s*[=:]))*)?),?[\])]?\s*(?:,(?=.*[=:])|$)"
)


def seconds(text: str) -> float:
    return _amount(text, _SECONDS, "seconds, or 30s, 5m or 2h")


def gibibytes(text: str) -> float:
    return _amount(text, _GIBIBYTES, "GiB, or 4G or 512M")


def factor(text: str) -> float:
    """Read so many times as much, or so many percent more."""
    text = text.strip().lower()
    with suppress(ValueError):
        return 1 + float(text[:-1]) / 100 if text.endswith("%") else float(text.removesuffix("x"))
    raise ValueError("write it as 1.5, 1.5x or 50%.")


def dims(given: Sequence[str]) -> dict[str, int]:
    return _once_each((name, int(size)) for name, size in _entries(_DIM, given, "NAME=N, such as batch=2"))


def shapes(given: Sequence[str]) -> dict[str, tuple[int, ...]]:
    entries = _entries(_SHAPE, given, "INPUT=SIZES, such as ids=1,16")
    return _once_each((name, tuple(map(int, re.findall(r"\d+", sizes)))) for name, sizes in entries)


def feed(given: Sequence[str]) -> dict[str, str | tuple[str, ...]]:
    inputs: dict[str, list[str]] = {}
    for text in given:
        for entry in re.split(r",(?=[^,]*=)", text):
            output, _, name = map(str.strip, entry.partition("="))
            if not output or not name:
                raise ValueError("write it as OUTPUT=INPUT, such as next_state=state.")
            inputs.setdefault(output, []).append(name)
    return {output: tuple(names) if names[1:] else names[0] for output, names in inputs.items()}


def _amount(text: str, sizes: Mapping[str, float], example: str) -> float:
    """Read a number with an optional unit, as a number of the first unit."""
    units = {"": 1.0} | {word: size for words, size in sizes.items() for word in words.split()}
    number, unit = re.split(r"\s*(?=[a-z]*$)", text.strip().lower(), maxsplit=1)
    with suppress(KeyError, ValueError):
        return float(number) * units[unit]
    raise ValueError(f"write it as {example}.")


def _entries(pattern: re.Pattern[str], given: Sequence[str], way: str) -> Iterator[tuple[str, str]]:
    for text in given:
        found = list(pattern.finditer(text))
        if not found or "".join(entry[0] for entry in found) != text:
            raise ValueError(f"write it as {way}.")
        yield from ((entry[1].strip("'\""), entry[2]) for entry in found)


def _once_each(entries: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in entries:
        if found.setdefault(name, value) != value:
            raise ValueError(f"{name} is given two sizes. Run the command once for each.")
    return found
