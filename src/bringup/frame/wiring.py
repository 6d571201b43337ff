"""Turning what a user names into a backend. Importing this is cheap.

Splits, simulators, devices, artifacts and repaired folders are imported only when one is named, so
`check` and `diagnose` on a plain backend load none of that code.
"""

import os
import re
from pathlib import Path

from bringup.backends.base import Backend
from bringup.backends.registry import (
    BackendSpec,
    is_command,
    parse_options,
    resolve,
    split_name,
    usual_spelling,
)
from bringup.errors import UsageError
from bringup.formats.sources import ModelSource, format_of
from bringup.output import expanded

_AT_DEVICE = re.compile(r"(.*?)@((?:qemu:|(?:rpc|tracker|ssh)://).*)", re.S)


def open_backend(spec: BackendSpec, device: str | None = None) -> Backend:
    """Return the backend that `spec` names, as `-b` would, running on `device` if there is one."""
    name, unnamed = split_name(spec)
    if name:
        backend = open_backend(unnamed, device)
        backend.given_name = name
        return backend
    if device is not None:
        if os.name != "posix":
            raise UsageError("Devices are not supported on Windows. Run bringup under WSL.")
        from bringup.deployment.wiring import on_device

        return on_device(open_backend(spec), device)
    if not isinstance(spec, str) or is_command(spec):
        return resolve(spec)
    name, _, settings = (spec := usual_spelling(spec)).partition(":")
    if name == "split":
        from bringup.deployment.wiring import open_split

        return open_split(spec, open_backend)
    if found := _AT_DEVICE.fullmatch(spec):
        return open_backend(found[1], found[2])
    if name == "sim":
        from bringup.deployment.simulator import Simulator

        return Simulator(parse_options(settings))
    return resolve(spec)


def artifact_backend(path: Path, device: str | None = None) -> Backend:
    """Return a backend that runs a compiled artifact in place of the model that it is given."""
    from bringup.deployment.artifact import Artifact

    return Artifact(expanded(path), device)


def model_and_backend(source: ModelSource, backend: BackendSpec | None) -> tuple[ModelSource, BackendSpec]:
    """A repaired folder holds a model, and names its backend. Any other model runs on ort by default."""
    source = expanded(source)
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        from bringup.workarounds.stored import open_repaired

        if repaired := open_repaired(source, backend, open_backend):
            return repaired
    return source, "ort" if backend is None else backend


def require_onnx(backend: Backend, job: str) -> Backend:
    if backend.takes != "onnx":
        raise UsageError(f"{backend.name} takes only PyTorch models. To {job}, choose another backend.")
    return backend


def require_dialect(backend: Backend, source: ModelSource) -> None:
    if backend.takes == "fx" and format_of(source) != "pytorch":
        raise UsageError(f"{backend.name} takes PyTorch models. Give a .pt2 file or FILE.py:FUNCTION.")


def reference_for(backend: Backend, source: ModelSource, reference: BackendSpec) -> Backend:
    """Return the reference, once it is sure that the model and both backends are of one dialect."""
    require_dialect(backend, source)
    return reference_of(backend, reference)


def reference_of(backend: Backend, reference: BackendSpec) -> Backend:
    if backend.takes == "onnx":
        return require_onnx(open_backend(reference), f"be the reference of {backend.name}")
    if reference not in ("reference", "eager"):
        raise UsageError(f"The reference of {backend.name} is eager PyTorch. Leave --reference out.")
    return resolve("eager")
