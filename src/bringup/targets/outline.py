"""Writing a plan as ONNX: each region becomes a function, marked with its target."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from bringup.graph.collector import collector_paused
from bringup.graph.copy import Copier, copy_description, graph_like, model_like
from bringup.graph.partition import TARGET
from bringup.graph.refine import is_guess
from bringup.graph.regions import HOST
from bringup.graph.walk import reads, writes
from bringup.targets.plan import Plan
from bringup.targets.selection import Invocation

# Keys of the metadata of the nodes in a region. Its function and its call have TARGET.
INVOCATION = "bringup.invocation"
PATTERN = "bringup.pattern"
# The first with functions. Metadata on them came with 10, but a reader that does not know it skips it.
_IR_VERSION = 8


def region_names(plan: Plan) -> dict[int, str]:
    """Return the name of each region's function, by the number of its run."""
    numbers: Counter[str] = Counter()
    names = {}
    for index, (side, _) in enumerate(plan.runs):
        if side != HOST:
            stem = re.sub(r"\W", "_", plan.selections[side].target.name, flags=re.ASCII)
            names[index] = f"{stem}_{numbers[stem]}"
            numbers[stem] += 1
    return names


@collector_paused()
def outline(plan: Plan) -> ir.Model:
    """Return a model that any runtime can run. Constants stay in its main graph, as arguments."""
    model = plan.draft.model
    names = region_names(plan)
    graph = model.graph
    copier = Copier()
    inputs = [copier.value(value) for value in graph.inputs]
    initializers = [copier.value(value) for value in graph.initializers.values()]
    run_of = {
        value: index for index, (_, run) in enumerate(plan.runs) for node in run for value in node.outputs
    }
    leaving = {
        v for index, (_, run) in enumerate(plan.runs) for n in run for v in reads(n) if run_of.get(v) != index
    }
    leaving.update(graph.outputs)
    invocations = dict.fromkeys(plan.taken[node] for side, run in plan.runs if side != HOST for node in run)
    numbers = {invocation: number for number, invocation in enumerate(invocations)}
    nodes = list[ir.Node]()
    functions = list[ir.Function]()
    for index, (side, run) in enumerate(plan.runs):
        if side == HOST:
            nodes += map(copier.node, run)
            continue
        label = {TARGET: plan.selections[side].target.label}
        given = list(dict.fromkeys(v for node in run for v in reads(node) if run_of.get(v) != index))
        results = [value for node in run for value in writes(node) if value in leaving] or writes(run[-1])
        body = _body(plan, run, given, results, numbers)
        domain = f"bringup.{names[index].rpartition('_')[0]}"
        functions.append(ir.Function(domain, names[index], graph=body, attributes=[]))
        functions[-1].metadata_props.update(label)
        arguments = [copier.values[value] for value in given]
        name = plan.draft.fresh(names[index]) if names[index] in plan.source_op else names[index]
        nodes.append(
            ir.Node(
                domain,
                names[index],
                arguments,
                num_outputs=len(results),
                name=name,
                metadata_props=dict(label),
            )
        )
        for old, new in zip(results, nodes[-1].outputs, strict=True):
            copier.values[old] = _described(plan, old, new)
    for node in nodes:  # The model may have been partitioned before.
        node.metadata_props.pop(INVOCATION, None)
        node.metadata_props.pop(PATTERN, None)
    outputs = [copier.values[value] for value in graph.outputs]
    made = model_like(model, graph_like(graph, inputs, outputs, nodes, initializers))
    made.ir_version = max(made.ir_version, _IR_VERSION)
    for function in functions:
        made.functions[function.identifier()] = function
        made.opset_imports[function.domain] = 1
    return made


def _body(
    plan: Plan,
    run: Sequence[ir.Node],
    given: Sequence[ir.Value],
    results: Sequence[ir.Value],
    numbers: Mapping[Invocation, int],
) -> ir.Graph:
    copier = Copier()
    copier.values.update({value: ir.Value(name=value.name) for value in given})
    nodes = [copier.node(node) for node in run]
    for old, new in zip(run, nodes, strict=True):
        new.metadata_props.update(
            {INVOCATION: str(numbers[plan.taken[old]]), PATTERN: plan.taken[old].pattern}
        )
    inputs, outputs = ([copier.values[value] for value in values] for values in (given, results))
    # ONNX Runtime knows the domain's long name, "ai.onnx", in a model but not in a function.
    opsets = {
        "" if domain == "ai.onnx" else domain: n for domain, n in plan.draft.model.opset_imports.items()
    }
    return ir.Graph(inputs, outputs, nodes=nodes, opset_imports=opsets)


def _described(plan: Plan, old: ir.Value, new: ir.Value) -> ir.Value:
    """Give a region's result its type, which whoever runs the region alone will need."""
    copy_description(old, new)
    known = plan.draft.known[old]
    if not old.is_graph_output() and known.type is not None:
        new.type = known.type
        new.shape = None if known.dims is None else ir.Shape([None if is_guess(d) else d for d in known.dims])
    return new
