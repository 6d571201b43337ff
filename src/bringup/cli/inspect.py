from typing import Any

import click

from bringup.cli.common import (
    json_option,
    params_option,
    print_json,
    size_options,
)


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "--node",
    "nodes",
    multiple=True,
    metavar="NAME",
    help="Show a node and its neighbours. A name or a glob; may repeat.",
)
@click.option("--depth", default=1, metavar="N", help="How far the neighbours reach. Default: 1.")
@click.option("--text", is_flag=True, help="Print the model as ONNX text, without its large weights.")
@size_options
@params_option
@json_option
def inspect(models: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Show what is in a model, or compare several.

    Gives inputs, outputs, opsets, operator counts, parameters and multiply-adds. For several
    models, the counts stand side by side.

    \b
    Examples:
      bringup inspect model.onnx --dim batch=1
      bringup inspect model.onnx --node '/layer1/*/Conv' --depth 2
      bringup inspect before.onnx after.onnx
    """
    if not as_json and (len(models) > 1) + bool(options["nodes"]) + options["text"] > 1:
        raise click.UsageError("Choose one of --node, --text and several models.")

    from bringup.editing.inspect import inspect as describe
    from bringup.editing.report import print_inspections
    from bringup.report.progress import show_status

    with show_status("Inspecting"):
        results = [describe(model, **options) for model in models]
    if as_json:
        print_json({"models": results})
    else:
        print_inspections(results)
    return 0
