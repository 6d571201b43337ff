from typing import Any

import click

from bringup.cli.common import (
    EXIT_STATUS,
    GIBIBYTES,
    backend_option,
    budget_option,
    if_given,
    input_options,
    json_option,
    limit_options,
    print_json,
    repeated,
)


@click.command()
@click.argument("model", metavar="MODEL|REPRODUCER")
@click.argument("builds", metavar="[BUILD]...", nargs=-1)
@backend_option
@click.option("--good", metavar="VERSION", help="A release, or a BUILD, without the fault.")
@click.option("--bad", metavar="VERSION", help="One with the fault.")
@click.option("--python", metavar="PYTHON", help="Install releases for this Python. Default: this one.")
@click.option("--package", metavar="NAME", help="The backend's package, if it is not the usual one.")
@repeated("--with", "requirements", metavar="REQUIREMENT", help="Install this beside each release.")
@click.option(
    "--cache-limit", type=GIBIBYTES, default=4.0, metavar="GIB", help="Size of kept environments. Default: 4."
)
@click.option(
    "--reference", default="reference", metavar="BACKEND", help="Default: ONNX Runtime with optimisation off."
)
@input_options
@click.option("--samples", default=1, metavar="N", help="How many sets of inputs to generate.")
@click.option("--special-values", is_flag=True, help="Also try NaN, infinities, zeros and ties.")
@click.option("--rtol", type=float, help="Relative tolerance, as in numpy. Default: by dtype.")
@click.option("--atol", type=float, help="Absolute tolerance, as in numpy. Default: by dtype and scale.")
@limit_options
@budget_option
@json_option
def bisect(model: str, backend: str, as_json: bool, **options: Any) -> int:
    """Find the release that brought a fault, or its fix.

    If the good release is the newer one, this finds the fix. Each BUILD is an
    environment or a backend such as 'cmd:...', the oldest first. If there are
    any, they are searched in place of releases.

    \b
    Examples:
      bringup bisect model.onnx -b ort --good 1.16.0 --bad 1.24.1
      bringup bisect out/fault-1-Relu nightly/*
    """
    from bringup.bisecting.job import bisect as run
    from bringup.bisecting.report import print_bisection
    from bringup.report.progress import show_status

    with show_status("Loading") as show:
        result = run(model, if_given(backend), on_progress=show, **options)
    if as_json:
        print_json(result)
    else:
        print_bisection(result)
    return 0 if result.verdict == "found" else EXIT_STATUS[result.verdict]
