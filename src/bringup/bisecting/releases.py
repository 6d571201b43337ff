"""The line of a backend's published releases. Each is installed only when it is tried."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from bringup.backends.base import Backend
from bringup.backends.foreign import Foreign
from bringup.backends.registry import BUILT_IN
from bringup.bisecting.environments import Environments
from bringup.bisecting.installer import Installer
from bringup.bisecting.line import BuildLine, NamedBuild, line_between
from bringup.errors import UsageError
from bringup.text import quote

# Wheels from before numpy 2 often set no upper bound. With it they fail to import, or give garbage.
_OLD_NUMPY = "numpy<2"


@dataclass(frozen=True)
class ReleaseRange:
    """What the user asked for. Making one checks it, and fetches nothing."""

    backend: Backend
    good: Version
    bad: Version
    packages: tuple[str, ...]  # These get the release's number.
    others: tuple[str, ...]


def release_range(
    backend: Backend, good: str | None, bad: str | None, package: str | None, others: Sequence[str]
) -> ReleaseRange:
    if good is None or bad is None:
        raise UsageError(
            "Name a release without the fault and one with it, as in --good 1.20.0 --bad 1.24.1. "
            "Or list builds after the model, the oldest first."
        )
    if package is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]*", package):
        raise UsageError(f"--package: {quote(package)} is not a name, such as onnxruntime-gpu.")
    for text in others:
        try:
            Requirement(text)
        except InvalidRequirement:
            raise UsageError(f"--with: {quote(text)} is not a requirement, such as 'onnx<1.17'.") from None
    entry = BUILT_IN[backend.name]
    packages = (package,) if package else entry.released_as or backend.packages[:1]
    others = (*entry.also_needs, *others)
    return ReleaseRange(backend, _version("--good", good), _version("--bad", bad), packages, others)


def release_line(
    wanted: ReleaseRange, installer: Installer, environments: Environments, needs_onnx: bool
) -> BuildLine:
    """`needs_onnx` is for a model whose inputs or outputs have a type that numpy lacks."""
    package = wanted.packages[0]
    ends = (wanted.good, wanted.bad)
    versions = installer.releases(package, min(ends), max(ends))
    for end in ends:
        if end not in versions:
            near = [v for v in versions if v < end][-2:] + [v for v in versions if v > end][:2]
            raise UsageError(
                f"{package} has no release {end} for Python {installer.python_version}. The nearest are: "
                f"{', '.join(map(str, near)) or 'none'}. Choose one, or name another Python with --python."
            )

    def setups(version: Version) -> Iterator[Backend]:
        newest = [f"{name}=={version}" for name in wanted.packages]
        newest += [*wanted.others, *(["onnx", "ml_dtypes"] if needs_onnx else []), "numpy"]
        older = [*newest, _OLD_NUMPY]
        if not environments.holds(older):
            python = environments.get(newest)
            yield Foreign(wanted.backend, str(python))
            if any(python.glob("lib/*/site-packages/numpy-1.*")):
                return
            environments.discard(newest)
        yield Foreign(wanted.backend, str(environments.get(older)))

    builds = [NamedBuild(str(version), partial(setups, version)) for version in versions]
    return line_between(builds, versions.index(wanted.good), versions.index(wanted.bad))


def _version(option: str, text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise UsageError(
            f"{option}: {quote(text)} is not a version, such as 1.20.0. List builds after the model."
        ) from None
