"""Writing the native files of an artifact, in a worker."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bringup.backends.abilities import Saves, machine_for
from bringup.backends.base import Backend, prepare_backend
from bringup.backends.composite import PartError, blaming
from bringup.backends.ort import Reference
from bringup.deployment.manifest import Build, StoredPiece
from bringup.deployment.specialise import compile_model, specialise, variant_key
from bringup.deployment.variants import is_open, needs_shapes, settings_for, suits
from bringup.deployment.wiring import as_remote, as_split, compilers_of
from bringup.graph.load import load
from bringup.graph.save import save
from bringup.graph.symbols import generalise
from bringup.graph.walk import name_of, real_inputs
from bringup.values.arrays import Feeds


def write_build(backend: Backend, model: ir.Model, root: Path, name: str) -> Build:
    """Compile a model to the folder `name` under `root`."""
    (root / name).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, blaming(backend, compiling=True):
        save(model, path := Path(scratch, "model.onnx"))
        details = backend.ability(Saves).save(path, root / name, True)
    return Build(name, list(map(name_of, real_inputs(model.graph))), details)


def write_pieces(backend: Backend, path: Path, root: Path, samples: Sequence[Feeds]) -> list[StoredPiece]:
    """Compile every piece. One that needs a build for each shape gets those of the samples."""
    for compiler in compilers_of(backend):  # Nothing is run, so a device need not be ready.
        prepare_backend(compiler)
    model = load(path)
    split = as_split(backend)
    pieces = [(part, piece.model) for part, piece in split.pieces(model)] if split else [(backend, model)]
    stored = []
    values = [dict(sample) for sample in samples]
    for index, (part, piece) in enumerate(pieces):
        stored.append(_write_piece(part, piece, root, f"piece-{index}", values))
        if any(needs_shapes(*later) for later in pieces[index + 1 :]):
            values = _advanced(piece, values)
    return stored


def _advanced(piece: ir.Model, samples: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add the piece's outputs to each sample, from the reference: its code may be for another machine."""
    try:
        runner = compile_model(Reference(), piece)
        names = list(map(name_of, piece.graph.outputs))
        return [values | dict(zip(names, runner(values), strict=True)) for values in samples]
    except Exception:  # The later pieces are then compiled when they first run.
        return []


def _write_piece(
    backend: Backend, model: ir.Model, root: Path, name: str, samples: Sequence[Feeds]
) -> StoredPiece:
    remote = as_remote(backend)
    builder, device = (remote.builder(), remote.device.label) if remote else (backend, None)
    inputs, outputs = ([name_of(v) for v in side] for side in (real_inputs(model.graph), model.graph.outputs))
    piece = StoredPiece(
        builder.name, builder.options, builder.versions(), machine_for(builder), device, inputs, outputs, []
    )
    settings = settings_for(builder, model)
    if not is_open(builder, model) and not settings:
        return replace(piece, builds=[write_build(builder, model, root, name)])
    builds = []
    if builder.open_shapes == "proven" and not settings and (proof := generalise(model)):
        with suppress(PartError):  # A build for each shape may still work.
            signature = {key: list(dims) for key, dims in proof[1].items()}
            builds.append(replace(write_build(builder, proof[0], root, name), signature=signature))
    for values in samples:
        feeds = {key: values[key] for key in inputs}
        key = variant_key(feeds, settings)
        if not any(suits(build, key, feeds) for build in builds):
            fixed = specialise(model, feeds, settings)
            builds.append(replace(write_build(builder, fixed, root, f"{name}/shapes-{len(builds)}"), key=key))
    save(model, root / name / "source.onnx", external_data=True)
    return replace(piece, builds=builds, source=f"{name}/source.onnx", settings=list(settings))
