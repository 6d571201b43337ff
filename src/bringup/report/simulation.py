"""A simulated accelerator's readings, as a table."""

from bringup.report.console import Screen
from bringup.results.simulation import InvocationReading, Simulation
from bringup.text import count, listing, shorten_start

_MOST_ROWS = 60
_NAME_WIDTH = 20


def print_simulation(screen: Screen, simulation: Simulation) -> None:
    if simulation.worst is None:
        screen.line(f"{simulation.target} takes nothing of this model, so all of it ran in float.")
        return
    every = simulation.invocations
    screen.line((f"{count(len(every), 'invocation')} on {simulation.target}", "bold"))
    shown = sorted(sorted(every, key=lambda one: -one.error)[:_MOST_ROWS], key=lambda one: one.index)
    header = ("#", "node", "outputs", "saturated", "vanished", "error", "so far")
    screen.table(header, map(_row, shown), right=(0, 2, 3, 4, 5, 6))
    if len(shown) < len(every):
        screen.line(
            (f"These have the largest errors. For the other {len(every) - len(shown):,}, see --json.", "dim")
        )
    worst = every[simulation.worst]
    screen.line(("Largest error: ", "bold"), f"#{worst.index}, {screen.fit(listing(worst.nodes, 3), 24)}")
    for tensor in worst.tensors:
        screen.line(
            f"{tensor.role} {tensor.low:.3g} to {tensor.high:.3g} in {tensor.format}: "
            f"{_share(tensor.saturated)} saturated, {_share(tensor.vanished)} vanished",
            indent=2,
        )


def _row(one: InvocationReading) -> tuple[object, ...]:
    name = shorten_start(one.nodes[0], _NAME_WIDTH)
    results = [tensor for tensor in one.tensors if tensor.role in ("sum", "output")]
    span = f"{results[0].low:.3g}..{results[0].high:.3g}" if results else ""
    return one.index, name, span, *map(_share, (one.saturated, one.vanished, one.error, one.total_error))


def _share(value: float) -> str:
    if value > 9.99:
        return ">999%"
    return "<0.1%" if 0 < value < 0.0005 else f"{value:.1%}" if value else "0"
