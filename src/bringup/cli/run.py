from typing import Any

import click

from bringup.cli.common import (
    GIBIBYTES,
    SECONDS,
    backend_option,
    device_option,
    if_given,
    input_options,
    json_option,
    output_option,
    print_json,
    repeated,
    stack,
    step_options,
)

backend_limits = stack(
    click.option(
        "--timeout", type=SECONDS, metavar="SECONDS", help="Limit for the backend's work. Default: none."
    ),
    click.option(
        "--memory-limit",
        type=GIBIBYTES,
        metavar="GIB",
        help="Limit for the backend. Default: half the machine's.",
    ),
)


def report_failure(message: str, kind: str, as_json: bool) -> int:
    click.echo(
        f"Error: {message}\n`bringup diagnose` tells bad inputs from a fault, and finds its nodes.", err=True
    )
    if as_json:
        print_json({"kind": kind, "error": message})
    return 1


@click.command()
@click.argument("model", metavar="MODEL|ARTIFACT")
@backend_option
@device_option
@output_option("OUTPUTS.npz", "Where to save the outputs, by name.", required=True)
@repeated(
    "--value",
    "values",
    metavar="NAME",
    help="Compute this value, which may be an inner one, in place of the outputs.",
)
@input_options
@step_options
@backend_limits
@json_option
def run(model: str, backend: str, as_json: bool, **options: Any) -> int:
    """Run a model or an artifact, and save its outputs.

    \b
    Example:
      bringup run model.onnx -b tvm --inputs sample.npz -o outputs.npz
    """
    from bringup.deployment.report import print_run, run_summary
    from bringup.deployment.result import SimulatedRun
    from bringup.deployment.run import run as execute
    from bringup.errors import RunError
    from bringup.report.console import Screen
    from bringup.report.progress import show_status
    from bringup.report.simulation import print_simulation

    try:
        with show_status("Running"):
            result = execute(model, if_given(backend), **options)
    except RunError as error:
        return report_failure(str(error), error.kind, as_json)
    if as_json:
        print_json(run_summary(result))
        return 0
    print_run(result)
    if isinstance(result, SimulatedRun):
        print_simulation(Screen(), result.simulation)
    return 0
