"""`extract`: save a part of a model as a model of its own."""

import os
from collections.abc import Sequence

from bringup import graph
from bringup.comparison.conversion import verified
from bringup.editing.result import SavedModel
from bringup.editing.saving import write_model
from bringup.errors import UsageError
from bringup.formats.registry import open_model
from bringup.formats.sources import ModelSource
from bringup.frame.model_files import model_path
from bringup.frame.options import listed
from bringup.graph.bodies import level_with
from bringup.graph.lookup import nodes_of_module, select_nodes
from bringup.values.given import OneInput


def extract(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    from_values: str | Sequence[str] = (),
    to_values: str | Sequence[str] = (),
    nodes: str | Sequence[str] = (),
    modules: str | Sequence[str] = (),
    first: int | None = None,
    after: int | None = None,
    external_data: bool | None = None,
    params: OneInput | None = None,
) -> SavedModel:
    """Write a part of a model to `output`, chosen in one of three ways.

    By the values where it starts and ends; by its `nodes` and source `modules`, as names or globs;
    or as the `first` N nodes, or all `after` them.
    """
    ways = [bool(from_values or to_values), bool(nodes or modules), first is not None, after is not None]
    if sum(ways) != 1:
        raise UsageError(
            "Choose the part in exactly one way: --from and --to, --node and --module, --first, or --after."
        )
    opened = verified(open_model(model, params))
    named = [*listed(nodes), *listed(to_values or ()), *listed(from_values or ())]
    path = model_path(output, opened.files)
    whole = level_with(opened.model, named)
    if first is not None:
        part = graph.cut_after(whole, first)[0]
    elif after is not None:
        part = graph.cut_after(whole, after)[1]
    elif nodes or modules:
        inside = [node for module in listed(modules) for node in nodes_of_module(whole, module)]
        part = graph.extract_nodes(whole, [*select_nodes(whole, listed(nodes)), *inside])
    else:
        part = graph.extract(whole, from_values, to_values or None)
    return write_model(opened, part, path, external_data)
