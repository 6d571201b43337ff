from typing import Any

import click

from bringup.cli.common import (
    EXIT_STATUS,
    comparison_options,
    if_given,
    print_json,
)


@click.command()
@click.argument("model")
@click.option("--artifact", metavar="DIR", help="Check what bringup compile wrote, in place of a backend.")
@comparison_options
def check(model: str, backend: str, as_json: bool, **options: Any) -> int:
    """Say whether a backend agrees with the reference.

    \b
    Example:
      bringup check model.onnx -b tvm --inputs sample.npz
    """
    from bringup.diagnosis.check import check as run
    from bringup.diagnosis.report import print_check
    from bringup.report.progress import show_status
    from bringup.workers.forking import permit_forking

    permit_forking()
    with show_status("Checking"):
        result = run(model, if_given(backend), **options)
    (print_json if as_json else print_check)(result)
    return EXIT_STATUS[result.verdict]
