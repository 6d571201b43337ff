"""The start of a diagnosis: the first check, and which graphs to search if it fails."""

import itertools

from bringup.comparison.first_check import ModelCheck
from bringup.comparison.outcomes import Comparison, Outcome
from bringup.comparison.samples import with_nan
from bringup.diagnosis.diagnoser import Diagnoser
from bringup.diagnosis.early_hang import EarlyHang
from bringup.diagnosis.effects import EffectProgram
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
    failing = check.to_search(comparison.outcomes)
    if any(outcome.actual for outcome in failing):
        expect_second_opinions(diagnoser.oracle)
    if failing and check.untouched and failing[0].sample in check.untouched.samples:
        _explain_program(diagnoser, check, failing[0], use_cache)
    elif failing:
        diagnoser.explain(failing, use_cache=use_cache, is_last=comparison.fails)
    for failing in filter(None, check.later_failing(comparison)):
        diagnoser.explain(failing, use_cache=use_cache)
    if comparison.doubt:
        if with_nan(check.samples[0].case.checked) and not check.actual.graph.has_effects:
            diagnoser.look_before_nan(check.samples[0])
        findings.doubts.append(comparison.doubt)
    if not comparison.fails:
        findings.drift = None
    elif built := next((outcome for outcome in comparison.failing if outcome.built_up), None):
        assert built.failure is not None
        errors = built.built_up
        curve = tuple((step / (len(errors) - 1 or 1), error) for step, error in enumerate(errors) if error)
        findings.drift = Drift(None, (), built.failure.message, curve, built.sample.step, errors)
    elif not (findings.drift or findings.faults or findings.doubts):  # Only the metric asks for more.
        findings.drift = Drift(None, (), next(result.message for result in comparison.results if result.kind))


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
