"""Timing that keeps compilation apart from the work itself."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from numba.core import event

_COMPILING = "numba:compiler_lock"


class Stopwatch(ExitStack):
    """After its `with` block: the seconds spent `compiling` or loading code, and `running`."""

    def __enter__(self) -> Self:
        self.compiling = self.running = 0.0
        self._start = time.perf_counter()
        self.enter_context(event.install_timer(_COMPILING, self._record))
        return self

    def _record(self, seconds: float) -> None:
        self.compiling = seconds

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self.running = max(time.perf_counter() - self._start - self.compiling, 0.0)


@contextmanager
def compiling() -> Iterator[None]:
    """Count a block as compilation, like Numba's own: importing PyMC, or building its graphs."""
    with event.trigger_event(_COMPILING):
        yield
