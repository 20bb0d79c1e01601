"""Guessing where EM is heading. A guess may be wild: the loop keeps it only if F rises."""

import numpy as np

from emvb.arrays import Array
from emvb.inference.states import States

#: Anderson's guess uses the steps of this many rounds, two steps to a round.
_ROUNDS = 4


class Extrapolator:
    """Two guesses that fail in different places, for each of a batch of runs.

    SQUAREM (Varadhan and Roland, 2008) extends the last two steps, and goes forward even where the
    steps grow, as on leaving a saddle. Anderson's (1965) method solves a linear model of the last
    several, and so follows many slow directions at once, but only near the end. A run takes
    Anderson's until it fails, and then SQUAREM's for a while.

    Attributes:
        horizon: 1 / (1 − rate) for the slowest direction that each run has lately shown.
    """

    def __init__(self, states: States, size: int) -> None:
        self.states = states
        self.horizon, self._reach = np.ones(size), np.full(size, 4.0)
        self._wait, self._setbacks = np.full(size, 2), np.zeros(size, dtype=int)
        self._rounds, self._length = np.zeros(size, dtype=int), np.empty(0)
        self._results = np.zeros((size, 2 * _ROUNDS, states.size))
        self._steps = np.zeros((size, 2 * _ROUNDS, states.position_size))

    def guess(self, runs: Array, x0: Array, x1: Array, x2: Array) -> Array:
        """A state beyond x2, given that each of x0, x1 and x2 is an EM step from the last."""
        memory = x2[:, self.states.size :]
        x0, x1, x2 = (x[:, : self.states.size] for x in (x0, x1, x2))
        p0, p1, p2 = self.states.position(np.concatenate([x0, x1, x2])).reshape(3, len(runs), -1)
        first, second = p1 - p0, p2 - p1
        slot = self._rounds[runs] % _ROUNDS * 2
        self._results[runs, slot], self._results[runs, slot + 1] = x1, x2
        self._steps[runs, slot], self._steps[runs, slot + 1] = first, second
        self._rounds[runs] += 1

        wanted = np.fmax(_norm(first) / _norm(second - first), 1)
        self._length = np.minimum(wanted, self._reach[runs])
        step = self._length[:, None]
        jump = x0 + 2 * step * (x1 - x0) + step**2 * (x2 - 2 * x1 + x0)
        if (ready := self._wait[runs] == 0).any():
            move = self._anderson(runs[ready], x2[ready], second[ready])
            distance = _norm(self.states.position(x2[ready] + move) - p2[ready])
            needed = np.fmax(distance / _norm(second[ready]), 1)
            wanted[ready] = np.maximum(wanted[ready], needed)
            self._length[ready] = np.minimum(needed, 4 * self._reach[runs[ready]])
            jump[ready] = x2[ready] + move * (self._length[ready] / needed)[:, None]
        self.horizon[runs] = np.maximum(np.minimum(wanted, 1e6), self.horizon[runs] / 2)
        return np.concatenate([self.states.short_of_edges(jump, x2), memory], axis=1)

    def _anderson(self, runs: Array, latest: Array, step: Array) -> Array:
        """The mix of recent results whose steps most nearly cancel, relative to the latest."""
        written = np.arange(2 * _ROUNDS) < 2 * self._rounds[runs, None]
        changes = (step[:, None] - self._steps[runs]) * written[..., None]
        sizes = np.where(changes.any(axis=2), _norm(changes), 1.0)[..., None]
        changes = _finite(changes / sizes)
        gram = changes @ changes.mT + 1e-10 * np.eye(changes.shape[1])
        mix = np.linalg.solve(gram, changes @ _finite(step)[..., None]) / sizes
        return (mix.mT @ (self._results[runs] - latest[:, None]))[:, 0]

    def learn(self, runs: Array, better: Array) -> None:
        """Take note of which of the last guesses were kept."""
        reach, anderson = self._reach[runs], self._wait[runs] == 0
        shrunk = np.where(anderson, reach, np.maximum(self._length / 4, 1))
        self._reach[runs] = np.where(better, np.maximum(reach, 4 * self._length), shrunk)
        tried, waiting = runs[anderson], runs[~anderson]
        self._setbacks[tried] = np.where(better[anderson], 0, self._setbacks[tried] + 1)
        self._wait[tried] = np.minimum(2 * self._setbacks[tried], 8)
        self._wait[waiting] -= 1


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0.0)


def _norm(vectors: Array) -> Array:
    return np.sqrt(np.vecdot(vectors, vectors))
