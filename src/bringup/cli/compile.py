from typing import Any

import click

from bringup.cli.common import (
    backend_option,
    json_option,
    output_option,
    params_option,
    print_json,
    repeated,
    size_options,
)
from bringup.cli.run import backend_limits, report_failure


@click.command()
@click.argument("model")
@backend_option
@output_option("ARTIFACT", "The folder to write.", required=True)
@params_option
@size_options
@repeated(
    "--inputs", metavar="PATH", help="Inputs whose shapes to build now, where each shape needs its own code."
)
@backend_limits
@json_option
def compile(model: str, backend: str, as_json: bool, **options: Any) -> int:
    """Compile a model to an artifact, which run and check take.

    \b
    Example:
      bringup compile model.onnx -b tvm:triple=aarch64-linux-gnu -o model-arm
      bringup run model-arm --device qemu:aarch64 -o outputs.npz
    """
    from bringup.deployment.compile import compile as execute
    from bringup.deployment.report import print_compile
    from bringup.errors import RunError
    from bringup.report.progress import show_status

    try:
        with show_status("Compiling"):
            result = execute(model, backend, **options)
    except RunError as error:
        return report_failure(str(error), error.kind, as_json)
    (print_json if as_json else print_compile)(result)
    return 0
