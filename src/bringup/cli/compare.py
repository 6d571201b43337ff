from pathlib import Path
from typing import Any

import click

from bringup.cli.common import EXIT_STATUS, judging_options, output_option, print_json


@click.command()
@click.argument("original")
@click.argument("changed")
@click.option(
    "-b",
    "--backend",
    metavar="BACKEND",
    help="Run CHANGED here too, and tell the backend's share of the loss.",
)
@output_option("DIR", "Folder for the report, with its plots.")
@judging_options
def compare(
    original: str, changed: str, backend: str | None, output: str | None, as_json: bool, **options: Any
) -> int:
    """Find which layers of a quantised, float16 or optimised model lost accuracy.

    Layers are ranked by their effect on the outputs, each with its cause.

    \b
    Example:
      bringup compare f32.onnx int8.onnx --inputs samples/ -o out
    """
    from bringup.precision.job import compare as run
    from bringup.precision.report import print_comparison
    from bringup.report.progress import show_progress

    with show_progress() as on_progress:
        result = run(original, changed, backend, output, on_progress=on_progress, **options)
    if as_json:
        print_json(result)
    else:
        print_comparison(result, None if output is None else Path(output).expanduser().absolute())
    return EXIT_STATUS[result.verdict]
