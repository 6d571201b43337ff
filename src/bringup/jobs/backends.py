"""`backends`: what is installed, and how to install the rest."""

import importlib.metadata

from bringup.backends.base import installed_version
from bringup.backends.registry import BUILT_IN, ENTRY_POINTS, install_command
from bringup.results.deployment import BackendInfo


def list_backends() -> tuple[BackendInfo, ...]:
    """Describe each built-in backend and each plug-in, without importing any."""
    found = []
    for name, backend in BUILT_IN.items():
        versions = list(backend.versions().values())
        missing = None in versions
        install = install_command(backend) if missing else None
        options = backend.known_options + (("python",) if backend.takes == "onnx" else ())
        found.append(BackendInfo(name, not missing, versions[0], options, install))
    # Named here, since importing them would take a second.
    found.append(BackendInfo("sim", True, installed_version("bringup"), ("target", "match"), None))
    found.append(
        BackendInfo("split", True, installed_version("bringup"), ("TARGET", "node:NAME", "host"), None)
    )
    for point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        found.append(BackendInfo(point.name, True, point.dist.version if point.dist else None, (), None))
    return tuple(found)
