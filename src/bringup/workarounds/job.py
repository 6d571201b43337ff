"""`repair`: work around a backend's faults in the least costly way, and prove the result."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from bringup.backends.base import Backend
from bringup.backends.registry import BackendSpec
from bringup.deployment.split import Split
from bringup.deployment.wiring import as_simulator
from bringup.errors import DeviceError, OutOfTimeError, UndecidedError, UsageError
from bringup.formats.sources import ModelSource
from bringup.frame.options import Options, Settings, listed
from bringup.frame.startup import start_job
from bringup.frame.wiring import open_backend, require_onnx
from bringup.output import OutputFolder
from bringup.report.json import claim_report
from bringup.results.rewrites import Change
from bringup.results.samples import Progress
from bringup.text import listing, quote
from bringup.workarounds.accuracy import repair_accuracy
from bringup.workarounds.folder import finish_repair
from bringup.workarounds.result import Repair
from bringup.workarounds.setup import Setup
from bringup.workarounds.stored import MODEL, is_harmless, repaired_folder

if TYPE_CHECKING:
    from bringup.comparison.first_check import ModelCheck
    from bringup.rules.library import RuleSpec


def repair(
    model: ModelSource,
    backend: BackendSpec = "ort",
    output: str | os.PathLike[str] = "bringup-out",
    *,
    rules: RuleSpec | Sequence[RuleSpec] = (),
    on_progress: Callable[[Progress], None] | None = None,
    trust_reference: bool = False,
    original: ModelSource | None = None,
    **options: Unpack[Options],
) -> Repair:
    """Write under `output` a model that the backend gets right, with a report and each fault's reproducer.

    `rules` are tried before the library's, and take the forms that `rewrite` does.
    The nodes of a disputed fault are left as they are, unless `trust_reference` is set.
    With `original`, the model is a quantised or converted version of that, and is given back as little
    precision as it takes to reach `at_least` by `metric`.
    Raises BringupError on bad input. No result is written unless it passed the proof.
    """
    started = time.monotonic()
    settings = Settings(**options)
    if repaired := repaired_folder(model):
        raise UsageError(f"{repaired} is repaired already. Name the original model, or {repaired / MODEL}.")
    host = open_backend(backend)
    if listed(rules):
        require_onnx(host, "use rules")
    if original is not None:
        if listed(rules):
            raise UsageError(
                "Rules work around a backend's faults, and have no use with --original. Leave -r out."
            )
        return repair_accuracy(
            model,
            original,
            require_onnx(host, "repair accuracy"),
            output,
            settings,
            on_progress or (lambda _: None),
        )
    with start_job(model, host, settings) as job, ExitStack() as stack:
        from bringup.rules.library import find_rules, rule_files
        from bringup.workarounds.folder import claim_repair, write_repair
        from bringup.workarounds.loop import DisputedError, RepairRequest, repair_model
        from bringup.workarounds.program_folder import write_program
        from bringup.workarounds.rewrites import to_fixed_dims
        from bringup.workarounds.samples import ProofSamples
        from bringup.workarounds.state import RepairState

        own_rules = find_rules(listed(rules))
        folder = stack.enter_context(OutputFolder(output, [*job.files, *rule_files(listed(rules))]).held())
        claim_report(folder)
        claim_repair(folder)
        # The result must be able to name what its nodes fall back on, without running a stranger's code.
        fallback = job.reference.backend if is_harmless(job.labels[2]) else open_backend("reference")
        fixing = to_fixed_dims(*job.sizes) if any(job.sizes) else None
        state = proved = workload = written = stop = None
        disputed: list[str] = []
        request = RepairRequest(
            folder, own_rules, fixing, settings.cache, lambda node: trust_reference or node in disputed
        )
        reference = job.reference.backend
        tested = job.backend
        probes = 0
        try:
            while proved is None:
                check = job.prepare()
                _refuse_writes(check)
                probes += state.oracle.runner.probes if state else 0
                state = RepairState(
                    job.oracle(check),
                    lambda setup: open_backend(setup.backend(host, fallback), settings.device),
                    on_progress or (lambda _: None),
                    check.policy,
                    faults=state.faults if state else [],
                )
                samples = ProofSamples(job.source, check.samples, check.later, settings.seed)
                try:
                    proved, workload = repair_model(
                        state, samples, replace(request, over_steps=check.over_steps)
                    )
                except DisputedError as error:
                    disputed += error.nodes
                    job = job.with_reference(Split(reference, nodes=dict.fromkeys(disputed, tested)))
            assert state is not None
            words = _words(backend, host)
            if host.takes == "onnx":
                written = write_repair(folder.path, proved.candidate, words, fallback.label)
            else:
                assert check.original is not None
                if proved.candidate.is_empty and check.run().failing:  # Only the user's own module fails.
                    proved = replace(
                        proved, candidate=replace(proved.candidate, changes=(Change("export", ()),))
                    )
                written = write_program(folder.path, state, check.original, proved.candidate, samples, words)
        except DeviceError:
            raise
        except UndecidedError as error:
            stop = error
            proved = None
            workload = None
        candidate = proved.candidate if proved else None
        setup = candidate.setup if candidate else Setup()
        result = Repair(
            "failed" if candidate is None else "unchanged" if candidate.is_empty else "repaired",
            written,
            *job.labels,
            rewrites=candidate.changes if candidate else (),
            disabled=setup.disabled,
            each_shape=setup.each_shape,
            fallback_nodes=setup.fallback_nodes,
            faults=tuple(state.faults if state else ()),
            rejected=tuple(state.rejected if state else ()),
            proof=proved.proof if proved else None,
            workload=workload,
            message=str(stop or ""),
            finished=not isinstance(stop, OutOfTimeError),
            probes=probes + (state.oracle.runner.probes if state else 0),
            seconds=time.monotonic() - started,
            disputed_nodes=tuple(dict.fromkeys(disputed)),
            metrics=proved.comparison.metrics if proved else {},
            **job.caveats(proved.comparison if proved else None, state.notes if state else ()),
        )
        return finish_repair(folder, result, "workarounds/report")


def _refuse_writes(check: ModelCheck) -> None:
    if check.actual.backend.takes == "fx" and check.original and check.original.writes:
        raise UsageError(
            f"The program writes to {listing(map(quote, check.original.writes), 3)}, and a "
            "repaired one would "
            "not. Return the new values instead, or call .eval() if these are statistics."
        )


def _words(given: BackendSpec, host: Backend) -> str:
    """Name a backend so that it can be opened from another folder."""
    if simulator := as_simulator(host):
        return simulator.spec
    return given if isinstance(given, str) else host.label
