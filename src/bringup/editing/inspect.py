"""`inspect`: what is in a model."""

from collections.abc import Mapping, Sequence

from bringup.errors import UsageError
from bringup.formats.registry import open_model
from bringup.formats.sources import ModelSource
from bringup.frame.options import listed
from bringup.graph.inspection import inspect_model
from bringup.graph.interface import fix_dims
from bringup.results.models import Inspection
from bringup.values.given import OneInput


def inspect(
    model: ModelSource,
    *,
    nodes: str | Sequence[str] = (),
    depth: int = 1,
    text: bool = False,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    params: OneInput | None = None,
) -> Inspection:
    """Describe a model without running it or reading its external weights.

    `nodes` (names or globs) adds those nodes and their neighbours up to `depth` steps away, and
    `text` the model as ONNX text. `dims` and `shapes` fix sizes, on which multiply-adds depend.
    """
    if depth < 0:
        raise UsageError(f"--depth must be zero or more, not {depth}.")
    opened = open_model(model, params)
    subject = fix_dims(opened.model, dims, shapes) if dims or shapes else opened.model
    return inspect_model(subject, opened.label, list(opened.notes), listed(nodes), depth, text)
