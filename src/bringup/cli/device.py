import click

from bringup.cli.common import json_option, print_json


@click.group()
def device() -> None:
    """Get a device ready for --device.

    \b
    Example:
      bringup device prepare qemu:aarch64
    """


@device.command()
@click.argument("name", metavar="DEVICE")
@json_option
def prepare(name: str, as_json: bool) -> int:
    """Fetch the runtimes that a device needs, and see that it answers.

    DEVICE is qemu:aarch64, ssh://[USER@]HOST[:PORT], rpc://HOST:PORT or tracker://HOST:PORT/KEY.

    \b
    Example:
      bringup device prepare qemu:aarch64
    """
    from bringup.deployment.prepare_device import prepare_device
    from bringup.deployment.report import print_device
    from bringup.report.progress import show_status

    with show_status("Preparing"):
        result = prepare_device(name)
    (print_json if as_json else print_device)(result)
    return 0
