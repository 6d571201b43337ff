"""The public surface, one line for each name: python -m tests.compatibility.surface > surface.txt"""

import dataclasses
import importlib
import inspect

import click

from bringup.cli.main import bringup as group
from bringup.frame.options import Options

MODULES = [
    "bringup",
    "bringup.backends",
    "bringup.graph",
    "bringup.rules",
    "bringup.targets",
    "bringup.testing",
]


def _signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception with no arguments of its own.
        return ""
    plain = [p.replace(annotation=p.empty, default=_default(p)) for p in parameters]
    return str(inspect.Signature(plain))


def _default(parameter):
    stable = " at 0x" not in repr(parameter.default)
    return parameter.default if stable else ...


def _python():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            if not callable(item) or not getattr(item, "__module__", "").startswith("bringup"):
                yield path
            elif dataclasses.is_dataclass(item):
                yield f"{path}: {' '.join(field.name for field in dataclasses.fields(item))}"
            else:
                yield path + _signature(item)
                methods = vars(item).items() if inspect.isclass(item) else ()
                yield from (
                    f"{path}.{k}{_signature(v)}" for k, v in methods if inspect.isfunction(v) and k[0] != "_"
                )
    yield f"options: {' '.join(Options.__annotations__)}"


def _commands(command, path):
    context = click.Context(command)
    yield f"{path}: {' '.join('/'.join(p.opts + p.secondary_opts) for p in command.params)}"
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from _commands(command.get_command(context, name), f"{path} {name}")


def surface():
    return [*_python(), *_commands(group, "$ bringup")]


if __name__ == "__main__":
    print("\n".join(surface()))
