"""Making an artifact of what a worker compiled: its manifest, and its place in the user's folder."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bringup.deployment.manifest import MANIFEST, Manifest, Port, StoredPiece, read_manifest, write_manifest
from bringup.deployment.result import CompiledPiece
from bringup.errors import ArtifactError
from bringup.output import OutputFolder, draft_folder, file_digest
from bringup.results.models import ValueInfo


def claim_artifact(folder: Path, inputs: Sequence[Path]) -> None:
    """Only an empty folder or an earlier artifact, with nothing else in it, may be replaced."""

    def holds_only_ours(path: Path) -> bool:
        ours: set[str] = set()
        with suppress(ArtifactError):
            ours = {MANIFEST, *read_manifest(path).files}
        return path.is_dir() and path != Path.cwd() and set(_files_in(path)) <= ours

    place = folder.resolve()
    OutputFolder(place.parent, inputs).claim(place.name, holds_only_ours)


def publish_artifact(made: Path, folder: Path, manifest: Manifest) -> tuple[CompiledPiece, ...]:
    """Move the files in `made` to `folder`, with a manifest that lists them."""
    made.mkdir(exist_ok=True)
    write_manifest(
        made, replace(manifest, files={name: file_digest(made / name) for name in _files_in(made)})
    )
    pieces = tuple(_described(piece, made / f"piece-{at}") for at, piece in enumerate(manifest.pieces))
    with draft_folder(folder.resolve(), replace=True) as draft:
        for entry in list(made.iterdir()):
            shutil.move(entry, draft)
    return pieces


def _files_in(folder: Path) -> list[str]:
    return [str(file.relative_to(folder)) for file in sorted(folder.rglob("*")) if not file.is_dir()]


def ports_of(values: Sequence[ValueInfo]) -> list[Port]:
    return [
        Port(value.name, value.dtype, None if value.shape is None else list(value.shape)) for value in values
    ]


def _described(piece: StoredPiece, folder: Path) -> CompiledPiece:
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    many = any(build.signature for build in piece.builds)
    return CompiledPiece(
        piece.backend,
        str(piece.target),
        "declared" if piece.source is None else "many" if many else "each",
        tuple(str(file.relative_to(folder.parent)) for file in files),
        sum(file.stat().st_size for file in files),
    )
