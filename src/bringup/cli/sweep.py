from pathlib import Path
from typing import Any

import click

from bringup.cli.common import (
    EXIT_STATUS,
    FACTOR,
    SECONDS,
    cache_option,
    judging_options,
    output_option,
    print_json,
)


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1)
@click.option(
    "-b", "--backend", "backends", multiple=True, default=["ort"], metavar="BACKEND", help="May repeat."
)
@output_option("DIR", "Folder for the matrix and reproducers.", default="bringup-out")
@click.option("--baseline", metavar="OLD.json", help="An earlier report. Fail only on what it lacks.")
@click.option(
    "--max-slowdown",
    type=FACTOR,
    metavar="FACTOR",
    help="Fail a model that takes so many times as long as in the baseline.",
)
@click.option("--suite", type=click.Choice(["onnx"]), help="Sweep ONNX's own operator tests.")
@click.option("--only", multiple=True, metavar="GLOB", help="Only these tests or operators of the suite.")
@click.option("--every", default=1, metavar="N", help="Only every Nth test of the suite.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
@click.option("--model-budget", type=SECONDS, metavar="SECONDS", help="Limit for one model on one backend.")
@judging_options
@cache_option
def sweep(
    models: tuple[str, ...], backends: tuple[str, ...], output: str, as_json: bool, **options: Any
) -> int:
    """Check and diagnose many models on many backends.

    A MODEL may be a folder of models. A sweep that was stopped resumes.

    \b
    Example:
      bringup sweep zoo/ -b tvm -b iree -o nightly --baseline last/report.json
    """
    from bringup.frame.startup import import_onnx_ir

    import_onnx_ir()
    from bringup.report.progress import show_status
    from bringup.sweeping.job import sweep as run
    from bringup.sweeping.report import print_sweep

    with show_status("Sweeping") as show:
        result = run(
            models,
            backends,
            output,
            on_cell=lambda _, done, total: show(f"Sweeping: {done:,} of {total:,} done"),
            **options,
        )
    if as_json:
        print_json(result)
    else:
        print_sweep(result, Path(output).expanduser().absolute())
    return EXIT_STATUS[result.verdict]
