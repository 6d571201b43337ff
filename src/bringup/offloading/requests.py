"""From what `offload` is given to targets and models that can be planned, and the caveats on a plan."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from bringup.errors import UsageError
from bringup.formats.opened import Opened
from bringup.graph.interface import fix_dims
from bringup.graph.load import revalidate
from bringup.graph.shapes import dims_of
from bringup.graph.walk import name_of, real_inputs
from bringup.offloading.result import Placement
from bringup.rules.library import RuleSpec, find_rules
from bringup.targets.costs import Costs
from bringup.targets.description import Capability, Target
from bringup.targets.reading import DEFAULT_RULES
from bringup.targets.registry import TargetSpec, builtin_targets, find_target, read_patterns
from bringup.text import quote


def chosen_targets(
    specs: Sequence[TargetSpec], files: Sequence[Path], rules: Sequence[RuleSpec], approximate: bool
) -> list[Target]:
    if not specs and not files:
        raise UsageError(
            f"Give a target with -t: a .toml file, or one of {', '.join(builtin_targets())}. Or "
            "ask a toolchain with -b."
        )
    added = tuple(Capability(pattern) for file in files for pattern in read_patterns(file))
    extra = tuple(find_rules(rules, approximate=approximate))
    bare = Target("custom", (), tuple(find_rules(DEFAULT_RULES)), label="custom")
    found: dict[str, Target] = {}
    for target in map(find_target, specs or [bare]):
        if found.setdefault(target.label, target).file != target.file:
            raise UsageError(f"Two targets are named {quote(target.label)}. Change the name in one file.")
    return [target.extended(added, extra, approximate=approximate) for target in found.values()]


def prepared_model(
    opened: Opened, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]], unused: set[str], last: bool
) -> tuple[ir.Model, list[str]]:
    """Inline functions and fix sizes. Of several models, each takes the sizes that it has a use for."""
    model = opened.model
    notes = list(opened.notes)
    if model.functions:
        model = revalidate(InlinePass()(model).model)
        notes.append("The model's own functions were inlined, and their nodes are counted one by one.")
    inputs = real_inputs(model.graph)
    own: set[object] = {*map(name_of, inputs), *(dim for value in inputs for dim in dims_of(value) or ())}
    unused -= own
    wanted = own | unused if last else own  # A name that no model has is refused by fix_dims.
    dims = {k: v for k, v in dims.items() if k in wanted}
    sizes = {k: v for k, v in shapes.items() if k in wanted}
    return fix_dims(model, dims, sizes) if dims or sizes else model, notes


def placement_caveats(rows: Sequence[Placement], costs: Costs, lacks_weights: bool) -> Iterator[str]:
    if costs.assumes_batch:
        yield "Multiply-adds and bytes are for a batch of 1. Set another with --dim or --shape."
    elif any(row.multiply_adds is None or row.crossing_bytes is None for row in rows):
        yield "Some figures depend on sizes that are not known. Fix them with --dim or --shape."
    if lacks_weights and any(one.line for row in rows for one in row.rejected):
        yield "A Relay model's weights are inputs, and not constants, until --params binds them."
