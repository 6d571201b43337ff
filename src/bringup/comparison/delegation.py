"""A backend that leaves its work to a host agrees with the reference without having been tested."""

from bringup.backends.work_taken import work_in, work_taken
from bringup.comparison.compare import Side
from bringup.comparison.outcomes import Comparison
from bringup.text import printable, shorten
from bringup.values.arrays import Feeds


def left_to_host(side: Side, feeds: Feeds) -> str:
    """Say why a side's backend was not really tried, with the way out; or return ''.

    That is so if it took no node, or none of the multiply-adds of a model that has some.
    Asking may cost a compile, and nothing where the backend has no host.
    """
    backend = side.backend
    if not (host := backend.falls_back_on):
        return ""
    model = side.graph.model
    name = backend.given_name or backend.label
    reply = side.runner.ask(work_taken, model, feeds, options=side.options, feeds=[feeds])
    if reply.failure:
        why = shorten(printable(reply.failure.message), 300)
        return (
            f"{name} can leave nodes to {host}, and whether it took any could not be told ({why}). "
            "Run it with no fallback."
        )
    (taken,) = reply.results
    if not taken.nodes:
        what = "no node of this model"
    elif work_in(model, model.graph).multiply_adds and not taken.multiply_adds:
        what = "none of this model's convolutions and matrix products"
    else:
        return ""
    return (
        f"{name} took {what}, so this says how {host} computes, and not how the backend does. "
        "Change the model until it takes them, as `bringup offload` shows, or name the host itself with -b."
    )


def with_host_noted(comparison: Comparison, side: Side, feeds: Feeds) -> Comparison:
    """Return a comparison that does not pass if the side's backend was not really tried."""
    return comparison if comparison.fails else comparison.doubting(left_to_host(side, feeds))
