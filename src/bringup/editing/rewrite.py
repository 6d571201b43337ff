"""`rewrite`: apply rules to a model, and check the result against it."""

import os
from collections.abc import Mapping, Sequence

from bringup.comparison.conversion import verified
from bringup.comparison.equivalence import EditCheck, check_before_writing
from bringup.editing.result import Rewrite
from bringup.errors import UsageError
from bringup.formats.registry import open_model
from bringup.formats.sources import ModelSource
from bringup.frame.model_files import model_path
from bringup.frame.options import Settings, listed
from bringup.graph.load import notes_of
from bringup.graph.save import save
from bringup.rules.driver import apply_rules_inside
from bringup.rules.library import RuleSpec, find_rules, rule_files
from bringup.values.compare import Tolerance
from bringup.values.given import Inputs, OneInput, input_files

DEFAULT_RULES = ("fold", "inference")


def rewrite(
    model: ModelSource,
    rules: RuleSpec | Sequence[RuleSpec] = DEFAULT_RULES,
    output: str | os.PathLike[str] | None = None,
    *,
    nodes: Sequence[str] | None = None,
    approximate: bool = False,
    max_rewrites: int | None = None,
    budget: float | None = None,
    check: bool = True,
    params: OneInput | None = None,
    inputs: Inputs | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
) -> Rewrite:
    """Rewrite a model, and write it to `output` unless the check fails.

    `rules` are names of rules or families, `FILE.py`, or `Rule` objects. `nodes` limits them to the nodes
    of those names. `inputs`, `dims`, `shapes` and `seed` are for the check, and do not change the model.
    """
    Settings(seed=seed, budget=budget)  # It refuses numbers that make no sense.
    if max_rewrites is not None and max_rewrites < 1:
        raise UsageError(f"--max-rewrites must be 1 or more, not {max_rewrites}.")
    edit_check = EditCheck(inputs, dims or {}, shapes or {}, range(seed, seed + 1), Tolerance(rtol, atol))
    specs = listed(rules)
    chosen = find_rules(specs, approximate=approximate)
    opened = verified(open_model(model, params))
    files = [*opened.files, *input_files(inputs), *rule_files(specs)]
    path = None if output is None else model_path(output, files)
    names = None if nodes is None else listed(nodes)
    done = apply_rules_inside(opened.model, chosen, nodes=names, max_rewrites=max_rewrites, budget=budget)
    loose = any(firing.approximate for firing in done.fired)
    outcome = None
    if check and done.fired:
        outcome = check_before_writing(opened.model, [done.model], edit_check, approximate=loose)
    failed = outcome is not None and outcome.verdict == "fail"
    if path is not None and not failed:
        save(done.model, path)
    notes = [*opened.notes, *notes_of(done.model)]
    if done.model.functions:
        notes.append("The model's own functions are not rewritten. To reach inside, add -r expand-function.")
    return Rewrite(
        "failed" if failed else "rewritten" if done.fired else "unchanged",
        None if failed else done.model,
        None if failed else path,
        done.stopped,
        len(opened.model.graph),
        len(done.model.graph),
        done.fired,
        done.skipped,
        outcome,
        tuple(dict.fromkeys(notes)),
    )
