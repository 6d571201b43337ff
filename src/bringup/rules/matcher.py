"""Fitting a pattern to a graph at one node, and saying why it does not fit."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from bringup.graph.operators import Trait, has_trait
from bringup.graph.origins import SOURCE_OP
from bringup.graph.shapes import describe
from bringup.graph.walk import name_of
from bringup.rules.attributes import attribute_names, default_of, formal_names, plain, same, show
from bringup.rules.draft import RULE, is_used
from bringup.rules.facts import Facts
from bringup.rules.match import Match
from bringup.rules.pattern import Pattern, Step, Wildcard
from bringup.text import quote
from bringup.values.arrays import Array

_MOST_PERMUTED = 5
_TRIES_A_STEP = 2000  # Only a pattern that is symmetric many times over comes near it.
# These follow from the weights and the outputs, or have no effect at inference.
_IMPLIED = {("Conv", "kernel_shape"), ("ConvTranspose", "kernel_shape"), ("BatchNormalization", "momentum")}


@dataclass(frozen=True)
class Mismatch:
    """The nearest that a pattern came to fitting."""

    progress: float
    reason: str
    nodes: tuple[ir.Node, ...]


class Matcher:
    def __init__(
        self, pattern: Pattern, facts: Facts, is_free: Callable[[ir.Node], bool], *, exact: bool = False
    ) -> None:
        """With `exact`, a node that came from Relay must come from one of its step's sources."""
        self.pattern = pattern
        self.miss: Mismatch | None = None
        self._facts = facts
        self._is_free = is_free
        self._exact = exact
        self._maker = {name: step for step in pattern.steps for name in step.outputs}
        self._nodes: dict[ir.Node, None] = {}
        self._values: dict[str, ir.Value] = {}
        self._wildcards: dict[str, Any] = {}

    def matches(self, root: ir.Node) -> Iterator[Match]:
        """Yield each way in which the pattern fits. The search keeps its own stack: patterns can be deep."""
        steps = self.pattern.steps
        self.miss = None
        self._nodes = {}
        self._values = {}
        self._wildcards = {}
        stack = [self._fit(steps[0], [root])]
        for _ in range(_TRIES_A_STEP * min(len(steps), 100) + 4 * len(steps)):
            if not stack:
                return
            if not next(stack[-1], False):
                stack.pop()
            elif len(stack) < len(steps):
                stack.append(self._fit(steps[len(stack)], self._candidates(steps[len(stack)])))
            elif self._is_sealed():
                yield Match(
                    self._facts, list(self._nodes), dict(self._values), dict(self._wildcards), self._is_free
                )
        self.miss = Mismatch(
            np.inf, f"{quote(self.pattern.name)} fits in too many ways to try them all", (root,)
        )

    def missed(self, reason: str, node: ir.Node | None = None, progress: float = 0) -> bool:
        """Record a failure, unless another came nearer. `progress`, under 1, ranks those of one step."""
        progress += len(self._nodes)
        if self.miss is None or progress > self.miss.progress:
            self.miss = Mismatch(
                progress, reason, (*itertools.islice(self._nodes, 16), *filter(None, [node]))
            )
        return False

    def _candidates(self, step: Step) -> Sequence[ir.Node]:
        for name in step.outputs:
            if name in self._values:
                return list(filter(None, [self._values[name].producer()]))
        anchor = next(self._values[name] for name in step.inputs if name in self._values)
        self.missed(f"{quote(self.pattern.name)} needs a {step.op} that reads {quote(anchor.name)}")
        return [node for node in anchor.consumers() if node.graph is self._facts.model.graph]

    def _fit(self, step: Step, candidates: Sequence[ir.Node]) -> Iterator[bool]:
        """Bind the step to each candidate in each way, and take the binding back when resumed."""
        for node in candidates:
            if node in self._nodes or (
                step.op != "*" and (node.op_type, node.domain) != (step.op, step.domain)
            ):
                continue
            if not self._is_free(node):
                self.missed(f"{quote(self.pattern.name)} needs {quote(node.name)}, which another match took")
                continue
            for inputs in self._orders(step, node):
                marks = len(self._values), len(self._wildcards)
                if self._is_from(step, node) and (not self.pattern.outputs or self._bind(step, node, inputs)):
                    self._nodes[node] = None
                    yield True
                    self._nodes.popitem()
                for table, mark in zip((self._values, self._wildcards), marks, strict=True):
                    while len(table) > mark:
                        table.popitem()

    def _orders(self, step: Step, node: ir.Node) -> Iterator[Sequence[ir.Value | None]]:
        if (
            has_trait(step.op, Trait.COMMUTES)
            and not step.domain
            and len(node.inputs) == len(step.inputs) <= _MOST_PERMUTED
        ):
            return iter(dict.fromkeys(itertools.permutations(node.inputs)))
        return iter([node.inputs])

    def _is_from(self, step: Step, node: ir.Node) -> bool:
        source = node.metadata_props.get(SOURCE_OP)
        if (
            not (self._exact and step.sources and source)
            or source in step.sources
            or RULE in node.metadata_props
        ):
            return True
        return self.missed(f"it is Relay's {show(source)}, needs {' or '.join(step.sources)}", node, 0.1)

    def _bind(self, step: Step, node: ir.Node, inputs: Sequence[ir.Value | None]) -> bool:
        formal = formal_names(node.op_type, node.domain, self._facts.version(node))[0]
        for index, (name, value) in enumerate(itertools.zip_longest(step.inputs, inputs)):
            if value is None and name:
                return self.missed(
                    f"{quote(self.pattern.name)} needs it to have the input {quote(name)}", node, 0.2
                )
            if value is not None and name and not self._bind_value(name, value, node):
                return False
            if (
                value is not None
                and not name
                and not (index < len(formal) and formal[index] in step.attributes)
            ):
                return self.missed(
                    f"{quote(self.pattern.name)} does not take its input {quote(value.name)}", node, 0.2
                )
        if len(step.outputs) > len(node.outputs) or (
            step.op == "Split" and len(step.outputs) < len(node.outputs)
        ):
            return self.missed(f"it has {len(node.outputs)} outputs, needs {len(step.outputs)}", node, 0.2)
        outputs = [(name, value) for name, value in zip(step.outputs, node.outputs, strict=False) if name]
        return all(self._bind_value(name, value, node) for name, value in outputs) and self._attributes_fit(
            step, node
        )

    def _bind_value(self, name: str, value: ir.Value, node: ir.Node) -> bool:
        if name in self.pattern.constants:
            wanted = self.pattern.constants[name]
            found = self._facts.constant(value) if self._facts.size(value) in (None, wanted.size) else None
            if found is None or not _same_constant(found, wanted):
                return self.missed(
                    f"{quote(value.name)} is not the constant {show(plain(wanted))}", node, 0.4
                )
            if name in self._values:
                return True
        if self._values.setdefault(name, value) is not value:
            return self.missed(
                f"{quote(self.pattern.name)} needs one value as {quote(name)} throughout", node, 0.3
            )
        if (step := self._maker.get(name)) is not None:
            maker = value.producer()
            if maker is None or maker.op_type != step.op:
                return self.missed(f"{quote(self.pattern.name)} takes it only after {step.op}", node, 0.15)
        if (declared := self.pattern.types.get(name)) is not None:
            dtype = self._facts.dtype(value)
            dims = self._facts.dims(value)
            if dtype != declared.dtype or not _within(dims, declared.dims):
                had, wants = (
                    f"{t.numpy() if t else '?'}{describe(d)}"
                    for t, d in ((dtype, dims), (declared.dtype, declared.dims))
                )
                return self.missed(f"{name} is {had}, needs {wants}", node, 0.4)
        return True

    def _attributes_fit(self, step: Step, node: ir.Node) -> bool:
        """An attribute that the pattern does not mention must have its default."""
        dims = self._facts.dims(node.inputs[0]) if node.inputs and node.inputs[0] is not None else None
        rank = None if dims is None else len(dims)
        for name in dict.fromkeys((*step.attributes, *node.attributes)):
            if name == "num_outputs" or (name not in step.attributes and (node.op_type, name) in _IMPLIED):
                continue
            found = self._facts.attribute(node, name)
            if name in step.attributes:
                wanted = step.attributes[name]
            elif name in attribute_names(node.op_type, node.domain):
                wanted = default_of(node, name, self._facts.version(node), rank)
            else:
                wanted = None
            if isinstance(wanted, Wildcard):
                wanted = self._wildcards.setdefault(wanted.name, found)
            if (
                name == "axis"
                and rank
                and isinstance(found, int)
                and isinstance(wanted, int)
                and abs(found - wanted) == rank
            ):
                continue  # The same axis, counted from the other end.
            if found is not wanted and not same(found, wanted):
                shown = "is not constant" if isinstance(found, ir.Value) else show(found)
                owner = f"its {node.op_type}'s " if self._nodes else ""
                return self.missed(f"{owner}{name} {shown}, needs {show(wanted)}", node, 0.5)
        return True

    def _is_sealed(self) -> bool:
        """Say whether all that is used outside the match is among the pattern's outputs."""
        if not self.pattern.outputs:
            return True
        shown = {self._values[name] for name in self.pattern.outputs}
        for name in self.pattern.inputs:
            if name in self._values and self._values[name].producer() in self._nodes:
                return self.missed(f"{quote(self.pattern.name)} would need its own result as {quote(name)}")
        for node in self._nodes:
            for value in node.outputs:
                if (
                    value not in shown
                    and is_used(value)
                    and (value.is_graph_output() or any(user not in self._nodes for user, _ in value.uses()))
                ):
                    return self.missed(f"{quote(name_of(value))} is read outside {quote(self.pattern.name)}")
        return True


def _within(dims: Sequence[object] | None, declared: Sequence[object] | None) -> bool:
    if declared is None or dims is None:
        return declared is None
    return len(dims) == len(declared) and all(
        a == b or not isinstance(b, int) for a, b in zip(dims, declared, strict=True)
    )


def _same_constant(found: Array, wanted: Array) -> bool:
    """A pattern's constant is rounded to the model's type, but never truncated."""
    if found.shape != wanted.shape or found.dtype.kind in "OSU" or wanted.dtype.kind in "OSU":
        return np.array_equal(found, wanted)
    with np.errstate(all="ignore"):
        return np.array_equal(found, wanted if found.dtype.kind in "biu" else wanted.astype(found.dtype))
