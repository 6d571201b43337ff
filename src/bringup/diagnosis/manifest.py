"""A reproducer's `fault.json`: what it shows, and the digests that tell whether it was edited."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bringup.errors import UsageError
from bringup.output import file_digest, write_text

FORMAT = 1
MANIFEST = "fault.json"
_OWN_DIGEST = "own_sha256"


@dataclass(frozen=True)
class Manifest:
    """The keys that bringup reads back. The first release wrote only the first three."""

    backend: str
    kind: str
    files: tuple[str, ...] = ()
    folder: str | None = None
    sha256: dict[str, str] = field(default_factory=dict)


def read_manifest(reproducer: Path) -> Manifest:
    from bringup.stored import read_stored

    again = "Run `bringup diagnose` again, or give the model's file."
    return read_stored(reproducer / MANIFEST, Manifest, ("format", FORMAT), UsageError, again)


def write_manifest(reproducer: Path, entries: dict[str, Any]) -> None:
    """Write it with the digests that the `files` in `entries` have now."""
    entries = entries | {"sha256": {name: file_digest(reproducer / name) for name in entries["files"]}}
    write_text(reproducer / MANIFEST, json.dumps(entries | {_OWN_DIGEST: _digest(entries)}, indent=2) + "\n")


def update_manifest(reproducer: Path, **changes: Any) -> None:
    """For a reproducer that bringup itself has just changed, and that was unedited until then."""
    write_manifest(reproducer, _entries(reproducer) | changes)


def unedited_files(reproducer: Path) -> list[str] | None:
    """Return the files that a later run may remove: none after an edit, and None if that cannot be told."""
    manifest = read_manifest(reproducer)
    if manifest.folder not in (None, reproducer.name):  # It is a copy that the user made, to keep.
        return []
    if not manifest.sha256:
        return None
    entries = _entries(reproducer)
    if entries.get(_OWN_DIGEST, own := _digest(entries)) != own:
        return []
    files = ((reproducer / name, digest) for name, digest in manifest.sha256.items())
    if any(file.is_file() and file_digest(file) != digest for file, digest in files):
        return []
    return [*manifest.sha256, MANIFEST, "__pycache__"]


def _entries(reproducer: Path) -> dict[str, Any]:
    return dict(json.loads((reproducer / MANIFEST).read_bytes()))


def _digest(entries: dict[str, Any]) -> str:
    others = {key: value for key, value in entries.items() if key != _OWN_DIGEST}
    return hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()
