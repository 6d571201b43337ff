"""Replacing values and nodes."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import onnx_ir as ir

from bringup.errors import UsageError
from bringup.graph.assembly import Assembly
from bringup.graph.authoring import constant, op
from bringup.graph.copy import Copier
from bringup.graph.flow import reached_from
from bringup.graph.lookup import Index
from bringup.graph.refine import Known, describe_values, is_guess, set_description
from bringup.graph.shapes import Inferred, contradiction, describe_type
from bringup.graph.walk import name_of, reads
from bringup.text import count, listing, quote

# A Mapping's keys are invariant, so `dict[str, ...]` would not pass for `Mapping[Value | str, ...]`.
ValueKey = TypeVar("ValueKey", bound=ir.Value | str)
NodeKey = TypeVar("NodeKey", bound=ir.Node | str)


def replace_values(model: ir.Model, replacements: Mapping[ValueKey, object]) -> ir.Model:
    """Return a model in which whatever read each key reads its replacement, all at once.

    A replacement is a value of the model or its name, a new value, or an array or a number. Nodes
    and weights that the edit leaves unused go; inputs stay, and outputs keep their names.
    """
    index = Index(model)
    before = describe_values(model, declared=False)
    swaps = {}
    for key, new in replacements.items():
        old = index.value(key)
        if isinstance(new, str):
            new = index.value(new)
        elif not isinstance(new, ir.Value):
            known = None if hasattr(new, "dtype") else before.get(name_of(old))
            new = constant(new, known.dtype if known else None)  # type: ignore[arg-type]
        if new is not old:
            swaps[old] = new
    return _swap(model, swaps, before)


def replace_nodes(
    model: ir.Model, replacements: Mapping[NodeKey, ir.Node | ir.Value | str | Sequence[ir.Value]]
) -> ir.Model:
    """Return a model in which each key's outputs come from its replacement.

    That is a node, new or the model's, or a value for each output.
    """
    index = Index(model)
    swaps: dict[ir.Value, ir.Value] = {}
    for key, new in replacements.items():
        old = index.node(key)
        new = index.node(new) if isinstance(new, str) else new
        values = new.outputs if isinstance(new, ir.Node) else [new] if isinstance(new, ir.Value) else new
        left = [value for value in old.outputs[len(values) :] if _is_used(value)]
        if left or (len(values) > len(old.outputs) and not isinstance(new, ir.Node)):
            raise UsageError(
                f"The node {quote(old.name)} has {count(len(old.outputs), 'output')}, and its replacement "
                f"{len(values)}. Give a value for each."
            )
        swaps.update((a, b) for a, b in zip(old.outputs, values, strict=False) if a.name and a is not b)
    # A new node that reads what another replaced node wrote must get that node's replacement.
    return _swap(model, swaps, describe_values(model, declared=False), through_new_nodes=True)


def _is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or any(node.graph is not None for node, _ in value.uses())


def _swap(
    model: ir.Model, swaps: dict[ir.Value, ir.Value], before: Known, through_new_nodes: bool = False
) -> ir.Model:
    if through_new_nodes:
        swaps = _chained(swaps)
    names: dict[ir.Value, str] = {}
    outputs: dict[ir.Value, ir.Value] = {}
    for old in dict.fromkeys(model.graph.outputs):
        new = outputs[old] = swaps.get(old, old)
        if new is not old:
            if old.is_graph_input() and old.const_value is None:
                raise UsageError(f"{quote(old.name)} is an input and an output. Remove that output first.")
            if new.graph is not None or new.producer() is None or new in names:
                new = outputs[old] = op("Identity", new)
            names[new] = name_of(old)
    # Nodes that led nowhere before the edit are not its to remove.
    loose_ends = [n for n in model.graph if not any(_is_used(v) or v in swaps for v in n.outputs)]
    assembly = Assembly(model, swaps)
    made = assembly.finish(model.graph.inputs, [outputs[v] for v in model.graph.outputs], loose_ends, names)
    pairs = [(old, assembly.copies[new]) for old, new in swaps.items() if new in assembly.copies]
    after = describe_values(made, declared=False)
    for old, new in pairs:
        was = before.get(name_of(old))
        now = after.get(name_of(new))
        if was and now and was.type != now.type:
            raise UsageError(
                f"That would make a type mismatch: {quote(old.name)} is {describe_type(was.type)}, and its "
                f"replacement is {describe_type(now.type)}. Cast the replacement."
            )
    if (complaint := contradiction(made)) and not contradiction(model):
        replaced = listing(quote(old.name) for old in swaps)
        raise UsageError(f"Replacing {replaced} would make a type mismatch: {complaint}")
    for old, new in outputs.items():
        if new is not old:
            set_description(assembly.copies[new], after.get(name_of(old)))
            assembly.copies[new].type = assembly.copies[new].type or old.type
    changed = {new for old, new in pairs if not _same_form(before.get(name_of(old)), after.get(name_of(new)))}
    for value in (
        reached_from(changed, made.graph) - changed
    ):  # The shapes that the file states may no longer hold.
        set_description(value, after.get(name_of(value)))
    return made


def _chained(swaps: dict[ir.Value, ir.Value]) -> dict[ir.Value, ir.Value]:
    """Rewire replacements that read the output of another replaced node, so that the node really goes."""
    rewired: dict[tuple[ir.Value, ir.Node | None], ir.Value] = {}
    pending = [(new, old.producer()) for old, new in swaps.items()]
    started = set()
    while pending:
        key = value, owner = pending[-1]
        node = value.producer()
        is_other = value in swaps and node is not owner
        is_new = node is not None and node.graph is None
        sources = (
            [(swaps[value], node)]
            if is_other
            else [(v, owner) for v in reads(node)]
            if node and is_new
            else []
        )
        if key not in rewired and (waiting := [source for source in sources if source not in rewired]):
            if key in started:
                raise UsageError(f"That would make a cycle through {quote(node.name if node else None)}.")
            started.add(key)
            pending += waiting
            continue
        pending.pop()
        if key in rewired:
            continue
        if is_other:
            rewired[key] = rewired[sources[0]]
        elif node is None or all(rewired[source] is source[0] for source in sources):
            rewired[key] = value
        else:
            copier = Copier()
            copier.values.update((source[0], rewired[source]) for source in sources)
            rewired.update(
                ((a, owner), b) for a, b in zip(node.outputs, copier.node(node).outputs, strict=True)
            )
    return {old: rewired[new, old.producer()] for old, new in swaps.items()}


def _same_form(a: Inferred | None, b: Inferred | None) -> bool:
    """Say whether swapping these is sure to leave later shapes alone. Integers may be shapes themselves."""
    if a is None or b is None or a != b or a.dims is None or any(map(is_guess, a.dims)):
        return False
    return a.dtype is not None and a.dtype.is_floating_point() and len(a.dims) > 1
