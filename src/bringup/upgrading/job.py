"""`upgrade`: writing the scripts of earlier releases' reproducers anew."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bringup.diagnosis.manifest import MANIFEST, unedited_files, update_manifest
from bringup.errors import UsageError
from bringup.frame.declaration import Command, job
from bringup.frame.frame import Frame
from bringup.frame.option import argument
from bringup.frame.options import backend_option
from bringup.frame.wiring import open_backend
from bringup.output import atomic_write, expanded
from bringup.upgrading.result import Upgrade, UpgradedScript

_SCRIPTS = ("repro.py", "reference.py")  # The second is the other side of a slow layer's.


@job((), Command("Upgrading", "upgrading.report:print_upgrade", ["upgrade out", "upgrade out -b npu.py:run"]))
def upgrade(
    frame: Frame,
    folder: str | os.PathLike[str] = argument("FOLDER"),
    backend: str | None = backend_option(help="The backend of those scripts whose own cannot be rebuilt."),
) -> Upgrade:
    """Write anew the scripts of an earlier release's reproducers.

    Only a script that imports bringup needs this. The old one is kept beside it, and none is run.
    """
    from bringup.backends.reopening import opening_of

    top = expanded(Path(folder)).absolute()
    if not top.is_dir():
        raise UsageError(
            f"{folder} is not a folder. Give a reproducer's, or one that has reproducers under it."
        )
    stand_in = None if backend is None else opening_of(open_backend(backend), "backend")
    reproducers = sorted(manifest.parent for manifest in top.rglob(MANIFEST))
    scripts = [script for reproducer in reproducers for script in _upgrade_all(reproducer, stand_in)]
    is_whole = all(script.kept_as for script in scripts)
    return Upgrade("pass" if is_whole else "error", top, len(reproducers), tuple(scripts))


def _upgrade_all(reproducer: Path, stand_in: list[str] | None) -> Iterator[UpgradedScript]:
    from bringup.upgrading.scripts import CannotRebuildError, upgraded

    for path in filter(Path.is_file, (reproducer / name for name in _SCRIPTS)):
        old = path.read_bytes()
        try:
            new = upgraded(old, stand_in if path.name == _SCRIPTS[0] else None)
        except CannotRebuildError as error:
            yield UpgradedScript(path, None, str(error))
            continue
        if new is not None:
            yield UpgradedScript(path, _replace(path, old, new))


def _replace(path: Path, old: bytes, new: str) -> Path:
    """Return where the old script is kept. An unedited reproducer still counts as such afterwards."""
    from bringup.diagnosis.reproducer import free_place

    ours = None
    with suppress(UsageError):
        ours = unedited_files(path.parent)
    kept = free_place(path.with_name(f"{path.stem}.before-upgrade.py"))
    for target, data in ((kept, old), (path, new.encode())):
        with atomic_write(target) as file:
            file.write(data)
    if ours:
        files = [name for name in ours if name != MANIFEST and (path.parent / name).is_file()]
        update_manifest(path.parent, files=sorted([*files, kept.name]))
    return kept
