"""The start of a diagnosis: the first check, and which graphs to search if it fails."""

import itertools
from dataclasses import replace

from bringup.comparison.compare import compare
from bringup.comparison.first_check import ModelCheck
from bringup.comparison.outcomes import Comparison, Outcome
from bringup.diagnosis.diagnoser import Diagnoser
from bringup.diagnosis.early_hang import EarlyHang
from bringup.diagnosis.effects import EffectProgram
from bringup.diagnosis.findings import Findings
from bringup.diagnosis.opinions import expect_second_opinions
from bringup.diagnosis.prefetch import start_prefetching
from bringup.diagnosis.result import Drift
from bringup.search.failure import is_fault


def check_and_explain(diagnoser: Diagnoser, check: ModelCheck, *, use_cache: bool) -> None:
    findings = diagnoser.findings
    diagnoser.report_progress()
    findings.first_check = comparison = _first_check(diagnoser, check)
    if comparison.fails:
        diagnoser.calibrate()
    findings.overflow = check.overflow(comparison, diagnoser.oracle.settings.rounding)
    # A sample that passes is searched too if it fails a stricter tolerance, but drift is traced on the first.
    failed = {outcome.sample for outcome in comparison.failing}
    failing = sorted(check.to_search(comparison.outcomes), key=lambda outcome: outcome.sample not in failed)
    if any(outcome.actual for outcome in failing):
        expect_second_opinions(diagnoser.oracle)
    if failing and check.untouched and failing[0].sample in check.untouched.samples:
        _explain_program(diagnoser, check, failing[0], use_cache)
    elif failing:
        diagnoser.explain(failing, use_cache=use_cache, is_last=comparison.fails)
    for failing in filter(None, check.later_failing(comparison)):
        diagnoser.explain(failing, use_cache=use_cache)
    if comparison.doubt:
        if comparison.blind_outputs and not check.actual.graph.has_effects:
            diagnoser.look_before_nan(check.samples[0])
        findings.doubts.append(comparison.doubt)
    findings.beyond_rounding = comparison.beyond_rounding
    if comparison.fails and check.steps and not (findings.faults or findings.doubts):
        _search_every_step(diagnoser, check, use_cache)
    if comparison.fails and findings.overflow:
        findings.beyond_rounding.add("overflow")
    findings.drift = _drift_of(comparison, findings)


def _search_every_step(diagnoser: Diagnoser, check: ModelCheck, use_cache: bool) -> None:
    """The first check stopped at a step that only drifts, and a later one may have a fault."""
    assert check.steps is not None
    rest = check.over_steps(Comparison((), metric=check.policy.metric, asked=0), check.actual, stops=False)
    diagnoser.findings.beyond_rounding |= rest.beyond_rounding - {"metric", "not-compared"}
    rounding = diagnoser.oracle.settings.rounding
    policy = replace(check.policy, excuses_drift=True, rounding=rounding, metric=None, stops_at_error=True)
    with check.actual.runner.keeping(check.actual.graph.model):
        for first in check.every_start():
            for batch in check.steps.batches(first):
                if failing := compare(check.expected, check.actual, batch, policy).failing:
                    diagnoser.explain(failing[:1], use_cache=use_cache)
                    return


def _drift_of(comparison: Comparison, findings: Findings) -> Drift | None:
    """The search may have traced another sample than the worst, which is the one to quote."""
    if (worst := comparison.worst) is None:
        return None
    if built := next((outcome for outcome in comparison.failing if outcome.built_up), None):
        assert built.failure is not None
        errors = built.built_up
        curve = tuple((step / (len(errors) - 1 or 1), error) for step, error in enumerate(errors) if error)
        return Drift(None, (), built.failure.message, curve, built.sample.step, errors)
    message = f"{worst.message} (on {worst.label})"
    if findings.drift:
        return replace(findings.drift, message=message)
    return None if findings.faults or findings.doubts else Drift(None, (), message)


def _first_check(diagnoser: Diagnoser, check: ModelCheck) -> Comparison:
    if check.untouched is not None:  # A user's program cannot be cut, so no probe can be made ahead.
        return check.run()
    early = EarlyHang(diagnoser, check)
    start_prefetching(diagnoser.oracle, check.samples[0].case.feeds, early.search)
    return early.check_whole()


def _explain_program(diagnoser: Diagnoser, check: ModelCheck, outcome: Outcome, use_cache: bool) -> None:
    """The user's program fails. Only graphs of it can be cut, which may or may not fail with it."""
    findings = diagnoser.findings
    original = check.original
    failure = diagnoser.oracle.weigh(outcome.case, outcome.actual) if outcome.actual else outcome.failure
    assert failure is not None and original is not None
    may_be_writes = is_fault(failure) and check.actual.backend.shares_tensors
    runs = iter(original.traced_runs(outcome.sample.case.feeds) if may_be_writes else ())
    first = list(itertools.islice(runs, 1))  # Later ones are traced only if they are needed.
    # In the usual graph a call writes to a copy that we added, and the copying could be what fails.
    writers = first[0].writers if first else frozenset()
    if failing := check.of_graph().failing:
        diagnoser.explain(failing, use_cache=use_cache, is_last=not first, deferred=writers)
    for run in itertools.chain(first, runs):
        if run.writers or not findings.faults:  # Without writes, it has no other faults than the usual graph.
            findings.begin("Tracing the writes", outcome.sample.label)
            program = EffectProgram(run, diagnoser.oracle)
            judged = program.blamed_already(findings.faults.values()) | program.numbers(findings.drifting)
            diagnoser.explain_graph(program, judged)
        if findings.faults:
            return
    if findings.faults or findings.doubts:
        return
    # Drift in the graph explains the program's outputs, and says nothing of what else the program changes.
    outputs = tuple(original.outputs)
    is_in_outputs = failure.is_silent and all(d.output.startswith(outputs) for d in failure.differences)
    if is_fault(failure) and not (findings.drift and is_in_outputs):
        findings.drift = None
        findings.add_doubt(failure, (), "the program fails, and no graph of it does")
    elif findings.drift is None:
        findings.drift = Drift(None, (), failure.message)
