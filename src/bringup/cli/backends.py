import click

from bringup.cli.common import json_option, print_json


@click.command()
@json_option
def backends(as_json: bool) -> int:
    """List the backends, their versions, and how to install the rest.

    \b
    Example:
      bringup backends
    """
    from bringup.deployment.list_backends import list_backends
    from bringup.report.console import Screen

    found = list_backends()
    if as_json:
        print_json({"backends": found})
    else:
        rows = [
            (
                info.name,
                info.version if info.installed else "not installed",
                info.install or ", ".join(info.options),
            )
            for info in found
        ]
        Screen().table(("backend", "version", "options, or how to install"), rows)
    return 0
