"""Waiting for several workers at once. No thread is waited for: after Ctrl-C, closing the pools ends them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_background(work: Callable[[], R]) -> Future[R]:
    threads = ThreadPoolExecutor(1)
    try:
        return threads.submit(work)
    finally:
        threads.shutdown(wait=False)


def in_parallel(work: Callable[[T], R], items: Sequence[T], jobs: int) -> list[R]:
    if jobs == 1 or len(items) < 2:
        return list(map(work, items))
    threads = ThreadPoolExecutor(jobs)
    try:
        return list(threads.map(work, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
