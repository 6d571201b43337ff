"""Finding the C compiler that links code for another machine."""

import os
import shutil
from pathlib import Path

from bringup.backends.machines import Machine, this_machine
from bringup.errors import SetupError

_NDK_HOMES = ("ANDROID_NDK_HOME", "ANDROID_NDK_ROOT", "ANDROID_NDK")
_ANDROID_LEVEL = 24


def find_compiler(machine: Machine, name: str = "gcc", triple: str | None = None) -> str:
    """Return the path of `gcc` or `g++` for a machine, or raise with the way to get one."""
    if machine.system == "android":
        return _ndk_compiler(machine)
    if machine.is_like(this_machine()):
        names, package = [name, {"gcc": "cc", "g++": "c++"}[name]], name
    else:
        names = [f"{prefix}-{name}" for prefix in (triple, machine.triple) if prefix]
        package = f"{name}-{machine.triple.replace('_', '-')}"
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise SetupError(
        f"Building for {machine} needs {names[-1 if triple else 0]}, which is not on the PATH. "
        f"On Debian and Ubuntu: apt install {package}"
    )


def _ndk_compiler(machine: Machine) -> str:
    if given := os.environ.get("TVM_NDK_CC"):
        if not (found := shutil.which(given)):
            raise SetupError(f"TVM_NDK_CC is {given}, which is not a program. Point it at the NDK's clang.")
        return found
    pattern = f"toolchains/llvm/prebuilt/*/bin/{machine.triple}{_ANDROID_LEVEL}-clang"
    for home in filter(None, map(os.environ.get, _NDK_HOMES)):
        for compiler in Path(home).glob(pattern):
            return str(compiler)
    raise SetupError(
        "Linking for Android needs the Android NDK, and none was found. Install it, and set "
        "ANDROID_NDK_HOME to its folder or TVM_NDK_CC to its clang."
    )
