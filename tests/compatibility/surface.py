"""What the manual shows, one line for each name: python -m tests.compatibility.surface > surface.txt"""

import dataclasses
import importlib
import inspect
import re

import click

from bringup.cli.main import bringup as group
from tests.support.command import ROOT

MODULES = [
    "bringup",
    "bringup.backends",
    "bringup.graph",
    "bringup.rules",
    "bringup.targets",
    "bringup.testing",
]
# The architecture's and the contributors' pages speak of what is inside.
PAGES = [path for path in (ROOT / "docs").glob("*.md") if path.stem not in ("architecture", "contributing")]
CODE = " ".join(
    " ".join(re.findall(r"```.*?```|`[^`\n]+`", path.read_text(), re.S))
    for path in [ROOT / "README.md", *PAGES]
)
HANDED_TO_RULES = ("Match", "Builder")  # The manual calls them `m` and `op`.
SHOWN = set(re.findall(r"\w+", CODE))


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
            item = getattr(module, name)
            path = f"{module.__name__}.{name}"
            if dataclasses.is_dataclass(item):
                # The fields of a result are the keys of its JSON, whether or not the manual names the class.
                fields = [one.name for one in dataclasses.fields(item) if one.repr]
                if module.__name__ == "bringup":
                    yield f"{path}: {' '.join(fields)}"
                elif name in SHOWN:
                    yield f"{path}: {' '.join(one for one in fields if one in SHOWN)}"
            elif name in SHOWN or name in HANDED_TO_RULES:
                yield from _named(path, item)


def _named(path, item):
    if not callable(item) or not getattr(item, "__module__", "").startswith("bringup"):
        yield path
    elif not inspect.isclass(item):
        yield path + _signature(item)
    else:
        is_made_by_users = f"{item.__name__}(" in CODE
        yield path + (_signature(item) if is_made_by_users else "")
        for name, method in vars(item).items():
            if inspect.isfunction(method) and name in SHOWN:
                yield f"{path}.{name}{_signature(method)}"


def _commands(command, path):
    context = click.Context(command)
    yield f"{path}: {' '.join('/'.join(p.opts + p.secondary_opts) for p in command.params)}"
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from _commands(command.get_command(context, name), f"{path} {name}")


def surface():
    return [*_python(), *_commands(group, "$ bringup")]


if __name__ == "__main__":
    print("\n".join(surface()))
