"""What a model leaves to its backend: the order of an unsorted TopK, and the rounding of activations."""

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from bringup.comparison.runner import BackendRunner
from bringup.graph.accuracy_levels import at_full_accuracy, settings_that_round
from bringup.graph.opsets import inline_functions
from bringup.graph.unsorted import has_unsorted, in_order_of, is_unsorted, showing_order, with_sorted_results
from bringup.values.arrays import Feeds
from bringup.values.case import Case
from bringup.values.powers import relative_error

# Gives the outputs of the backend under test, or None if it cannot run the model.
RunOnBackend = Callable[[ir.Model, Feeds], Feeds | None]
_NEARER = 2  # How many times nearer a backend must get without a setting, for that to be named as the cause.


def in_backends_order(
    case: Case, tested: ir.Model, actual: Feeds, run: RunOnBackend, reference: BackendRunner
) -> Case | None:
    """Return the case as the reference answers it with the backend's order in each unsorted TopK.

    `tested` is the model that gave `actual`. The model that is returned is for the reference alone.
    None means that there is no such TopK, or that the backend's results fit no order.
    """
    if not has_unsorted(case.model):
        return None
    model = inline_functions(case.model)
    exposed = inline_functions(tested)
    keys = (showing_order(node)[0] for node in exposed.graph if is_unsorted(node))
    hidden = [value for value in keys if not value.is_graph_output()]
    exposed.graph.outputs.extend(hidden)
    seen = (run(exposed, case.feeds) if hidden else None) or {}
    return reference.answered(replace(case, model=in_order_of(model, {**seen, **actual})))


def without_latitude(model: ir.Model) -> ir.Model | None:
    """Return the model with nothing left to the backend's choice, or None if nothing is."""
    accurate = at_full_accuracy(model)
    return with_sorted_results(accurate or model) or accurate


def possible_loss(model: ir.Model) -> str:
    """Name the model's settings that may cause drift, where no run has shown that they do."""
    settings = settings_that_round(model)
    return settings and f"The model has {settings}. That may be the cause."


def loss_by_setting(case: Case, actual: Feeds, run: RunOnBackend) -> str:
    """Name the model's setting that costs the backend its accuracy, if a run without it shows that."""
    accurate = at_full_accuracy(case.model)
    if accurate is None or (outputs := run(accurate, case.feeds)) is None:
        return ""
    error, least = (relative_error(case.checked, found) for found in (actual, outputs))
    if not _NEARER * least < error:
        return ""
    return (
        f"The loss comes from {settings_that_round(case.model)}. At accuracy_level=0 the relative error "
        f"falls from {error:.1e} to {least:.1e}."
    )
