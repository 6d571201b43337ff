from typing import Any

import click

from bringup.cli.common import output_option, print_json, repeated
from bringup.cli.rewrite import check_options


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@repeated(
    "-t",
    "--target",
    "targets",
    metavar="TARGET",
    help="nnapi (with level=N, via=ort), coreml, flexasr, hlscnn, vta, vta16, or a .toml file.",
)
@repeated(
    "-b",
    "--backend",
    "backends",
    metavar="BACKEND",
    help="Ask a real toolchain: qnn, ort:provider=NAME, openvino, executorch, litert or vela.",
)
@click.option(
    "--match",
    multiple=True,
    default=["flexible"],
    type=click.Choice(["exact", "flexible"]),
    help="Take the model as written, or (the default) rewrite rejected nodes. Give both to compare.",
)
@click.option(
    "--pattern", "patterns", multiple=True, metavar="FILE", help="Add a pattern, in ONNX text or Relay."
)
@click.option(
    "-r", "--rule", "rules", multiple=True, metavar="RULE", help="Try this rule too, as in rewrite."
)
@click.option(
    "--share", is_flag=True, help="Divide each model among the targets, in their order. -o implies it."
)
@click.option("--min-size", default=1, metavar="N", help="Leave regions of fewer source ops on the host.")
@output_option("OUT.onnx", "Write the model with each region as a function.")
@click.option("--html", metavar="FILE.html", help="Write the report as a page too.")
@click.option("--rejected", is_flag=True, help="List every node that stays on the host, with its reason.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "markdown"]),
    default="table",
    help="Of the report.",
)
@check_options
def offload(models: tuple[str, ...], rejected: bool, form: str, as_json: bool, **options: Any) -> int:
    """Say how much of a model an accelerator takes, and why not the rest.

    \b
    Examples:
      bringup offload model.onnx -t nnapi --dim batch=1 -o parts.onnx
      bringup offload model.onnx -b qnn --dim batch=1
      bringup offload *.relay -t flexasr -t vta --match exact --format csv
    """
    if form != "table" and (as_json or rejected):
        raise click.UsageError(f"--format {form} prints only the table. Leave out --json and --rejected.")
    from bringup.offloading.job import offload as run
    from bringup.offloading.report import offload_csv, print_closing, print_offload, to_markdown
    from bringup.report.console import Screen
    from bringup.report.progress import show_status

    with show_status("Placing the nodes"):
        result = run(models, **options)
    if as_json:
        print_json(result)
    elif form == "table":
        print_offload(result, rejected)
    else:
        click.echo(offload_csv(result) if form == "csv" else to_markdown(result), nl=False)
        print_closing(Screen(stderr=True), result)
    return 1 if result.check is not None and result.check.verdict == "fail" else 0
