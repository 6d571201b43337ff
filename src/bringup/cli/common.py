"""Options that commands share. Nothing heavy is imported here, so that `--help` is quick."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

EXIT_STATUS = {"pass": 0, "fail": 1, "fault": 1, "drift": 1, "error": 2, "undecided": 3}
EXIT_STATUS |= {"repaired": 0, "unchanged": 0, "failed": 1, "measured": 0}


class _Amount(click.ParamType):  # type: ignore[type-arg]  # It is generic only in later releases of click.
    """A number with an optional unit, which becomes a number of the first unit."""

    def __init__(self, name: str, units: dict[str, float], example: str) -> None:
        self.name = name
        self._units = units
        self._example = example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number, unit = re.split(r"\s*(?=[a-z]*$)", str(value).strip().lower(), maxsplit=1)
        with suppress(KeyError, ValueError):
            return float(number) * self._units[unit]
        raise click.BadParameter(f"write it as {self._example}.", ctx, param)


def _units(sizes: dict[str, float]) -> dict[str, float]:
    return {"": 1.0} | {word: size for words, size in sizes.items() for word in words.split()}


SECONDS = _Amount(
    "seconds",
    _units({"s sec secs": 1, "ms": 1e-3, "m min mins": 60, "h hr": 3600}),
    "seconds, or 30s, 5m or 2h",
)
GIBIBYTES = _Amount(
    "GiB", _units({"g gb gi gib": 1, "m mb mi mib": 2**-10, "t tb ti tib": 2**10}), "GiB, or 4G or 512M"
)


class _Factor(click.ParamType):  # type: ignore[type-arg]
    """So many times as much, or so many percent more."""

    name = "factor"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip().lower()
        with suppress(ValueError):
            return 1 + float(text[:-1]) / 100 if text.endswith("%") else float(text.removesuffix("x"))
        raise click.BadParameter("write it as 1.5, 1.5x or 50%.", ctx, param)


FACTOR = _Factor()
# After its name and = or :, a shape may be 1,3 or 1x3, with or without brackets. A comma may join several.
_DIM = re.compile(r"\s*(.+?)\s*[=:]\s*(\d{1,12})\s*(?:,|$)")
_SHAPE = re.compile(
    r"\s*(.+?)\s*[=:]\s*[\[(]?((?:\d{1,12}(?:\s*[,x]\s*\d{1,12}(?![\w.]*\s*[=:]))*)?),?[\])]?\s*(?:,(?=.*[=:])|$)"
)


def _entries(pattern: re.Pattern[str], given: Sequence[str], way: str) -> Iterator[tuple[str, str]]:
    for text in given:
        found = list(pattern.finditer(text))
        if not found or "".join(entry[0] for entry in found) != text:
            raise click.BadParameter(f"write it as {way}.")
        yield from ((entry[1].strip("'\""), entry[2]) for entry in found)


def _parse_dims(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, int]:
    return {name: int(size) for name, size in _entries(_DIM, given, "NAME=N, such as batch=2")}


def _parse_shapes(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, tuple[int, ...]]:
    entries = _entries(_SHAPE, given, "INPUT=SIZES, such as ids=1,16")
    return {name: tuple(map(int, re.findall(r"\d+", sizes))) for name, sizes in entries}


def _parse_feed(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    pairs = [entry.partition("=") for text in given for entry in re.split(r",(?=[^,]*=)", text)]
    if not all(output.strip() and name.strip() for output, _, name in pairs):
        raise click.BadParameter("write it as OUTPUT=INPUT, such as next_state=state.")
    return {output.strip(): name.strip() for output, _, name in pairs}


def _only_one(_: click.Context, __: click.Parameter, given: Sequence[str]) -> str:
    if len(given) > 1:
        raise click.BadParameter("this command takes one backend. Run it once for each.")
    return given[0]


def stack(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def repeated(*names: str, metavar: str, help: str, **more: Any) -> Callable[[Command], Command]:
    return click.option(*names, multiple=True, metavar=metavar, help=f"{help} May repeat.", **more)


def output_option(metavar: str, help: str, **more: Any) -> Callable[[Command], Command]:
    return click.option("-o", "--output", metavar=metavar, help=help, **more)


device_option = click.option(
    "--device", metavar="DEVICE", help="qemu:aarch64, rpc://HOST:PORT, tracker://HOST:PORT/KEY or ssh://HOST."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
backend_option = click.option(
    "-b",
    "--backend",
    multiple=True,
    default=["ort"],
    callback=_only_one,
    metavar="BACKEND",
    help="ort (the default), tvm, iree, openvino, qnn, tract or opencv, each with optional :key=value,...; "
    "inductor, executorch, litert, torch-mlir or fx:NAME for PyTorch; sim:format=float16 or sim:target=NAME; "
    "split:...; FILE.py:FUNCTION; "
    "or '[NAME=]cmd:TOOL {model} {inputs} {outputs}'.",
)
size_options = stack(
    click.option(
        "--dim", "dims", multiple=True, callback=_parse_dims, metavar="NAME=N", help="Size of a dimension."
    ),
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_parse_shapes,
        metavar="INPUT=1,16",
        help="Shape of an input.",
    ),
)
params_option = click.option("--params", metavar="FILE.npz", help="Weights to bind to a Relay model.")
input_options = stack(
    params_option,
    click.option(
        "--inputs",
        multiple=True,
        metavar="PATH",
        help="An .npz, .npy, .safetensors or JSON file, a folder of samples, a list of raw files, or a "
        "FILE.py:FUNCTION that yields samples. May repeat. "
        "Without it, inputs are generated.",
    ),
    size_options,
    click.option("--seed", default=0, metavar="N", help="Seed of generated inputs."),
)
limit_options = stack(
    click.option(
        "--timeout", type=SECONDS, metavar="SECONDS", help="Limit for one probe. Default: by its size."
    ),
    click.option(
        "--memory-limit",
        type=GIBIBYTES,
        metavar="GIB",
        help="Limit for a worker. Default: half the machine's.",
    ),
)
budget_option = click.option("--budget", type=SECONDS, metavar="SECONDS", help="Limit for the whole job.")
cache_option = click.option(
    "--no-cache",
    "cache",
    is_flag=True,
    flag_value=False,
    default=True,
    help="Neither use nor keep probes' results.",
)
step_options = stack(
    click.option(
        "--steps", type=int, metavar="N", help="Run N times, carrying state such as a key-value cache."
    ),
    repeated(
        "--feed", metavar="OUTPUT=INPUT", callback=_parse_feed, help="Carry this output to the next step."
    ),
)
reference_option = click.option(
    "--reference",
    default="reference",
    metavar="BACKEND",
    help="Default: ONNX Runtime with optimisation off.",
)
tolerance_options = stack(
    click.option("--rtol", type=float, help="Relative tolerance, as in numpy. Default: by dtype."),
    click.option("--atol", type=float, help="Absolute tolerance, as in numpy. Default: by dtype and scale."),
)
judging_options = stack(
    device_option,
    reference_option,
    input_options,
    click.option("--samples", default=1, metavar="N", help="How many sets of inputs to generate."),
    click.option(
        "--special-values", is_flag=True, help="Also try NaN, infinities, zeros, ties and the ends of ranges."
    ),
    step_options,
    tolerance_options,
    click.option(
        "--metric", metavar="M", help="cosine, sqnr, top1 or FILE.py:FUNCTION, averaged over the samples."
    ),
    click.option(
        "--at-least", type=float, metavar="X", help="Judge by the metric, and not by the tolerance."
    ),
    repeated("--judge", metavar="OUTPUT", help="Only this output counts."),
    limit_options,
    budget_option,
    click.option(
        "--jobs",
        type=int,
        metavar="N",
        help="How many probes, or models of a sweep, to run at once. Default: by the cores and the memory.",
    ),
    json_option,
)
comparison_options = stack(backend_option, judging_options)


def if_given(backend: str) -> str | None:
    """Return None for the default backend: a repaired folder or an artifact has its own."""
    source = click.get_current_context().get_parameter_source("backend")
    return None if source is click.core.ParameterSource.DEFAULT else backend


def print_json(result: Any) -> None:
    from bringup.report.json import to_json

    click.echo(to_json(result))
