"""Sharing calls among threads, with the results in the order of the arguments."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import batched

import numpy as np

#: Each thread makes about this many calls before their results are handed on, and so let go.
_WINDOW = 32


def available_threads() -> int:
    """The cores that the process may use, or OMP_NUM_THREADS, which job schedulers set."""
    if (stated := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(stated):
        return int(stated)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spread[S, T](function: Callable[[S], T], items: Sequence[S], threads: int) -> Iterator[T]:
    """`map(function, items)`, on this thread and `threads` − 1 others."""
    if min(threads, len(items)) == 1:
        yield from map(function, items)
        return
    for window in batched(items, _WINDOW * threads):
        yield from _share(function, window, threads)


def _share[S, T](function: Callable[[S], T], items: Sequence[S], threads: int) -> list[T]:
    """Each thread takes the next item when it is free, so none has to be woken between items."""
    results: dict[int, T] = {}
    waiting = iter(range(len(items)))

    @np.errstate(all="ignore")
    def work() -> None:
        try:
            for index in waiting:
                results[index] = function(items[index])
        finally:
            list(waiting)  # After an error or Ctrl-C, the others find nothing left to do.

    pool = _pool(threads - 1, os.getpid())
    helpers = [pool.submit(work) for _ in range(min(threads, len(items)) - 1)]
    try:
        work()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return [results[index] for index in range(len(items))]


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """One pool for each size. A forked child needs its own, because threads do not survive."""
    return ThreadPoolExecutor(threads, thread_name_prefix="emvb")
