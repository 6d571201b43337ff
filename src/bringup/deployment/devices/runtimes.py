"""The programs that run compiled code on a device. They come from the makers' own wheels."""

import hashlib
import importlib.metadata
import os
import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from bringup.backends.abilities import DeviceRuntime
from bringup.backends.linkers import find_compiler
from bringup.backends.machines import Machine, this_machine
from bringup.errors import SetupError
from bringup.installing import WHEELS_ONLY, InstallError, run_pip, run_program
from bringup.output import draft_folder, user_cache

_GLIBC_MINORS = range(17, 40)


def runtime_versions(runtime: DeviceRuntime) -> dict[str, str]:
    return {package: importlib.metadata.version(package) for package in runtime.files}


def runtime_folder(runtime: DeviceRuntime, machine: Machine) -> Path:
    versions = "-".join(runtime_versions(runtime).values())
    source = f"-{hashlib.sha256(runtime.source.read_bytes()).hexdigest()[:8]}" if runtime.source else ""
    return user_cache() / "runtimes" / f"{runtime.name}-{versions}-{machine.architecture}{source}"


def _files(runtime: DeviceRuntime) -> list[str]:
    return [file for files in runtime.files.values() for file in files]


def is_prepared(runtime: DeviceRuntime, machine: Machine) -> bool:
    names = {runtime.program, *(Path(file).name for file in _files(runtime))}
    return all((runtime_folder(runtime, machine) / name).is_file() for name in names)


def find_runtime(runtime: DeviceRuntime, machine: Machine, device: str) -> Path:
    """Return the folder of a runtime. Nothing is downloaded unasked."""
    if not is_prepared(runtime, machine):
        if not machine.is_like(this_machine()):
            raise SetupError(
                f"The {runtime.name} runtime for {machine} is missing. Run: bringup device prepare {device}"
            )
        prepare_runtime(runtime, machine)
    return runtime_folder(runtime, machine)


def prepare_runtime(runtime: DeviceRuntime, machine: Machine) -> None:
    if machine.system != "linux":
        raise SetupError(f"There are no runtimes to fetch for {machine}. Run TVM's RPC server there instead.")
    compiler = find_compiler(machine, "g++") if runtime.source else ""
    folder = runtime_folder(runtime, machine)
    with draft_folder(folder, replace=folder.exists() and not is_prepared(runtime, machine)) as draft:
        if machine.is_like(this_machine()):
            for package, files in runtime.files.items():
                for file in files:
                    shutil.copy(_installed(package, file), draft)
        else:
            _fetch(_files(runtime), runtime_versions(runtime), machine, draft)
        if compiler:
            build = [compiler, "-std=c++17", "-O1", str(runtime.source), "-o", str(draft / runtime.program)]
            _call([*build, *runtime.flags(draft)], f"The runner does not build for {machine}")


def _installed(package: str, file: str) -> Path:
    path = Path(str(importlib.metadata.distribution(package).locate_file(file)))
    if not path.exists():
        raise SetupError(f"{package} has no {file}. Devices need its released wheel: install that.")
    return path


def _fetch(files: Sequence[str], versions: Mapping[str, str], machine: Machine, folder: Path) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    platforms = [f"--platform={tag}_{machine.architecture}" for tag in tags]
    pins = [f"{package}=={version}" for package, version in versions.items()]
    with tempfile.TemporaryDirectory() as wheels:
        try:
            run_pip(["download", "--no-deps", WHEELS_ONLY, f"--dest={wheels}", *platforms, *pins])
        except InstallError as error:
            raise SetupError(f"pip cannot fetch {' and '.join(pins)} for {machine}: {error}") from None
        for wheel in Path(wheels).glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                for file in files:
                    with suppress(KeyError):
                        (folder / Path(file).name).write_bytes(archive.read(file))
                        os.chmod(folder / Path(file).name, 0o755)
    if missing := [file for file in files if not (folder / Path(file).name).exists()]:
        raise SetupError(f"The wheels for {machine} have no {missing[0]}. Install another version.")


def _call(command: Sequence[str], failure: str) -> None:
    try:
        run_program(command)
    except InstallError as error:
        raise SetupError(f"{failure}: {error}") from None
