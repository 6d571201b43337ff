from pathlib import Path
from typing import Any

import click

from bringup.cli.common import (
    EXIT_STATUS,
    cache_option,
    comparison_options,
    output_option,
    print_json,
    repeated,
)


@click.command()
@click.argument("model")
@output_option("DIR", "Folder for the result and report.", default="bringup-out")
@repeated("-r", "--rule", "rules", metavar="FILE.py", help="Your own rules, tried first.")
@click.option(
    "--original", metavar="MODEL", help="The float model. Win accuracy back, up to --metric and --at-least."
)
@comparison_options
@cache_option
@click.option("--trust-reference", is_flag=True, help="Repair disputed faults too, to match the reference.")
def repair(model: str, backend: str, output: str, as_json: bool, **options: Any) -> int:
    """Get round a backend's faults, and prove the result on fresh inputs.

    For each fault it tries an equivalent graph, then a backend option, then
    running the nodes on the reference. The result is DIR/repaired.onnx, or the
    folder DIR/repaired where rewriting is not enough. run and check take either.

    With --original, MODEL is a quantised or float16 version of that. It keeps as
    much low precision as the metric allows.

    \b
    Examples:
      bringup repair int8.onnx --original f32.onnx --metric cosine --at-least 0.99
      bringup repair hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx -b iree -o out
    """
    from bringup.report.progress import show_progress
    from bringup.workarounds.job import repair as run
    from bringup.workarounds.report import print_repair

    with show_progress() as on_progress:
        result = run(model, backend, output, on_progress=on_progress, **options)
    if as_json:
        print_json(result)
    else:
        print_repair(result, Path(output).expanduser().absolute())
    is_settled = result.finished and not (result.result and result.disputed_nodes)
    return EXIT_STATUS[result.verdict if is_settled else "undecided"]
