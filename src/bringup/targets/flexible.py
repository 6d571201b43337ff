"""Flexible matching: rewriting a rejected node, and keeping that only if the target takes the result."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from bringup.graph.operators import Trait, has_trait
from bringup.results.rewrites import Firing
from bringup.rules.draft import Edit
from bringup.rules.driver import firing_of
from bringup.rules.rule import Rule
from bringup.targets.selection import Invocation, Selection

_DEPTH = 4  # How many rules may follow one another on what comes of one node.
_HOPS = 3  # How far past a new node a match that holds it may end.


def match_flexibly(selection: Selection) -> list[Firing]:
    rules = [r for r in selection.target.rules if not r.approximate or r.name in selection.target.requested]
    trials = _Trials(selection, rules)
    # Folding decides which operands are constant, so it cannot wait until matching has failed.
    first = [rule for rule in rules if rule.name == "fold-shapes"]
    for rule in first:
        trials.everywhere(rule)
    selection.sweep()
    for rule in rules:
        if rule not in first and trials.everywhere(rule):
            selection.sweep()
    for rule in selection.target.rules:
        if rule not in rules:
            for node in filter(rule.could_match, selection.draft.graph):
                selection.afterthoughts[node] = f"--approximate would try {rule.name}"
    return trials.fired


class _Trials:
    def __init__(self, selection: Selection, rules: Sequence[Rule]) -> None:
        self.fired: list[Firing] = []
        self._selection = selection
        self._draft = selection.draft
        self._rules = rules
        self._journal: list[tuple[Rule, Edit] | Invocation] = []

    def everywhere(self, rule: Rule) -> bool:
        before = len(self.fired)
        for node in list(filter(rule.could_match, self._draft.graph)):
            if self._selection.is_open(node) and self._try(rule, node, 1):
                for entry in self._journal:
                    if not isinstance(entry, Invocation):
                        self.fired.append(firing_of(self._draft, *entry))
                        self._draft.commit(entry[1])
                self._journal.clear()
        return len(self.fired) > before

    def _try(self, rule: Rule, node: ir.Node, depth: int) -> bool:
        selection = self._selection
        edit = rule.attempt(self._draft, node, selection.is_free)
        if not isinstance(edit, Edit):
            if edit is not None:
                selection.afterthoughts.setdefault(node, f"{rule.name} does not apply: {edit}")
            return False
        mark = len(self._journal)
        self._journal.append((rule, edit))
        self._journal += selection.cover(set(edit.new), self._with_readers(edit.new))
        for new in edit.new:
            if not selection.is_open(new) or (rule.host_layout and has_trait(new.op_type, Trait.MOVES)):
                continue
            others = self._rules if depth < _DEPTH else ()
            if not any(other.could_match(new) and self._try(other, new, depth + 1) for other in others):
                # Say only the last step of a chain. It is the nearest to what the target takes.
                deeper = selection.afterthoughts.pop(new, "")
                why = deeper if deeper.startswith("after ") else f"after {rule.name}, {selection.reason(new)}"
                if not selection.afterthoughts.get(node, "").startswith("after ") or "no pattern" not in why:
                    selection.afterthoughts[node] = why
                self._roll_back(mark)
                return False
        return True

    def _with_readers(self, nodes: Iterable[ir.Node]) -> Iterable[ir.Node]:
        found = dict.fromkeys(nodes)
        edge = list(found)
        for _ in range(_HOPS):
            readers = (reader for node in edge for value in node.outputs for reader in value.consumers())
            edge = [
                r
                for r in readers
                if r not in found and r.graph is self._draft.graph and self._selection.is_free(r)
            ]
            found.update(dict.fromkeys(edge))
        return found

    def _roll_back(self, mark: int) -> None:
        while len(self._journal) > mark:
            if isinstance(entry := self._journal.pop(), Invocation):
                self._selection.release(entry)
            else:
                self._draft.undo(entry[1])
