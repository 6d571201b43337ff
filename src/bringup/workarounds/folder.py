"""The output folder of `repair`: what may be replaced in it, and writing the result."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from bringup.diagnosis.reproducer import claim_reproducers
from bringup.graph.load import load, revalidate
from bringup.graph.save import MAX_INLINE_BYTES, data_path_of, save, weight_bytes
from bringup.graph.walk import nested_nodes, tensors
from bringup.output import OutputFolder, draft_folder, write_text
from bringup.report.json import write_report
from bringup.workarounds.candidate import Candidate
from bringup.workarounds.result import Repair
from bringup.workarounds.setup import Setup
from bringup.workarounds.stored import (
    FOLDER,
    MANIFEST,
    MODEL,
    PLAIN,
    PROGRAM,
    holds_unchanged_program,
    manifest_text,
)
from bringup.workers.cache import digest_of, digest_of_parts

UNPROVED = "unproved.onnx"  # The best model so far, where the budget left no time to prove it.
_ROUND = "round-"
# A key in the model's metadata, which shows that the file is ours to replace. Tools that edit a model keep
# its metadata, so the value is a digest of what it computes.
_MARK = "bringup.repaired"
_FIRST_MARK = "1"  # The value in files of the first release.


def folder_of_round(folder: Path, number: int) -> Path:
    """Return where the reproducers of a repair's Nth diagnosis go."""
    return folder if number == 1 else folder / f"{_ROUND}{number}"


def claim_repair(folder: OutputFolder) -> None:
    def is_marked(model: str, _: Path) -> bool:
        with suppress(Exception):  # Anything that is not a model is not ours.
            found = load(folder.path / model)
            return found.metadata_props.get(_MARK) in (_FIRST_MARK, _digest(found))
        return False

    def holds_only_ours(path: Path) -> bool:
        names = {file.name for file in path.iterdir()}
        if PROGRAM in names:
            return not path.is_symlink() and holds_unchanged_program(path)
        ours = {MANIFEST, MODEL, data_path_of(Path(MODEL)).name}
        return (
            not path.is_symlink()
            and MANIFEST in names
            and names <= ours
            and is_marked(f"{FOLDER}/{MODEL}", path)
        )

    for model in (PLAIN, UNPROVED):
        folder.claim(model, partial(is_marked, model))
        folder.claim(data_path_of(Path(model)).name, partial(is_marked, model))
    folder.claim(FOLDER, holds_only_ours)
    claim_reproducers(folder)
    claim_reproducers(folder, f"{_ROUND}[0-9]*")


def write_repair(folder: Path, candidate: Candidate, backend: str, reference: str) -> Path:
    """Write a plain model where rewriting was enough, and otherwise a folder that says how to run it."""
    if candidate.setup == Setup():
        return write_marked(folder / PLAIN, candidate.model)
    with draft_folder(folder / FOLDER, replace=True) as draft:
        write_marked(draft / MODEL, candidate.model)
        write_text(draft / MANIFEST, manifest_text(backend, reference, candidate.setup))
    return folder / FOLDER


def write_marked(path: Path, model: ir.Model) -> Path:
    model.metadata_props[_MARK] = _digest(revalidate(model))
    save(model, path, external_data=weight_bytes(model) > MAX_INLINE_BYTES)
    return path


def _digest(model: ir.Model) -> str:
    nodes = [
        (
            node.op_identifier(),
            node.name,
            [v and v.name for v in (*node.inputs, *node.outputs)],
            _settings(node),
        )
        for node in nested_nodes(model.graph)
    ]
    weights = sorted(digest_of(tensor) for tensor in tensors(model) if tensor.dtype != ir.DataType.STRING)
    ends = [(value.name, str(value.shape)) for value in (*model.graph.inputs, *model.graph.outputs)]
    return digest_of_parts(nodes, ends, *weights).hex()[:32]


def _settings(node: ir.Node) -> list[str]:
    plain = (
        one
        for one in node.attributes.values()
        if one.type.name.removesuffix("S") in ("INT", "FLOAT", "STRING")
    )
    return sorted(f"{one.name}={one.value}" for one in plain)


def finish_repair(folder: OutputFolder, result: Repair, template: str) -> Repair:
    """A repair that ran out of time has nothing to replace the last good model with, so that stays."""
    earlier = [name for name in (PLAIN, FOLDER) if (folder.path / name).exists()]
    keeps_earlier = bool(earlier) and result.result is None and not result.finished
    if keeps_earlier:
        result = replace(
            result, notes=(f"{earlier[0]} in this folder is from an earlier run.", *result.notes)
        )
    write_report(folder.path, result, template)
    (folder.clear_listed if keeps_earlier else folder.clear)()
    return result
