from pathlib import Path
from typing import Any

import click

from bringup.cli.common import (
    EXIT_STATUS,
    backend_option,
    budget_option,
    device_option,
    if_given,
    input_options,
    json_option,
    limit_options,
    output_option,
    print_json,
    reference_option,
    tolerance_options,
)


@click.command()
@click.argument("model")
@backend_option
@output_option("DIR", "Folder for the report and the slowest layer's reproducer.", default="bringup-out")
@device_option
@reference_option
@input_options
@tolerance_options
@limit_options
@budget_option
@json_option
def profile(model: str, backend: str, output: str, as_json: bool, **options: Any) -> int:
    """Find the layers that make a model slow on a backend.

    Times the model and each layer against the reference, and looks for a
    faster equal form of the layer that loses the most time.

    \b
    Example:
      bringup profile model.onnx -b tvm --dim batch=1 -o out
    """
    from bringup.profiling.job import profile as run
    from bringup.profiling.report import print_profile
    from bringup.report.progress import show_status
    from bringup.workers.forking import permit_forking

    permit_forking()
    with show_status("Loading") as show:
        result = run(model, if_given(backend), output, on_progress=show, **options)
    if as_json:
        print_json(result)
    else:
        print_profile(result, Path(output).expanduser().absolute())
    return EXIT_STATUS[result.verdict]
