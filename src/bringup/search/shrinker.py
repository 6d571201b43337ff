"""The one object that accepts candidates. Passes only propose, so none can make things worse."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from bringup.search.failure import Failure

T = TypeVar("T")


class Shrinker(Generic[T]):
    """Invariant: `best` only gets smaller, and always fails in the way that the start did."""

    def __init__(
        self,
        start: T,
        failure: Failure,
        test: Callable[[T], Failure | None],
        size: Callable[[T], Any],
        on_accept: Callable[[T, Failure], None] = lambda *_: None,
    ) -> None:
        self.best = start
        self.failure = failure
        self.tests = 0
        self._test = test
        self._size = size
        self._on_accept = on_accept

    def offer(self, candidate: T) -> bool:
        if not self._size(candidate) < self._size(self.best):
            return False
        self.tests += 1
        failure = self._test(candidate)
        if failure is None or not self.failure.matches(failure):
            return False
        self.best = candidate
        self.failure = failure
        self._on_accept(candidate, failure)
        return True

    def offer_first(self, candidates: Iterable[T]) -> bool:
        """Offer candidates in turn, until one is accepted."""
        return any(map(self.offer, candidates))
