from pathlib import Path
from typing import Any

import click

from bringup.cli.common import (
    EXIT_STATUS,
    cache_option,
    comparison_options,
    if_given,
    output_option,
    print_json,
)


@click.command()
@click.argument("model")
@output_option("DIR", "Folder for reproducers and the report.", default="bringup-out")
@comparison_options
@cache_option
def diagnose(model: str, backend: str, output: str, as_json: bool, **options: Any) -> int:
    """Find every faulty node, and write a reproducer for each fault.

    \b
    Example:
      bringup diagnose model.onnx -b iree -o out
    """
    from bringup.diagnosis.job import Interrupted
    from bringup.diagnosis.job import diagnose as run
    from bringup.report.progress import show_progress
    from bringup.workers.forking import permit_forking

    permit_forking()
    try:
        with show_progress() as on_progress:
            result = run(model, if_given(backend), output, on_progress=on_progress, **options)
        status = EXIT_STATUS[result.verdict]
    except Interrupted as stop:
        result = stop.result
        status = 130
    if as_json:
        print_json(result)
    else:
        from bringup.diagnosis.report import print_diagnosis

        print_diagnosis(result, Path(output).expanduser().absolute())
    return status
