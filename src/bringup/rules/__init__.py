"""Rewriting graphs by rule: a pattern, a condition and a replacement."""

from bringup.results.rewrites import Firing, Skipped
from bringup.rules.builder import Builder
from bringup.rules.draft import RuleDeclinedError
from bringup.rules.driver import Rewritten, apply_rules
from bringup.rules.library import all_rules, families, find_rules
from bringup.rules.match import Match
from bringup.rules.rule import Rule, rule

__all__ = [
    "Builder",
    "Firing",
    "Match",
    "Rewritten",
    "Rule",
    "RuleDeclinedError",
    "Skipped",
    "all_rules",
    "apply_rules",
    "families",
    "find_rules",
    "rule",
]
