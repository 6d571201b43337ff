"""The one minimiser, for nodes, passes and precisions. Each call of `is_enough` may cost a compile."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def shortest_prefix(length: int, is_enough: Callable[[int], bool], *, expect_short: bool = False) -> int:
    """Return the least size from 1 to `length` that is enough, given that `length` is and 0 is not.

    With `expect_short` the sizes tried grow from 1, so that a short answer costs few and small probes.
    """
    low, high = 0, length  # Invariant: `high` is enough, and `low` is not.
    while high - low > 1:
        middle = (low + high) // 2
        size = min(middle, 3 * low + 1) if expect_short else middle
        if is_enough(size):
            high = size
        else:
            low = size
    return high


def minimal_subset(
    items: Sequence[T],
    is_enough: Callable[[Sequence[T]], bool],
    *,
    arrange: Callable[[Sequence[T], Sequence[T]], list[T]] | None = None,
    most: int | None = None,
) -> list[T] | None:
    """Return items that are enough, with none to spare, given that all of them are and none is not.

    They are found one at a time: the last item of the shortest prefix that is enough must be needed.
    The likeliest items should come first. If that depends on those found so far, `arrange(found, rest)`
    gives the order. The result is None if more than `most` are needed.
    """
    found: list[T] = []
    rest = list(items)
    was_last = False

    def is_enough_with(size: int) -> bool:
        return is_enough([*found, *rest[:size]])

    while rest and not (found and is_enough(found)):
        if len(found) == most:
            return None
        rest = arrange(found, rest) if arrange else rest
        # Where the last item was needed, most of them may be. One probe then saves a whole bisection.
        if was_last and len(rest) > 1 and not is_enough_with(len(rest) - 1):
            size = len(rest)
        else:
            length = max(1, len(rest) - 1) if was_last else len(rest)
            size = shortest_prefix(length, is_enough_with, expect_short=bool(found) or not arrange)
        was_last = size == len(rest)
        found.append(rest[size - 1])
        rest = rest[: size - 1]
    chosen = set(found)
    return _without_spares([item for item in items if item in chosen], is_enough)


def _without_spares(items: list[T], is_enough: Callable[[Sequence[T]], bool]) -> list[T]:
    """Bisecting assumes that more is always enough. Passes and fusions interact, so that can be false."""
    while len(items) > 1:
        fewer = (items[:at] + items[at + 1 :] for at in reversed(range(len(items))))
        if (smaller := next(filter(is_enough, fewer), None)) is None:
            break
        items = smaller
    return items
