"""The best state of a fit so far, for when it is interrupted."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from emvb.arrays import Array
from emvb.inference.states import States

#: The seconds between checkpoints.
INTERVAL = 10.0


@dataclass(eq=False)
class Watch:
    """Keeps the state with the highest objective, among those that have seen the most rows.

    Attributes:
        save: Called with the watch, at intervals.
        best: (states, state, objective, iterations), replaced as one so that it is always whole.
    """

    save: Callable[["Watch"], None] | None = None
    best: tuple[States, Array, float, int] | None = None
    _rank: tuple[float, float] = (0, -np.inf)
    _saved: float = field(default_factory=time.monotonic)

    def offer(self, states: States, state: Array, value: float, iterations: int) -> None:
        """A NaN `value` marks a state that is the best for being the latest."""
        rank = (np.inf, iterations) if np.isnan(value) else (len(states.sweep.data), value)
        if rank >= self._rank and value != -np.inf:
            self._rank, self.best = rank, (states, state[: states.size].copy(), value, iterations)
        if self.save and self.best and time.monotonic() - self._saved > INTERVAL:
            self.save(self)
            self._saved = time.monotonic()
