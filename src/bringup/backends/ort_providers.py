"""ONNX Runtime's execution providers: finding one, built in or a plug-in, and asking which nodes it took."""

import importlib
import importlib.util
import os
import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from bringup.backends.abilities import AssignedOp, Assignment
from bringup.errors import BackendError
from bringup.text import quote, suggest

CPU = "CPUExecutionProvider"
RECORD_ASSIGNMENT = {"session.record_ep_graph_assignment_info": "1"}


# Reproducers hold copies of these two functions, so they follow the rule in scripts.py.
def add_plugin(options: Any, name: str, settings: dict[str, str], library: str) -> None:
    """`library` is the provider's shared library, or the Python package that holds that."""
    import importlib
    import os

    import onnxruntime as ort

    if name not in ort.get_available_providers():  # A library can be registered only once in a process.
        is_file = os.path.isfile(library)
        ort.register_execution_provider_library(
            name, library if is_file else importlib.import_module(library).get_library_path()
        )
    if not (devices := [device for device in ort.get_ep_devices() if device.ep_name == name]):
        found = sorted({device.ep_name for device in ort.get_ep_devices()})
        raise RuntimeError(f"The plug-in offers no device for {name}. There are devices for {found}")
    options.add_provider_for_devices(devices, settings)


def require_provider_took_all(session: Any, name: str) -> None:
    # CUDA has kernels for these, and leaves them on the CPU only where they compute shapes, by design.
    shapes = "Gather Unsqueeze Squeeze Concat Slice Cast Reshape Add Sub Mul Div Equal Where".split()
    allowed = shapes if name.startswith("CUDA") else []
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name.startswith("CPU")]
    left = [
        (node.op_type, node.name)
        for part in parts
        for node in part.get_nodes()
        if node.op_type not in allowed
    ]
    if left:  # A quantised operator is declined together with its quantisers, which are not the cause.
        op, node = min(left, key=lambda entry: entry[0].endswith("uantizeLinear"))
        raise NotImplementedError(f"{name} does not support the {op} node '{node}'")


def find_provider(asked: str, library: str) -> tuple[str, str]:
    """Return a provider's full name, and its library if it is a plug-in."""
    import onnxruntime as ort

    if os.path.isfile(library):
        return asked, os.path.abspath(library)
    short = short_name(asked)
    # The makers of plug-ins name their packages so, and give each the same two functions.
    packages = [library] if library else [f"onnxruntime_{short}", f"onnxruntime_ep_{short}"]
    for package in filter(_is_installed, packages):
        module = importlib.import_module(package)
        if hasattr(module, "get_library_path") and hasattr(module, "get_ep_names"):
            names = module.get_ep_names()
            return next((name for name in names if short_name(name) == short), names[0]), package
    if library:
        raise BackendError(f"ort: library={library} is neither a file nor the package of a plug-in provider.")
    for name in (available := ort.get_available_providers()):
        if short_name(name) == short:
            return str(name), ""
    raise BackendError(
        f"This ONNX Runtime has no provider {quote(asked)}, and would silently fall back to the CPU."
        f"{suggest(asked, available)} It has {', '.join(available)}. Install another build, or name a "
        "plug-in with library=FILE or library=PACKAGE."
    )


def short_name(name: str) -> str:
    return name.lower().removesuffix("executionprovider")


def _is_installed(package: str) -> bool:
    return package.isidentifier() and importlib.util.find_spec(package) is not None


def assignment_of(session: Any, path: Path, reasons: Mapping[str, str]) -> Assignment:
    """`reasons` says why the provider declined a node, by its name in the optimised model."""
    import onnx

    names = {node.name for node in onnx.load(path, load_external_data=False).graph.node}
    ops = []
    is_compiled = False
    for number, part in enumerate(session.get_provider_graph_assignment_info()):
        is_compiled |= part.ep_name != CPU and len(part.get_nodes()) > 1
        for node in part.get_nodes():
            partition = None if part.ep_name == CPU else number
            reason = reasons.get(node.name, "")
            ops.append(AssignedOp(node.op_type, partition, _sources_of(node.name, names), reason))
    # A provider that has kernels, and compiles nothing, is given its nodes one by one.
    return Assignment(tuple(ops), has_partitions=is_compiled)


def _sources_of(name: str, names: Container[str]) -> tuple[str, ...]:
    """Optimisers name what they make after a node that it replaces: `conv_token_3`, `mm/MatMulAddFusion`."""
    ends = [len(name), *(found.start() for found in reversed(list(re.finditer("[/_]", name))))]
    return next(((name[:end],) for end in ends if name[:end] in names), ())
