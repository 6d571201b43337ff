"""A target, and the check of a match against its constraints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bringup.graph.schemas import variable_at
from bringup.rules.attributes import formal_names
from bringup.rules.draft import is_used
from bringup.rules.match import Match
from bringup.rules.pattern import Pattern
from bringup.rules.rule import Rule
from bringup.targets.conditions import Condition
from bringup.targets.constraints import Allowed, Operand
from bringup.targets.numbers import Numbers

_OPEN = Operand()


@dataclass(frozen=True)
class Capability:
    """One pattern that a target takes, and on what terms. Several may share a name."""

    pattern: Pattern
    level: int = 1
    operands: Mapping[str, Operand] = field(default_factory=dict)
    attributes: Mapping[str, Allowed] = field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()
    opset: Allowed | None = None

    @property
    def has_one_exit(self) -> bool:
        return set(self.pattern.outputs) <= set(self.pattern.steps[0].outputs)


@dataclass(frozen=True)
class Target:
    name: str
    capabilities: tuple[Capability, ...]
    rules: tuple[Rule, ...] = ()
    operands: Operand = _OPEN  # For whatever enters or leaves a pattern, unless that says otherwise.
    level: int = 1
    numbers: Numbers = field(default_factory=Numbers)
    requested: frozenset[str] = frozenset()  # The approximate rules that may run, by name.
    description: str = ""
    label: str = ""  # With the options that the user gave, such as a level.
    file: Path | None = None

    @property
    def needs_constants(self) -> bool:
        """Whether it takes some operand only as a constant."""
        return any(operand.constant for one in self.capabilities for operand in one.operands.values())

    def extended(
        self, capabilities: Sequence[Capability], rules: Sequence[Rule], *, approximate: bool
    ) -> Target:
        """Return the target with more patterns and rules, which come first. Added rules are always tried."""
        asked = {rule.name for rule in rules}
        own = [rule for rule in self.rules if rule.name not in asked]
        return replace(
            self,
            capabilities=(*capabilities, *self.capabilities),
            rules=(*rules, *own),
            requested=self.requested | asked | {rule.name for rule in own if approximate},
        )

    def complaints(self, capability: Capability, match: Match) -> list[str]:
        """Return all that is wrong with a match, but for the pattern's feature level."""
        facts = match.facts
        found = []

        def attribute(name: str) -> Any:
            return (
                match.wildcards.get(name) if capability.pattern.outputs else facts.attribute(match.node, name)
            )

        if capability.opset and (complaint := capability.opset.complaint(facts.version(match.node))):
            found.append(f"opset {complaint}")
        for name, allowed in capability.attributes.items():
            if complaint := allowed.complaint(attribute(name)):
                found.append(f"{name} {complaint}")
        named: dict[str, ir.Value] = {}
        said: set[str] = set()
        for names, value, outer in _operands(capability.pattern, match):
            named.update({name: value for name in names if name not in named})
            # Constant integers are settings, such as a shape or axes, and no data of the device's.
            dtype = facts.dtype(value)
            setting = (
                value in facts.fixed
                and dtype is not None
                and (dtype.is_integer() or dtype == ir.DataType.BOOL)
            )
            wanted = self.operands if outer and not setting else _OPEN
            for name in reversed(names):
                wanted = capability.operands[name].over(wanted) if name in capability.operands else wanted
            news = [c for c in wanted.complaints(facts, value, self.level) if c not in said]
            if news and (value.producer() not in match.nodes or is_used(value)):
                said.update(news)
                found.append(f"{names[0]} {', and '.join(news)}")
        if not found:  # A condition may rely on the ranks and the constants that were asked for.
            found += filter(None, (c.complaint(facts, named.get, attribute) for c in capability.conditions))
        return found


def _operands(pattern: Pattern, match: Match) -> Iterator[tuple[tuple[str, ...], ir.Value, bool]]:
    """Yield each value with its names, the most specific first, and whether it is at the match's edge."""
    if pattern.outputs:
        for name in (*pattern.inputs, *pattern.outputs):
            if name in match.values:
                yield (name, "inputs" if name in pattern.inputs else "outputs"), match.values[name], True
        outer = {*pattern.inputs, *pattern.outputs}
        yield from (((name,), value, False) for name, value in match.values.items() if name not in outer)
        return
    node = match.node
    formals = formal_names(node.op_type, node.domain, match.facts.version(node))
    for side, formal, values in zip(("input", "output"), formals, (node.inputs, node.outputs), strict=True):
        for index, value in enumerate(values):
            if value is not None and value.name:
                own = variable_at(formal, index)
                # Concat calls all its inputs `inputs`, which must not shadow a position.
                names = (f"{side}{index}", f"{side}s")
                yield (names if own in (None, "inputs", "outputs") else (str(own), *names)), value, True
