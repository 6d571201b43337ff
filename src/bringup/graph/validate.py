"""Checks that a parsed file is a model, and the few repairs that cannot change its meaning.

`onnx.checker` is no gate: it refuses files that run, and accepts some that cannot.
"""

import heapq
from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping

import onnx

from bringup.errors import ModelError
from bringup.graph.protos import Body, all_bodies, bodies
from bringup.graph.schemas import runtime_schemas
from bringup.graph.stored import AGAIN, check_attributes, check_external_places, check_names, check_tensors
from bringup.text import count, listing, quote, suggest

MAX_NODES = 2_000_000
_MOST_MALFORMED = 100
MAX_NESTING = 30  # Protobuf itself stops at about 32 levels of If or Loop.
BROKEN = "bringup.broken"  # The domain of a node that stands in for a malformed one.


class NodeError(ModelError):
    """One node makes the model malformed."""

    def __init__(self, message: str, node: onnx.NodeProto | None = None) -> None:
        super().__init__(message)
        self.node = node


def isolate_malformed(proto: onnx.ModelProto) -> None:
    """Replace each malformed node by one that no runtime has, so that the rest can be read."""
    for _ in range(_MOST_MALFORMED):
        try:
            validate(proto)
        except NodeError as error:
            node = error.node
            assert node is not None
            if node.domain == BROKEN:  # What is still wrong is the name of an output.
                taken = {name for other in proto.graph.node if other is not node for name in other.output}
                taken |= {value.name for value in (*proto.graph.input, *proto.graph.initializer)}
                node.output[:] = [f"{name}_again" if name in taken else name for name in node.output]
                continue
            if not any(entry.domain == BROKEN for entry in proto.opset_import):
                proto.opset_import.add(domain=BROKEN, version=1)
            node.domain = BROKEN
            node.doc_string = str(error).removesuffix(AGAIN).rstrip(". ")
            node.ClearField("input")
            node.ClearField("attribute")
        else:
            return


def validate(proto: onnx.ModelProto) -> list[str]:
    """Raise ModelError if `proto` is broken. Sort and name its nodes, and return notes on repairs."""
    if not proto.HasField("graph"):
        raise ModelError(
            "it holds no graph, so it is not an ONNX model. Give the file that the exporter wrote."
        )
    if not proto.graph.output:
        raise ModelError(f"its graph has no outputs. {AGAIN}")
    if sum(len(body.node) for body in all_bodies(proto)) > MAX_NODES:
        raise ModelError(f"it has more than {MAX_NODES:,} nodes, which is the limit. Export it in parts.")
    check_names(proto)
    notes = _check_versions(proto) + _name_nodes(proto.graph)
    _check_operators(proto)
    _check_functions(proto)
    for body in (proto.graph, *proto.functions):
        _sort(body, {}, 0)
    check_attributes(proto)
    check_tensors(proto)
    check_external_places(proto)
    return notes


def _check_versions(proto: onnx.ModelProto) -> list[str]:
    if not proto.opset_import:
        raise ModelError(f"it names no opset; the file may be cut short. {AGAIN}")
    newest = onnx.defs.onnx_opset_version()
    for entry in proto.opset_import:
        if entry.domain in ("", "ai.onnx") and not 1 <= entry.version <= newest:
            raise ModelError(
                f"it uses opset {entry.version}, and the installed onnx knows opsets 1 to {newest}. "
                "Upgrade onnx, or export with an older opset."
            )
    if 3 <= proto.ir_version <= onnx.IR_VERSION:
        return []
    stated = proto.ir_version
    proto.ir_version = max(8, onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True))
    return [f"The file's IR version, {stated}, is not one that onnx runs; it was read as {proto.ir_version}."]


def _name_nodes(graph: onnx.GraphProto) -> list[str]:
    given = {node.name for node in graph.node}
    taken: set[str] = set()
    renamed = 0
    for index, node in enumerate(graph.node):
        if not node.name or node.name in taken:
            renamed += bool(node.name)
            name = f"{node.name or node.op_type}_{index}"
            while name in given or name in taken:
                name += "_"
            node.name = name
        taken.add(node.name)
    note = f"Duplicate node names: {count(renamed, 'node')} became NAME_INDEX, by place in the file."
    return [note] if renamed else []


def _check_operators(proto: onnx.ModelProto) -> None:
    local = {(function.domain, function.name) for function in proto.functions}
    imports = [
        *proto.opset_import,
        *(entry for function in proto.functions for entry in function.opset_import),
    ]
    domains = {entry.domain.replace("ai.onnx", "") for entry in imports}
    for body in all_bodies(proto):
        for node in body.node:
            if node.domain.replace("ai.onnx", "") not in domains:
                raise NodeError(
                    f"node {quote(node.name)} is from the domain {quote(node.domain)}, "
                    f"for which the model names no opset. {AGAIN}",
                    node,
                )
            if node.domain not in ("", "ai.onnx") or (node.domain, node.op_type) in local:
                continue
            # ONNX Runtime's tools write a few operators of their own into the default domain.
            if not onnx.defs.has(node.op_type) and ("", node.op_type) not in runtime_schemas():
                known = (schema.name for schema in onnx.defs.get_all_schemas())
                raise NodeError(
                    f"node {quote(node.name)} has the unknown operator {quote(node.op_type)}."
                    f"{suggest(node.op_type, known)} A custom operator needs a domain of its own.",
                    node,
                )


def _check_functions(proto: onnx.ModelProto) -> None:
    """A few functions that each call the next twice stand for more nodes than any tool could inline."""

    def calls_in(body: Body) -> Counter[tuple[str, str, str]]:
        called = Counter[tuple[str, str, str]]()
        pending = list(body.node)
        while pending:
            node = pending.pop()
            called[node.domain, node.op_type, node.overload] += 1
            pending.extend(inner for nested in bodies(node) for inner in nested.node)
        return called

    calls = {
        (function.domain, function.name, function.overload): calls_in(function)
        for function in proto.functions
    }
    sizes: dict[tuple[str, str, str], int] = {}

    def size_of(called: Counter[tuple[str, str, str]]) -> int:
        return sum(times * (1 + sizes.get(key, 0)) for key, times in called.items())

    for _ in range(100):
        ready = [key for key, called in calls.items() if not any(other in calls for other in called)]
        sizes |= {key: size_of(calls.pop(key)) for key in ready}
    if calls:
        names = listing(quote(name) for _, name, _ in calls)
        raise ModelError(f"its functions {names} call themselves, or nest more than 100 deep. {AGAIN}")
    if sizes and size_of(calls_in(proto.graph)) > MAX_NODES:
        raise ModelError(
            f"with its functions inlined, it has over {MAX_NODES:,} nodes, which is the limit. "
            "Export it in parts."
        )


def _sort(body: Body, outer: Mapping[str, int], depth: int) -> set[str]:
    """Order a body's nodes topologically and stably. Return the names it takes from `outer`."""
    if depth > MAX_NESTING:
        raise ModelError(f"its subgraphs nest more than {MAX_NESTING} deep, which is the limit.")
    source = _definitions(body)
    scope = ChainMap(source, outer)  # type: ignore[arg-type]
    captured: set[str] = set()
    readers: dict[int, list[int]] = defaultdict(list)
    waiting = []
    for index, node in enumerate(body.node):
        needed = {name for name in node.input if name}
        for inner in bodies(node):
            needed |= _sort(inner, scope, depth + 1)
        for name in sorted(needed.difference(source)):
            if name not in outer:
                raise NodeError(
                    f"node {quote(node.name)} reads {quote(name)}, which no node, input or "
                    f"initializer produces (a dangling input). {AGAIN}",
                    node,
                )
            captured.add(name)
        producers = {source.get(name, -1) for name in needed} - {-1}
        waiting.append(len(producers))
        for producer in producers:
            readers[producer].append(index)
    for output in body.output:
        name = output if isinstance(output, str) else output.name
        if name not in scope:
            raise ModelError(f"nothing produces its output {quote(name)}. {AGAIN}")
        if name not in source:
            captured.add(name)
    _reorder(body, waiting, readers)
    if isinstance(body, onnx.GraphProto):
        _pass_through(body, scope, source)
    return captured


def _pass_through(body: onnx.GraphProto, scope: Mapping[str, int], own: dict[str, int]) -> None:
    """Put an Identity where a body returns an outer value as it is: onnx-ir would lose the link."""
    for output in body.output:
        if output.name not in own:
            name = output.name
            while name in scope:
                name += "_returned"
            own[name] = len(body.node)
            body.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
            output.name = name


def _definitions(body: Body) -> dict[str, int]:
    """Map each name to the index of the node that writes it, or to -1 if it is given."""
    if isinstance(body, onnx.FunctionProto):
        given = list(body.input)
    else:
        given = [info.name for info in body.input]
        if len(set(given)) < len(given):
            raise ModelError(f"two of its inputs have the same name. {AGAIN}")
        weights = [tensor.name for tensor in body.initializer]
        weights += [sparse.values.name for sparse in body.sparse_initializer]
        if len(set(weights)) < len(weights):
            raise ModelError(f"two of its initializers have the same name. {AGAIN}")
        given += weights
    if "" in given:
        raise ModelError(f"one of its inputs or initializers has no name. {AGAIN}")
    source = dict.fromkeys(given, -1)
    for index, node in enumerate(body.node):
        for name in filter(None, node.output):
            if name in source:
                raise NodeError(f"the value {quote(name)} is defined twice. {AGAIN}", node)
            source[name] = index
    return source


def _reorder(body: Body, waiting: list[int], readers: Mapping[int, list[int]]) -> None:
    ready = [index for index, number in enumerate(waiting) if not number]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers.get(order[-1], ()):
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(waiting):
        # Walking back among the nodes that never became ready must come round to a cycle.
        back = {reader: node for node, some in readers.items() if waiting[node] for reader in some}
        path: dict[int, None] = {}
        at = next(iter(back))
        while at not in path:
            path[at] = None
            at = back[at]
        cycle = list(path)[list(path).index(at) :]
        names = listing(quote(body.node[index].name) for index in reversed(cycle))
        # In a file that was in order, the first node of the cycle is the one that reads ahead.
        raise NodeError(f"its graph has a cycle through {names}. {AGAIN}", body.node[min(cycle)])
    if order != sorted(order):
        nodes = [onnx.NodeProto.FromString(body.node[index].SerializeToString()) for index in order]
        body.ClearField("node")
        body.node.extend(nodes)
