"""Several sequential computations that take turns, so that their questions are answered in batches.

A sampler asks for one gradient at a time, but the core finds four about as quickly as one. Each
job runs as a greenlet until it asks; when all have asked, one call answers them. Nothing runs
concurrently, so the results are reproducible.
"""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any

from greenlet import getcurrent, greenlet


def ask(question: Any) -> Any:
    """From inside a job: wait for the others, and return the answer."""
    scheduler = getcurrent().parent
    assert scheduler is not None, "only a job of `together` can ask"
    return scheduler.switch(question)


def together[T](jobs: Sequence[Callable[[], T]], answer: Callable[[list], Sequence]) -> list[T]:
    """The jobs' results. `answer` takes the questions of those that have not yet ended."""
    runs = [greenlet(job) for job in jobs]
    for run in runs:
        run.gr_context = copy_context()  # It holds NumPy's error settings.
    said = [run.switch() for run in runs]
    while waiting := [index for index, run in enumerate(runs) if not run.dead]:
        for index, reply in zip(waiting, answer([said[i] for i in waiting]), strict=True):
            said[index] = runs[index].switch(reply)
    return said
