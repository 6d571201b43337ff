"""The manual's page of all options: python -m bringup.cli.manual > docs/options.md"""

import sys
from collections.abc import Mapping

from bringup.cli.command import flags_of, help_of
from bringup.cli.commands import PLACES, job_named
from bringup.frame.option import Option
from bringup.frame.options import SHARED

_START = """\
# All options

This page is generated from the declarations that also give each command its flags, and each function its
keywords. An option that a run would ignore is refused, and so is one that is given twice and cannot repeat.
Every command takes `--json`. In Python, an option that may repeat takes a list or a dict.
"""
_HEADER = "| Flag | Keyword | Meaning |\n|---|---|---|"


def page() -> str:
    lines = [_START, "## Shared options\n", _HEADER]
    lines += [_row(name, option, SHARED) for name, option in SHARED.items()]
    for command in PLACES:
        job = job_named(command)
        flags = flags_of(job)
        arguments = "".join(f" {one.metavar}" for one in flags.values() if one.is_argument)
        lines += [
            f"\n## {command}\n",
            f"`bringup {command}{arguments}`, or `bringup.{job.function.__name__}`.",
        ]
        if shared := ", ".join(f"`{one.flag or name}`" for name, one in job.shared.items()):
            lines.append(f"Shared options: {shared}.")
        own = {
            name: one
            for name, one in (job.options | flags).items()
            if one != SHARED.get(name) and not one.is_argument and name != "as_json"
        }
        if own:
            lines += ["", _HEADER, *(_row(name, one, job.options) for name, one in own.items())]
    return "\n".join(lines) + "\n"


def _row(name: str, option: Option, keywords: Mapping[str, Option]) -> str:
    flags = ", ".join(option.flags.split())
    typed = f"`{f'{flags} {option.metavar}'.strip()}`" if flags else ""
    keyword = f"`{name}`" if name in keywords else ""
    if keyword and option.default is True:
        keyword = f"`{name}=False`"
    limits = option.within or " or ".join(option.choices)
    meaning = help_of(option) + (f" It must be {limits}." if limits else "")
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (typed, keyword, meaning)) + " |"


if __name__ == "__main__":
    sys.stdout.write(page())
