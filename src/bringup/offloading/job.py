"""`offload`: how much of each model each target takes, and why the rest stays on the host."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from bringup.backends.registry import BackendSpec
from bringup.comparison.conversion import verified
from bringup.comparison.equivalence import EditCheck, check_before_writing
from bringup.errors import UsageError
from bringup.formats.opened import Opened
from bringup.formats.registry import open_model
from bringup.formats.sources import ModelSource
from bringup.frame.fixed_sizes import require_fixed_sizes
from bringup.frame.model_files import model_path
from bringup.frame.options import Settings, listed
from bringup.frame.wiring import open_backend
from bringup.graph.load import notes_of
from bringup.graph.save import save
from bringup.offloading.accounts import Accounts
from bringup.offloading.reported import Reported, reported_placement
from bringup.offloading.requests import chosen_targets, placement_caveats, prepared_model
from bringup.offloading.result import Mode, Offload, Placement
from bringup.offloading.toolchain import Toolchain
from bringup.output import OutputFolder, expanded
from bringup.report.html import claim_page, write_page
from bringup.rules.facts import describe_model
from bringup.rules.library import RuleSpec, find_rules, rule_files
from bringup.targets.costs import Costs
from bringup.targets.description import Target
from bringup.targets.outline import outline
from bringup.targets.plan import Plan, make_plan
from bringup.targets.registry import TargetSpec
from bringup.values.compare import Tolerance
from bringup.values.given import Inputs, OneInput, input_files
from bringup.workers.workspace import Workspace

File = str | os.PathLike[str]


def offload(
    models: ModelSource | Sequence[ModelSource],
    targets: TargetSpec | Sequence[TargetSpec] = (),
    output: File | None = None,
    *,
    match: Mode | Sequence[Mode] = "flexible",
    patterns: File | Sequence[File] = (),
    rules: RuleSpec | Sequence[RuleSpec] = (),
    approximate: bool = False,
    share: bool = False,
    min_size: int = 1,
    check: bool = True,
    html: File | None = None,
    params: OneInput | None = None,
    inputs: Inputs | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    backends: BackendSpec | Sequence[BackendSpec] = (),
) -> Offload:
    """Partition each model for each target, starting every time from the model as it is given.

    With `share` or `output`, the targets divide a model among them, in order of preference. `patterns`
    and `rules` are added to every target. `dims` and `shapes` fix sizes, in the written model too.
    `html` is a file for the report as a page. `backends` are real toolchains, which are asked what they take.
    """
    Settings(seed=seed)  # It refuses numbers that make no sense.
    edit_check = EditCheck(inputs, seeds=range(seed, seed + 1), tolerance=Tolerance(rtol, atol))
    output = expanded(output)
    html = expanded(html)
    is_module = isinstance(models, tuple) and any(map(callable, models[:1]))  # With its example inputs.
    sources = listed([models] if is_module else models)
    modes = list(dict.fromkeys(listed(match)))
    pattern_files = [expanded(Path(file)) for file in listed(patterns)]
    rule_specs = listed(rules)
    if not sources or not modes or not set(modes) <= {"exact", "flexible"} or min_size < 1:
        raise UsageError("Give a model, exact or flexible as --match, and 1 or more as --min-size.")
    if output is not None and len(sources) * len(modes) > 1:
        raise UsageError("-o writes one model. Give one MODEL and one --match, or leave -o out.")
    specs = list(map(expanded, listed(targets)))
    if asked := listed(backends):
        if share or min_size > 1:
            raise UsageError("A toolchain makes its own partitions. Leave out --share and --min-size, or -b.")
        if output is not None and (specs or pattern_files or len(asked) > 1):
            raise UsageError("With -b, -o writes the model for one backend. Leave out the other -b and -t.")
    needs_targets = specs or pattern_files or not asked
    chosen = chosen_targets(specs, pattern_files, rule_specs, approximate) if needs_targets else []
    shared = len(chosen) > 1 and (share or output is not None)
    groups = [chosen] if shared else [[target] for target in chosen]
    report = _Report(modes)
    unused = {*(dims or ()), *(shapes or ())}

    def begin(opened: Opened, is_last: bool) -> None:
        if output is not None:
            files = [*pattern_files, *rule_files(rule_specs), *(one.file for one in chosen if one.file)]
            model_path(output, [*opened.files, *input_files(inputs), *files])
        if html is not None:
            taken = [*opened.files, *input_files(inputs), *([Path(output)] if output else [])]
            claim_page(OutputFolder(Path(html).parent, taken), Path(html).name)
        model, said = prepared_model(verified(opened), dims or {}, shapes or {}, unused, last=is_last)
        report.begin(opened.label, model, said, is_one_of_many=len(sources) > 1)

    with Workspace() if asked else nullcontext() as workspace:
        own_rules = find_rules(rule_specs, approximate=approximate) if asked else []
        toolchains = [
            Toolchain(open_backend(spec), workspace, own_rules, approximate) for spec in asked if workspace
        ]
        if output is not None and toolchains and toolchains[0].backend.takes != "onnx":
            raise UsageError("-o writes ONNX, and this backend takes PyTorch. Leave -o out.")
        for index, source in enumerate(sources, 1):
            if chosen:
                begin(open_model(source, params), index == len(sources))
                report.add_targets(
                    groups, min_size, params is None and any(t.needs_constants for t in chosen)
                )
            for toolchain in toolchains:
                begin(toolchain.open(source, params), index == len(sources))
                report.add_toolchain(toolchain, source)
    result = report.result(shared)
    if html is not None:
        write_page(Path(html), "offloading/report", result)
    if output is None:
        return result
    versions = report.versions()
    outcome = (
        check_before_writing(report.model, versions, edit_check, approximate=bool(report.loose))
        if check
        else None
    )
    result = replace(
        result, check=outcome, notes=tuple(dict.fromkeys([*result.notes, *notes_of(versions[0])]))
    )
    if outcome is not None and outcome.verdict == "fail":
        return result
    save(versions[-1], output)
    return replace(result, output=Path(output))


class _Report:
    """Collects the placements of one model after another."""

    def __init__(self, modes: Sequence[Mode]) -> None:
        self.loose: set[str] = set()  # The approximate rules that were used.
        self._modes = modes
        self._results = list[Placement]()
        self._notes = list[str]()

    def begin(self, label: str, model: ir.Model, notes: Iterable[str], *, is_one_of_many: bool) -> None:
        self.model = model
        self._label = label
        self._prefix = f"{Path(label).name}: " if is_one_of_many else ""
        self._say(notes)

    def add_targets(self, groups: Sequence[Sequence[Target]], min_size: int, lacks_weights: bool) -> None:
        known = describe_model(self.model)
        first = len(self._results)
        costs = Costs(self.model, known)
        for group, mode in itertools.product(groups, self._modes):
            plan = make_plan(self.model, group, flexible=mode == "flexible", min_size=min_size, known=known)
            self.loose.update(one.rule for fired in plan.fired for one in fired if one.approximate)
            accounts = Accounts(self.model, plan, costs)
            self._results += [accounts.placement(side, self._label, mode) for side in range(len(group))]
            self._last: Plan | Reported = plan
        self._say(placement_caveats(self._results[first:], costs, lacks_weights))

    def add_toolchain(self, toolchain: Toolchain, source: ModelSource) -> None:
        backend = toolchain.backend
        first = len(self._results)
        require_fixed_sizes(self.model, backend)
        costs = Costs(self.model, describe_model(self.model))
        for mode, reported in zip(
            self._modes, toolchain.answers(source, self.model, self._modes), strict=True
        ):
            self.loose.update(one.rule for one in reported.fired if one.approximate)
            self._results.append(
                reported_placement(self.model, reported, costs, backend.label, self._label, mode)
            )
            self._last = reported
        self._say([*placement_caveats(self._results[first:], costs, False), *toolchain.notes])
        toolchain.notes.clear()

    def versions(self) -> list[ir.Model]:
        """Return the models to check for the last placement. The last of them is the one to write."""
        if isinstance(self._last, Reported):  # The toolchain finds its regions itself.
            return [self._last.model]
        # What a rule computes is hidden inside a region, so the model is checked before outlining too.
        made = outline(self._last)
        return [self._last.draft.model, made] if any(self._last.fired) else [made]

    def result(self, shared: bool) -> Offload:
        notes = list(dict.fromkeys(self._notes))
        if self.loose:
            names = ", ".join(sorted(self.loose))
            notes.append(f"Approximate rules changed values by more than rounding: {names}.")
        return Offload(tuple(self._results), shared, None, None, tuple(notes))

    def _say(self, notes: Iterable[str]) -> None:
        self._notes += [self._prefix + note for note in notes]
