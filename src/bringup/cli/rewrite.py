from typing import Any

import click

from bringup.cli.common import (
    SECONDS,
    input_options,
    json_option,
    output_option,
    print_json,
    repeated,
    stack,
)

check_options = stack(
    click.option("--approximate", is_flag=True, help="Allow rules that change values by more than rounding."),
    click.option(
        "--no-check", "check", flag_value=False, default=True, help="Do not compare the result with MODEL."
    ),
    input_options,
    click.option("--rtol", type=float, help="Relative tolerance of the check. Default: by dtype."),
    click.option("--atol", type=float, help="Absolute tolerance of the check. Default: by dtype and scale."),
    json_option,
)


@click.command()
@click.argument("model", required=False)
@click.option(
    "-r",
    "--rule",
    "rules",
    multiple=True,
    metavar="RULE",
    help="A rule, a family, FILE.py or FILE.py:NAME. May repeat. Default: fold and inference.",
)
@output_option("OUT.onnx", "Where to write the result, if it passes the check.")
@click.option("--list", "as_list", is_flag=True, help="List the built-in rules by family.")
@repeated("--node", "nodes", metavar="NAME", help="Rewrite only this node.")
@click.option("--max-rewrites", type=int, metavar="N", help="Default: 1,000 and 20 for each node.")
@click.option("--budget", type=SECONDS, metavar="SECONDS", help="Stop applying rules after this long.")
@check_options
def rewrite(
    model: str | None,
    rules: tuple[str, ...],
    nodes: tuple[str, ...],
    as_list: bool,
    as_json: bool,
    **options: Any,
) -> int:
    """Apply rewrite rules, and check the result against the model.

    \b
    Example:
      bringup rewrite model.onnx -r inference -r sum-to-adds -o out.onnx
    """
    if model is None and not as_list:
        raise click.UsageError("Give a MODEL, or --list.")
    from bringup.editing.report import print_rewrite, print_rules, rules_as_data, without_model
    from bringup.rules.library import families

    if as_list or model is None:
        print_json(rules_as_data(families())) if as_json else print_rules(families())
        return 0
    from bringup.editing.rewrite import DEFAULT_RULES
    from bringup.editing.rewrite import rewrite as run
    from bringup.report.progress import show_status

    specs = [name for text in rules for name in ([text] if ".py" in text else text.split(","))]
    with show_status("Rewriting"):
        result = run(model, specs or DEFAULT_RULES, nodes=nodes or None, **options)
    print_json(without_model(result)) if as_json else print_rewrite(result)
    return 1 if result.verdict == "failed" else 0
