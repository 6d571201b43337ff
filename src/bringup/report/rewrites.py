"""The result of `rewrite` on a terminal, and the list of rules."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bringup.report.console import Screen, short_path
from bringup.results.rewrites import Equivalence, Firing, Rewrite
from bringup.rules.rule import Rule
from bringup.text import count, listing, quote

_STOPS = {
    "done": "no rule applies any more",
    "max-rewrites": "--max-rewrites was reached, and rules still apply",
    "budget": "--budget ran out, and rules may still apply",
}
_MOST_SKIPS = 6


def without_model(result: Rewrite) -> dict[str, Any]:
    return {name: value for name, value in vars(result).items() if name != "model"}


def print_outcome(
    screen: Screen, check: Equivalence | None, output: Path | None, *, changed: bool = True
) -> None:
    if check is not None and check.verdict == "fail":
        screen.line(("The result differs from the original, so nothing was written.", "bold red"))
        screen.line(check.message, indent=2)
    elif check is not None:
        inner = f" and {count(check.inner_values, 'inner value')}" if check.inner_values else ""
        screen.line(("Checked", "green"), f": the outputs{inner} agree, to within {check.max_error:.2g}.")
        if check.message:
            screen.line((check.message, "yellow"))
    if output is not None:
        screen.line(
            f"Wrote {short_path(output)}{'' if check or not changed else ', not checked'}", wrap=False
        )


def print_rewrite(result: Rewrite) -> None:
    screen = Screen()
    by_rule: dict[str, list[Firing]] = defaultdict(list)
    for firing in result.fired:
        by_rule[f"{firing.rule} (approximate)" if firing.approximate else firing.rule].append(firing)
    if by_rule:
        sizes = f"{result.nodes_before:,} nodes became {result.nodes_after:,}"
        screen.line((count(len(result.fired), "rewrite"), "bold"), f": {sizes}.")
        rows = [
            (name, f"{len(group):,}", screen.fit(listing((one.nodes[0] for one in group), 2), 44))
            for name, group in by_rule.items()
        ]
        screen.table(("rule", "times", "at"), rows, right=(1,))
        screen.line(f"Stopped: {_STOPS[result.stopped]}.")
    else:
        screen.line(
            ("No rule fired", "bold"), "." if result.stopped == "done" else f": {_STOPS[result.stopped]}."
        )
    skips = Counter(one.rule for one in result.skipped)
    first = {one.rule: one for one in reversed(result.skipped)}
    screen.notes(
        [
            f"{rule} left {count(number, 'node')}. At {quote(first[rule].node)}: {first[rule].reason}."
            for rule, number in skips.most_common()
        ],
        _MOST_SKIPS,
    )
    screen.notes(result.notes)
    print_outcome(screen, result.check, result.output, changed=bool(result.fired))


def rules_as_data(families: Mapping[str, Sequence[Rule]]) -> dict[str, Any]:
    return {
        "rules": [
            {"name": rule.name, "family": family, "approximate": rule.approximate, "summary": rule.summary}
            for family, rules in families.items()
            for rule in rules
        ]
    }


def print_rules(families: Mapping[str, Sequence[Rule]]) -> None:
    screen = Screen()
    for family, rules in families.items():
        screen.line((family, "bold"))
        for rule in rules:
            screen.line(rule.name, (" (approximate)" if rule.approximate else "", "yellow"), indent=2)
            screen.line((rule.summary, "dim"), indent=4)
