"""A line of builds from the oldest to the newest, and the line that a user lists."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bringup.backends.base import Backend
from bringup.backends.foreign import Foreign
from bringup.backends.registry import BUILT_IN, built_in_backends, parse_options, usual_spelling
from bringup.errors import UsageError
from bringup.output import expanded
from bringup.text import listing, quote, suggest
from bringup.user_code import is_python


@dataclass(frozen=True)
class NamedBuild:
    name: str
    # Yields the build as a backend. If that cannot run a trivial model, the next is another way to set it up.
    setups: Callable[[], Iterator[Backend]]


@dataclass(frozen=True)
class BuildLine:
    builds: Sequence[NamedBuild]  # The good and the bad one are its ends.
    seeks_fix: bool  # Whether the good one is the newest.

    @property
    def good(self) -> NamedBuild:
        return self.builds[-1 if self.seeks_fix else 0]

    @property
    def bad(self) -> NamedBuild:
        return self.builds[0 if self.seeks_fix else -1]


def line_between(builds: Sequence[NamedBuild], good: int, bad: int) -> BuildLine:
    if good == bad:
        raise UsageError(f"--good and --bad are both {builds[good].name}. Name two that differ.")
    return BuildLine(builds[min(good, bad) : max(good, bad) + 1], good > bad)


def portable_backend(spec: str) -> Backend:
    """Return a built-in backend that can run in another environment. This one need not have it."""
    name, _, settings = usual_spelling(spec).partition(":")
    able = [one.name for one in built_in_backends() if one.takes == "onnx"]
    if name not in able:
        raise UsageError(
            f"Releases and environments can be bisected for {', '.join(able)}, and not for {quote(name)}."
            f"{suggest(name, able)} For another ONNX backend, list its builds as commands."
        )
    options = parse_options(settings)
    options.pop("python", None)  # Each build has its own.
    backend = BUILT_IN[name].load()(options)
    backend.script()  # Bad options are refused here, and not taken for a broken build.
    return backend


def is_environment(spec: str) -> bool:
    """Tell a folder or an interpreter from a backend, such as `cmd:...` or `FILE.py:FUNCTION`."""
    path = expanded(spec)
    return not is_python(spec) and (os.path.exists(path) or (os.sep in spec and ":" not in spec))


def listed_line(
    specs: Sequence[str],
    good: str | None,
    bad: str | None,
    backend: str,
    open_backend: Callable[[str], Backend],
) -> BuildLine:
    """`backend` is what the environments among `specs` run."""
    if len(specs) < 2:
        raise UsageError("A list needs at least two builds, the oldest first. For releases, list none.")
    environments = [spec for spec in specs if is_environment(spec)]
    if missing := [spec for spec in environments if not os.path.exists(expanded(spec))]:
        raise UsageError(f"The build {missing[0]} does not exist. Check the path.")
    inner = portable_backend(backend) if environments else None

    def setups(spec: str) -> Iterator[Backend]:
        if inner and spec in environments:
            yield Foreign(inner, os.path.abspath(expanded(spec)))
        else:
            yield open_backend(spec)

    builds = [NamedBuild(_name(spec), partial(setups, spec)) for spec in specs]
    names = [build.name for build in builds]
    last = len(specs) - 1
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"The build {quote(twice[0])} is listed twice. List each once.")
    good_at = _place("--good", good, specs)
    bad_at = _place("--bad", bad, specs)
    if good_at is None:
        good_at = last if bad_at == 0 else 0
    if bad_at is None:
        bad_at = 0 if good_at == last else last
    return line_between(builds, good_at, bad_at)


def _name(spec: str) -> str:
    named = None if is_environment(spec) else re.match(r"([\w.+-]+)=", spec)
    return named[1] if named else spec


def _place(option: str, given: str | None, specs: Sequence[str]) -> int | None:
    """A build goes by its whole text, its NAME, or a part of its path that no other has."""
    if given is None:
        return None
    exact = [at for at, spec in enumerate(specs) if Path(given) in (Path(spec), Path(_name(spec)))]
    places = exact or [at for at, spec in enumerate(specs) if given in Path(spec).parts]
    if len(places) != 1:
        raise UsageError(
            f"{option}: {quote(given)} does not name one of the builds. "
            f"They are {listing(quote(_name(spec)) for spec in specs)}."
        )
    return places[0]
