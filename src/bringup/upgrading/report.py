"""Printing what `upgrade` did."""

from bringup.report.console import Screen, short_path
from bringup.text import count
from bringup.upgrading.result import Upgrade


def print_upgrade(result: Upgrade) -> None:
    screen = Screen()
    done = sum(script.kept_as is not None for script in result.scripts)
    screen.line(f"Upgraded {count(done, 'script')} in {count(result.reproducers, 'reproducer')}.")
    for script in result.scripts:
        said = f"the old one is {script.kept_as.name}" if script.kept_as else script.message
        screen.line(f"{short_path(script.path)}: {said}", indent=2)
