from pathlib import Path
from typing import Any

import click

from bringup.cli.common import (
    EXIT_STATUS,
    SECONDS,
    backend_option,
    device_option,
    json_option,
    limit_options,
    output_option,
    print_json,
    reference_option,
    repeated,
    tolerance_options,
)


@click.command()
@backend_option
@click.option("--budget", type=SECONDS, default=60, metavar="SECONDS", help="How long to look. Default: 60.")
@output_option("DIR", "Folder for the report and reproducers.", default="bringup-out")
@repeated("--ops", metavar="GLOB", help="Only these operators or patterns.")
@click.option("--like", metavar="MODEL", help="Vary the operators of this model.")
@click.option("--seed", default=0, metavar="N", help="Seed of the cases.")
@click.option(
    "--baseline", metavar="OLD.json", help="An earlier report. Fail only on the faults that it lacks."
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
@click.option(
    "--jobs", type=int, metavar="N", help="How many processes generate and try cases. Default: by the cores."
)
@device_option
@reference_option
@tolerance_options
@limit_options
@json_option
def fuzz(backend: str, output: str, as_json: bool, **options: Any) -> int:
    """Generate small models to find a backend's faults.

    Each distinct fault gets a reproducer. Another run into the same DIR goes on where this one ended.

    \b
    Example:
      bringup fuzz -b openvino --budget 5m -o bugs
    """
    from bringup.fuzzing.job import fuzz as run
    from bringup.fuzzing.report import print_fuzzing
    from bringup.report.progress import show_status
    from bringup.text import count

    with show_status("Fuzzing") as show:
        result = run(
            backend,
            output,
            on_progress=lambda cases, faults: show(
                f"Fuzzing: {count(cases, 'case')}, {count(faults, 'fault')} found"
            ),
            **options,
        )
    if as_json:
        print_json(result)
    else:
        print_fuzzing(result, Path(output).expanduser().absolute())
    return EXIT_STATUS[result.verdict]
