"""The one way in which edits make a model: copy what is wanted, rewired, in order, with unique names."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from bringup.errors import UsageError
from bringup.graph.collector import collector_paused
from bringup.graph.copy import Copier, graph_like, model_like
from bringup.graph.walk import defined, name_of, nested_nodes, opset_of, reads, subgraphs
from bringup.text import listing, printable, quote, shorten, suggest


class Assembly:
    """Makes a new model from a model's nodes and from loose ones, which belong to no graph.

    The model's own nodes read `swaps[value]` in place of `value`. Loose nodes read what they were
    given, so a replacement may be computed from the value that it replaces.
    """

    def __init__(self, model: ir.Model, swaps: Mapping[ir.Value, ir.Value] | None = None) -> None:
        self._model = model
        self._swaps = swaps or {}
        self._copier = Copier()
        self.copies = self._copier.values

    @collector_paused()
    def finish(
        self,
        inputs: Iterable[ir.Value],
        outputs: Sequence[ir.Value],
        keep: Iterable[ir.Node] = (),
        names: Mapping[ir.Value, str] | None = None,
    ) -> ir.Model:
        """Return a model of `inputs`, `outputs`, the nodes to `keep`, and whatever else those need."""
        if not outputs:
            raise UsageError("That would leave the model with no outputs. Keep at least one.")
        order = self._order(outputs, keep)
        needed = dict.fromkeys([*(value for node in order for value in self.needs(node)), *outputs])
        listed = [value for value in inputs if value.const_value is None or value in needed]
        own = (*self._model.graph.inputs, *self._model.graph.initializers.values())
        given = dict.fromkeys([*listed, *(value for value in own if value in needed)])
        given.update((value, None) for value in needed if value.producer() is None)
        for value in given:
            self._copier.value(value)
        nodes = [self._copy(node) for node in order]
        # Before IR version 4, every weight had to be listed as an input too.
        fed = [v for v in given if v.const_value is None or v.is_graph_input() or self._model.ir_version < 4]
        interface = [value for value in fed if value.const_value is None] + list(outputs)
        self._name_values(interface, given, order, names or {})
        self._name_nodes(order, nodes)
        graph = graph_like(
            self._model.graph,
            [self.copies[value] for value in fed],
            [self.copies[value] for value in outputs],
            nodes,
            [self.copies[value] for value in given if value.const_value is not None],
        )
        made = model_like(self._model, graph)
        for old, new in zip(order, nodes, strict=True):
            if old.graph is None:
                _check_new_node(made, new)
        return made

    def needs(self, node: ir.Node) -> list[ir.Value]:
        values = reads(node)
        return values if node.graph is None else [self._swaps.get(value, value) for value in values]

    def _producers(self, values: Iterable[ir.Value]) -> Iterator[ir.Node]:
        for value in values:
            if value.graph not in (None, self._model.graph):
                raise UsageError(
                    f"{quote(value.name)} belongs to another model or to a body. Each edit makes a new "
                    "model: look the value up again with find_value."
                )
            if (node := value.producer()) is not None:
                yield node

    def _order(self, outputs: Sequence[ir.Value], keep: Iterable[ir.Node]) -> list[ir.Node]:
        """Return the nodes wanted as they were authored, moving one forward only where it is needed."""
        roots = [*keep, *self._producers(outputs)]
        wanted = self._depth_first(roots)
        return list(self._depth_first([*(node for node in self._model.graph if node in wanted), *roots]))

    def _depth_first(self, roots: Iterable[ir.Node]) -> dict[ir.Node, None]:
        done: dict[ir.Node, None] = {}
        for root in roots:
            path = {} if root in done else {root: self._producers(self.needs(root))}
            stack = list(path)
            while stack:
                node = next((other for other in path[stack[-1]] if other not in done), None)
                if node is None:
                    del path[stack[-1]]
                    done[stack.pop()] = None
                elif node in path:
                    cycle = (quote(other.name or other.op_type) for other in stack[stack.index(node) :])
                    raise UsageError(
                        f"That would make a cycle through {listing(cycle)}. A replacement must not depend "
                        "on a node that reads what it replaces."
                    )
                else:
                    path[node] = self._producers(self.needs(node))
                    stack.append(node)
        return done

    def _copy(self, node: ir.Node) -> ir.Node:
        swapped = [] if node.graph is None else [value for value in reads(node) if value in self._swaps]
        before = {value: self.copies[value] for value in swapped if value in self.copies}
        self.copies.update({value: self.copies[self._swaps[value]] for value in swapped})
        made = self._copier.node(node)
        for value in swapped:
            del self.copies[value]
        self.copies.update(before)
        return made

    def _name_values(
        self,
        interface: list[ir.Value],
        given: Iterable[ir.Value],
        order: list[ir.Node],
        names: Mapping[ir.Value, str],
    ) -> None:
        """Inputs and outputs get their names first, then the model's other values, then new ones."""
        chosen: dict[ir.Value, str] = {}
        taken = _Names()
        for value in dict.fromkeys([*names, *interface]):
            if value in self.copies and (name := names.get(value, value.name)):
                chosen[value] = taken.claim(name)
                if chosen[value] != name:
                    raise UsageError(f"Two inputs or outputs would be named {quote(name)}. Rename one.")
        values = [*given, *(value for node in order for value in node.outputs)]
        inner = [v for node in nested_nodes(order) for body in subgraphs(node) for v in defined(body)]
        for value in sorted(values, key=lambda value: value.graph is None):
            if value not in chosen and value.name != "":  # That stands for an omitted output.
                producer = value.producer()
                chosen[value] = taken.claim(
                    value.name or (producer.op_type.lower() if producer else "constant")
                )
        # A name in a body would hide the same name outside it. Bodies may share names.
        outer = set(chosen.values())
        taken.used.update(map(name_of, inner))
        chosen.update((value, taken.claim(name_of(value))) for value in inner if value.name in outer)
        for value, name in chosen.items():
            made = self.copies[value]
            if made.name != name:  # Naming a value names its tensor too, which the original shares.
                tensor = made.const_value
                made.const_value = None
                made.name = name
                made.const_value = tensor

    def _name_nodes(self, originals: list[ir.Node], copies: list[ir.Node]) -> None:
        taken = _Names()
        for _, node in sorted(zip(originals, copies, strict=True), key=lambda pair: pair[0].graph is None):
            node.name = taken.claim(node.name or node.op_type)


class _Names:
    def __init__(self) -> None:
        self.used: set[str] = set()
        self._tried: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self.used:
            self._tried[wanted] = self._tried.get(wanted, 0) + 1
            name = f"{wanted}_{self._tried[wanted]}"
        self.used.add(name)
        return name


def _check_new_node(model: ir.Model, node: ir.Node) -> None:
    if node.domain:
        model.opset_imports.setdefault(node.domain, 1)
        return
    opset = opset_of(model) or 1
    if not onnx.defs.has(node.op_type):
        near = suggest(node.op_type, {schema.name for schema in onnx.defs.get_all_schemas()})
        raise UsageError(f"There is no operator {quote(node.op_type)}.{near} A custom one needs a domain.")
    if any(
        entry.type in (ir.AttributeType.GRAPH, ir.AttributeType.TENSOR) for entry in node.attributes.values()
    ):
        return  # The checker would want the outer scope, or the external data.
    context = onnx.checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = {"": opset}
    try:
        onnx.checker.check_node(ir.serde.serialize_node(node), context)
    except onnx.checker.ValidationError as error:
        why = shorten(printable(str(error).partition("\n")[0]), 200)
        raise UsageError(f"The new node {quote(node.name)} is not valid at opset {opset}: {why}") from None
