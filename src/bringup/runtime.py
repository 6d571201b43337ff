"""Modules of the first release, under the names by which its reproducers unpickle their backends."""

import importlib
import sys

for _name in ("devices", "devices.address", "devices.remote", "manifest", "simulator", "split"):
    sys.modules[f"{__name__}.{_name}"] = importlib.import_module(f"bringup.deployment.{_name}")
