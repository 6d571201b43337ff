from collections.abc import Callable
from typing import Any

import click

from bringup.cli.common import (
    json_option,
    output_option,
    params_option,
    print_json,
    size_options,
    stack,
)

saving_options: Callable[[Any], Any] = stack(
    output_option("OUT.onnx", "The file to write; .onnxtxt for text.", required=True),
    click.option(
        "--external-data/--no-external-data",
        default=None,
        help="Put large weights in OUT.onnx.data. Default: if external already, or over 1.9 GB.",
    ),
)


@click.command()
@click.argument("model")
@saving_options
@click.option("--opset", type=int, metavar="N", help="Change the opset, with ONNX's converter.")
@click.option(
    "--verify/--no-verify",
    default=True,
    help="Check a change of opset, or a .mge file's conversion, by running. Default: on.",
)
@click.option("--inputs", multiple=True, metavar="PATH", help="Inputs to verify with. Default: generated.")
@size_options
@params_option
@json_option
def convert(model: str, as_json: bool, **options: Any) -> int:
    """Write a model as ONNX, with another opset or fixed sizes.

    \b
    Examples:
      bringup convert model.onnx --opset 17 --dim batch=1 -o fixed.onnx
      bringup convert net.relay --params weights.npz -o net.onnx
    """
    from bringup.editing.convert import convert as write
    from bringup.editing.report import print_saved
    from bringup.report.progress import show_status

    with show_status("Converting"):
        result = write(model, **options)
    (print_json if as_json else print_saved)(result)
    return 0
