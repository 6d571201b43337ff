from typing import Any

import click

from bringup.cli.common import (
    json_option,
    params_option,
    print_json,
    repeated,
)
from bringup.cli.convert import saving_options


@click.command()
@click.argument("model")
@saving_options
@repeated("--from", "from_values", metavar="VALUE", help="A value to make an input.")
@repeated("--to", "to_values", metavar="VALUE", help="A value to make an output.")
@repeated("--node", "nodes", metavar="NAME", help="A node to take: a name or a glob.")
@repeated("--module", "modules", metavar="PATH", help="A PyTorch module to take, such as layer1.0.")
@click.option("--first", type=int, metavar="N", help="Take the first N nodes.")
@click.option("--after", type=int, metavar="N", help="Take all but the first N nodes.")
@params_option
@json_option
def extract(model: str, as_json: bool, **options: Any) -> int:
    """Save a part of a model as a model of its own.

    \b
    Examples:
      bringup extract model.onnx --from hidden --to logits -o head.onnx
      bringup extract model.onnx --module encoder.layer.0 -o layer.onnx
      bringup extract model.onnx --first 100 -o start.onnx
    """
    from bringup.editing.extract import extract as cut
    from bringup.editing.report import print_saved
    from bringup.report.progress import show_status

    with show_status("Extracting"):
        result = cut(model, **options)
    (print_json if as_json else print_saved)(result)
    return 0
