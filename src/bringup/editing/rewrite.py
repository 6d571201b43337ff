"""`rewrite`: apply rules to a model, and check the result against it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from bringup.editing.result import Rewrite
from bringup.errors import UsageError
from bringup.formats.sources import ModelSource
from bringup.frame.declaration import Command, job
from bringup.frame.frame import Frame
from bringup.frame.option import Range, argument, listed, option
from bringup.frame.options import APPROXIMATE, CHECK, INPUTS, SIZES, TOLERANCE

if TYPE_CHECKING:
    from bringup.rules.library import RuleSpec

DEFAULT_RULES = ("fold", "inference")


def _split_at_commas(given: Sequence[str]) -> list[str]:
    return [name for text in given for name in ([text] if ".py" in text.lower() else text.split(","))]


@job(
    (*INPUTS, *TOLERANCE, "budget"),
    Command(
        "Rewriting",
        "editing.report:print_rewrite_or_rules",
        ["rewrite model.onnx -r inference -r sum-to-adds -o out.onnx"],
        run="editing.rewrite:rewrite_or_list",
        options={
            "model": argument("[MODEL]", None),
            "as_list": option("--list", help="List the built-in rules by family.", default=False),
        },
    ),
)
def rewrite(
    frame: Frame,
    model: ModelSource = argument(),
    rules: RuleSpec | Sequence[RuleSpec] = option(
        "-r --rule",
        "RULE",
        "A rule, a family, FILE.py or FILE.py:NAME. Default: fold and inference.",
        DEFAULT_RULES,
        gather=_split_at_commas,
    ),
    output: str | os.PathLike[str] | None = option(
        "-o --output", "OUT.onnx", "Where to write the result, if it passes the check."
    ),
    *,
    nodes: Sequence[str] | None = option("--node", "NAME", "Rewrite only this node.", gather=tuple),
    approximate: bool = APPROXIMATE,
    max_rewrites: int | None = option(
        "--max-rewrites", "N", "Default: 1,000 and 20 for each node.", parse=int, within=Range(1)
    ),
    check: bool = CHECK,
) -> Rewrite:
    """Apply rewrite rules, and check the result against the model.

    Inputs, sizes and tolerances are for the check, and do not change the model. The budget is for applying
    the rules.
    """
    if not check:
        frame.refuse(["inputs", *SIZES, "seed", *TOLERANCE], "is for the check, which --no-check turns off")
    opened = frame.open_model(model)
    from bringup.comparison.equivalence import check_before_writing
    from bringup.frame.model_files import ModelFile
    from bringup.graph.load import notes_of
    from bringup.rules.driver import apply_rules_inside
    from bringup.rules.library import find_rules, rule_files

    settings = frame.settings
    chosen = find_rules(listed(rules), approximate=approximate)
    frame.reads(rule_files(listed(rules)))
    file = None if output is None else ModelFile(frame, output)
    names = None if nodes is None else listed(nodes)
    done = apply_rules_inside(
        opened.model, chosen, nodes=names, max_rewrites=max_rewrites, budget=settings.budget
    )
    outcome = None
    if check and done.fired:
        is_loose = any(firing.approximate for firing in done.fired)
        edit_check = frame.edit_check(settings.dims, settings.shapes)
        reference = frame.default_reference
        outcome = check_before_writing(
            reference, opened.model, [done.model], edit_check, approximate=is_loose
        )
    failed = outcome is not None and not outcome
    notes = [*opened.notes, *notes_of(done.model)]
    if file and not failed:
        notes += file.write(done.model)
    if done.model.functions:
        notes.append("The model's own functions are not rewritten. To reach inside, add -r expand-function.")
    return Rewrite(
        "failed" if failed else "rewritten" if done.fired else "unchanged",
        None if failed else done.model,
        file.path if file and not failed else None,
        done.stopped,
        len(opened.model.graph),
        len(done.model.graph),
        done.fired,
        done.skipped,
        outcome,
        tuple(dict.fromkeys(notes)),
    )


def rewrite_or_list(
    call: Callable[..., Rewrite], *, as_json: bool, as_list: bool = False, **keywords: Any
) -> Rewrite | dict[str, Any]:
    if not as_list:
        if "model" not in keywords:
            raise UsageError("Give a MODEL, or --list.")
        return call(**keywords)
    if keywords:
        raise UsageError("--list only lists the built-in rules. Give it alone.")
    from bringup.editing.report import rules_as_data
    from bringup.rules.library import families

    return rules_as_data(families())
