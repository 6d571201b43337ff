"""`repair --original`: give a quantised or converted model its accuracy back."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bringup.backends.base import Backend
from bringup.errors import DeviceError, OutOfTimeError, UndecidedError, UsageError
from bringup.formats.sources import ModelSource
from bringup.frame.options import Settings
from bringup.frame.startup import start_job
from bringup.output import OutputFolder
from bringup.report.json import claim_report
from bringup.results.samples import Progress
from bringup.workarounds.folder import finish_repair
from bringup.workarounds.result import Proof, Repair
from bringup.workarounds.stored import PLAIN

if TYPE_CHECKING:
    from bringup.precision.recovery import Recovered

_GENERATED = (
    "Ranges and effects depend on the data, and these inputs were generated. Give real ones with --inputs."
)
_UNPROVED = "The budget ran out before the proof. The best model so far, which is not proved, is {}."
_NO_MIX = (
    "No mix of the two models has {} on the samples of the proof. If the original itself falls short on this "
    "backend, repair that first, without --original."
)


def repair_accuracy(
    changed: ModelSource,
    original: ModelSource,
    backend: Backend,
    output: str | os.PathLike[str],
    settings: Settings,
    on_progress: Callable[[Progress], None],
) -> Repair:
    started = time.monotonic()
    if settings.metric is None or settings.at_least is None:
        raise UsageError(
            "With --original, say how near the result must be, as in --metric cosine --at-least 0.99."
        )
    with start_job(original, backend, settings) as job, ExitStack() as stack:
        from bringup.comparison.conversion import verified
        from bringup.formats.registry import open_model
        from bringup.precision.interface import with_interface_of
        from bringup.precision.model_pair import ModelPair
        from bringup.precision.recovery import recover
        from bringup.precision.samples import split
        from bringup.workarounds.folder import UNPROVED, claim_repair, write_marked

        opened = verified(open_model(changed))
        if len(opened.model.graph.outputs) != len(job.source.graph.model.graph.outputs):
            raise UsageError(
                "The models have different outputs. Cut both down to the same with bringup extract."
            )
        folder = stack.enter_context(OutputFolder(output, [*job.files, *opened.files]).held())
        claim_report(folder)
        claim_repair(folder)
        result = _failed(opened.label, job.labels)
        done = None
        try:
            check = job.prepare()
            versions = ModelPair.of(check, job.source, opened.model, has_backend=True)
            samples = split(job.source, check.samples, check.later, settings.seed)
            done = recover(versions, samples, (started, settings.budget or math.inf), on_progress)
            result = replace(_described(result, done, versions.criterion), probes=check.actual.runner.probes)
        except DeviceError:
            raise
        except UndecidedError as stop:
            result = replace(result, message=str(stop), finished=not isinstance(stop, OutOfTimeError))
        if done and (result.proof or done.proof is None):
            model = opened.model if done.model is None else with_interface_of(done.model, opened.model)
            path = write_marked(folder.path / (PLAIN if result.proof else UNPROVED), model)
            result = (
                replace(result, result=path)
                if result.proof
                else replace(result, message=_UNPROVED.format(path))
            )
        notes = [*(done.notes if done else ()), *opened.notes, *([] if settings.inputs else [_GENERATED])]
        result = replace(
            result,
            probes=result.probes + job.reference.probes,
            seconds=time.monotonic() - started,
            **job.caveats(done.proof if done else None, notes),
        )
        return finish_repair(folder, result, "workarounds/accuracy")


def _failed(changed: str, labels: tuple[str, str, str]) -> Repair:
    original, backend, reference = labels
    empty: dict[str, Any] = dict.fromkeys(
        ("rewrites", "disabled", "fallback_nodes", "faults", "rejected", "notes"), ()
    )
    return Repair(
        "failed", None, changed, backend, reference, each_shape=False, proof=None, workload=None, message="",
        finished=True, probes=0, seconds=0.0, original=original, **empty,
    )  # fmt: skip


def _described(result: Repair, done: Recovered, criterion: str) -> Repair:
    from bringup.precision import advice

    proof = done.proof
    result = replace(result, tradeoffs=done.tradeoffs, finished=done.finished)
    if proof is not None and proof.verdict != "pass":
        return replace(result, metrics=proof.metrics, message=proof.doubt or _NO_MIX.format(criterion))
    if done.study and done.mix:
        result = replace(
            result,
            rewrites=advice.changes_of(done.study, done.mix),
            nodes_to_exclude=advice.nodes_to_exclude(done.study, done.mix.recipe),
            node_block_list=advice.node_block_list(done.study, done.mix.recipe),
        )
    if proof is None:
        return result
    samples = len(proof.results)
    sizes = len({tuple(one.shapes.values()) for one in proof.results})
    return replace(
        result,
        verdict="repaired" if done.model else "unchanged",
        proof=Proof(samples, samples if done.is_fresh else 0, sizes, 0, proof.max_error),
        metrics=proof.metrics,
    )
