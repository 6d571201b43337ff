"""One place where a pattern fits, and what a rule may ask about it."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from bringup.graph.shapes import Dims
from bringup.graph.walk import name_of
from bringup.rules.draft import RuleDeclinedError
from bringup.rules.facts import Facts
from bringup.text import quote
from bringup.values.arrays import Array

Operand = ir.Value | str


class Match:
    """A value is given as itself, or by name: the pattern's, or the specification's for the root's inputs.

    A question that has no answer, such as the shape of a value with none known, makes the rule decline.
    """

    def __init__(
        self,
        facts: Facts,
        nodes: list[ir.Node],
        values: dict[str, ir.Value],
        wildcards: dict[str, Any],
        is_free: Callable[[ir.Node], bool],
    ) -> None:
        self.facts = facts
        self.opset = facts.opset
        self.node = nodes[0]  # The root, whose outputs a rule replaces.
        self.nodes = nodes
        self.values = values
        self.wildcards = wildcards
        self._is_free = is_free

    def __getitem__(self, operand: Operand) -> ir.Value:
        if (value := operand if isinstance(operand, ir.Value) else self.get(operand)) is None:
            raise RuleDeclinedError(f"{self.node.op_type} has no input {quote(str(operand))}")
        return value

    def get(self, name: str, node: ir.Node | None = None) -> ir.Value | None:
        """Return an optional input of the root, or of another node."""
        return (
            self.values[name]
            if node is None and name in self.values
            else self.facts.operand(node or self.node, name)
        )

    @property
    def inputs(self) -> list[ir.Value]:
        """The root's inputs, without those that it omits."""
        return [value for value in self.node.inputs if value is not None]

    def attribute(self, name: str, node: ir.Node | None = None) -> Any:
        """Return a `@wildcard`, or else an attribute of the root or of `node`: its default if omitted.

        An input of that name counts too, since opsets move settings from attributes to inputs.
        """
        found = (
            self.wildcards[name]
            if node is None and name in self.wildcards
            else self.facts.attribute(node or self.node, name)
        )
        if isinstance(found, ir.Value):
            raise RuleDeclinedError(f"its {name} is not constant")
        return found

    def dims(self, operand: Operand) -> Dims:
        """Return a shape: each size is a number, a symbol, or None."""
        if (dims := self.facts.dims(self[operand])) is None:
            raise self._unknown("shape", operand)
        return dims

    def shape(self, operand: Operand) -> tuple[int, ...]:
        """Return a shape whose sizes are all fixed."""
        if self.facts.size(self[operand]) is None:
            raise self._unknown("size", operand)
        return tuple(dim for dim in self.dims(operand) if isinstance(dim, int))

    def rank(self, operand: Operand) -> int:
        return len(self.dims(operand))

    def dtype(self, operand: Operand) -> ir.DataType:
        if (dtype := self.facts.dtype(self[operand])) is None:
            raise self._unknown("type", operand)
        return dtype

    def is_constant(self, operand: Operand) -> bool:
        """Say whether a value is a constant, or is computed from constants alone."""
        return self[operand] in self.facts.fixed

    def constant(self, operand: Operand) -> Array:
        if (array := self.facts.constant(self[operand])) is None:
            raise self._unknown("value", operand)
        return array

    def absorb(self, operand: Operand, *ops: str) -> ir.Node | None:
        """Add a value's node to the match, if it is one of `ops` and nothing else reads it."""
        node = self[operand].producer()
        if node is None or node.domain or node.op_type not in ops or not self._is_free(node):
            return None
        for value in node.outputs:
            if value.is_graph_output() or any(user not in self.nodes for user, _ in value.uses()):
                return None
        self.nodes.append(node)
        return node

    def _unknown(self, what: str, operand: Operand) -> RuleDeclinedError:
        return RuleDeclinedError(f"the {what} of {quote(name_of(self[operand]))} is not known")
