"""`compile`: write a model's native code as an artifact, which `run` and `check` take."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from bringup.backends.abilities import Saves
from bringup.backends.registry import BackendSpec, names_with
from bringup.backends.versions import installed_version
from bringup.comparison.conversion import verified
from bringup.comparison.samples import inputs_to_run
from bringup.deployment.compiler import write_pieces
from bringup.deployment.manifest import Manifest
from bringup.deployment.publishing import claim_artifact, ports_of, publish_artifact
from bringup.deployment.result import CompileResult
from bringup.deployment.variants import needs_shapes
from bringup.deployment.wiring import as_split, compilers_of
from bringup.errors import BackendError, InputError
from bringup.formats.registry import open_model
from bringup.formats.sources import ModelSource
from bringup.frame.options import Settings
from bringup.frame.wiring import open_backend, require_dialect
from bringup.graph.inspection import value_infos
from bringup.graph.interface import fix_dims
from bringup.graph.refine import describe_values
from bringup.graph.walk import real_inputs
from bringup.output import expanded
from bringup.values.given import Inputs, OneInput, input_files, open_inputs
from bringup.workers.messages import Call, answer_of
from bringup.workers.staging import ModelFiles
from bringup.workers.workspace import Workspace

_EACH_SHAPE = (
    "Some code is right for certain shapes only. Others are compiled on their first run, and kept in the "
    "user's cache. To build them now, give --inputs, or fix the sizes with --dim or --shape."
)


def compile(
    model: ModelSource,
    backend: BackendSpec,
    output: str | os.PathLike[str],
    *,
    inputs: Inputs | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    params: OneInput | None = None,
    timeout: float | None = None,
    memory_limit: float | None = None,
) -> CompileResult:
    """Compile a model into the folder `output`. Raises RunError if the backend fails.

    `dims` and `shapes` fix sizes for good. Where each shape needs its own code, those of `inputs` are built.
    """
    started = time.monotonic()
    settings = Settings(timeout=timeout, memory_limit=memory_limit)
    chosen = open_backend(backend)
    folder = expanded(Path(output))
    for compiler in compilers_of(chosen):
        if not compiler.can(Saves):
            raise BackendError(
                f"{compiler.label} has no compiled form to save. Use one of {', '.join(names_with(Saves))}."
            )
    require_dialect(chosen, model)
    with Workspace(memory_limit=memory_limit) as workspace:
        pool = workspace.start(chosen, prepare=False)
        opened = verified(open_model(model, params, chosen.takes))
        claim_artifact(folder, [*opened.files, *input_files(inputs)])
        fixed = fix_dims(opened.model, dims, shapes) if dims or shapes else opened.model
        chosen.admit(fixed)
        samples = open_inputs(inputs, fixed, dims, shapes)
        if not samples and (as_split(chosen) or needs_shapes(chosen, fixed)):
            # Building for one generated input shows now, and not on the first run, if the model compiles.
            with suppress(InputError):
                samples = [inputs_to_run(fixed, 0, {}, {})]
        made = workspace.folder / "artifact"
        path = ModelFiles(workspace.folder).write(fixed)
        reply = pool.call(
            Call(write_pieces, (path, made, [one.feeds for one in samples])), settings.timeout or math.inf
        )
        known = describe_values(fixed)
        takes = value_infos(real_inputs(fixed.graph), known)
        gives = value_infos(fixed.graph.outputs, known)
        name = Path(opened.label).name
        version = installed_version("bringup")
        stored = answer_of(reply, chosen.label)
        pieces = publish_artifact(
            made, folder, Manifest(version, name, chosen.label, ports_of(takes), ports_of(gives), stored, {})
        )
    notes = (*opened.notes, _EACH_SHAPE) if any(piece.shapes == "each" for piece in pieces) else opened.notes
    return CompileResult(
        opened.label, chosen.label, folder, takes, gives, pieces, time.monotonic() - started, notes
    )
