"""The entry point: the group of commands, and how each kind of error ends the process."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from bringup.cli.command import JobCommand
from bringup.cli.commands import COMMANDS, PLACES, job_named
from bringup.errors import BringupError, RunError, UndecidedError
from bringup.formats.sources import SUFFIXES
from bringup.report.json import to_json
from bringup.text import printable


class _Commands(click.Group):
    """A command's job is imported only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({name.split()[0] for name in PLACES})

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for heading, names in COMMANDS.items():
            commands = filter(None, (self.get_command(ctx, name.split()[0]) for name in names))
            with formatter.section(heading):
                formatter.write_dl([(f"{one.name:{width}}", one.get_short_help_str(200)) for one in commands])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        names = self.list_commands(ctx)
        for name in [cmd_name] if cmd_name in names else names:  # A misspelt one is compared with all.
            self.add_command(_command(name))
        return self.commands.get(cmd_name)


def _command(name: str) -> click.Command:
    if name in PLACES:
        return JobCommand(name, job_named(name))
    inner = [JobCommand(one.split()[1], job_named(one)) for one in PLACES if one.split()[0] == name]
    return click.Group(name, inner, help=inner[0].help)


def _print_json(data: dict[str, str]) -> None:
    click.echo(to_json(data))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="bringup")
def bringup() -> None:
    """Find what an ML compiler gets wrong in a model.

    MODEL is a file ({suffixes}),
    FILE.py:FUNCTION that returns (module, example_inputs), or hf:OWNER/REPO/PATH.

    \b
    Exit status: 0 in agreement, 1 the backend disagrees or fails,
    2 bad input, 3 undecided, 130 interrupted, 70 a bug in bringup.
    """


bringup.help = (bringup.help or "").format(suffixes=" ".join(SUFFIXES))


def run(arguments: Sequence[str]) -> int:
    def report(message: str, status: int, **more: str) -> int:
        click.echo(printable(message, lines=True), err=True)
        if "--json" in arguments:
            _print_json({"error": message, **more})
        return status

    try:
        return int(bringup.main(arguments, "bringup", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        if "--json" in arguments:
            _print_json({"error": error.format_message()})
        return 2
    except BringupError as error:
        return report(f"Error: {error}", 2)
    except UndecidedError as error:
        return report(f"Undecided: {error}", 3, verdict="undecided")
    except RunError as error:
        advice = "`bringup diagnose` tells bad inputs from a fault, and finds its nodes."
        return report(f"Error: {error}\n{advice}", 1, kind=error.kind, error=str(error))
    except (click.Abort, KeyboardInterrupt):
        return report("Interrupted.", 130)
    except Exception:
        import traceback

        return report(
            f"{traceback.format_exc()}This is a bug in bringup, not in the model or the backend.", 70
        )


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def main() -> NoReturn:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # Or each process that imports numpy has threads that spin for a tenth of a second, on our workers' cores.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")
    signal.signal(signal.SIGTERM, _interrupt)
    for stream in (sys.stdout, sys.stderr):  # A name in another script must not end the run.
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(50_000, 20, 20)  # Imports and graphs make many objects, and little garbage.
    status = run(sys.argv[1:])
    gc.freeze()  # Or exiting would walk them all.
    sys.exit(status)
