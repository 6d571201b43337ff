"""The pages on Relay, rules and targets match the code."""

import re

from bringup.formats.relay.operators import OPERATORS
from bringup.rules import all_rules
from tests.support.command import ROOT
from tests.targets.support import place, write


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def test_target_example(tmp_path):
    [text] = re.findall(r"(?s)```toml\n(.*?)```", page("adding-a-target"))
    result = place("(float[2] x) => (float[2] y) { y = Sum(x, x, x) }", write(tmp_path, "npu.toml", text))
    assert result.by_pattern == {"relu": 0, "add": 2, "conv": 0, "linear": 0}


def test_every_rule_and_operator_is_listed():
    assert [name for name in all_rules() if f"`{name}`" not in page("rewrite")] == []
    listed = page("formats")
    assert [op for op in OPERATORS if f"`{op}`" not in listed and f"`{op[:-2]}1d`" not in listed] == []
