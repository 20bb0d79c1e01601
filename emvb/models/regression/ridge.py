"""The best precisions α and β when all the weights share α.

Given λ = α / β the best β has a closed form, so this is a search in λ. The evidence can have
several maxima, so the search is a grid over all of its range, and then finer grids.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.models.regression.basis import Summary

_GRID = np.linspace(0, 1, 129)
_REFINEMENTS = 3


class Pull(NamedTuple):
    """A precision x adds power × ln x − rate × x to F, unless it is `fixed`."""

    power: Array
    rate: Array
    fixed: Array | None


NO_PULL = Pull(np.zeros(()), np.zeros(()), None)


@dataclass(frozen=True, eq=False)
class Ridge:
    """
    Attributes:
        target: The response less its level, in the rows of the `summary`.
        exact_fit: A β that counts as infinite.
        saturated: Whether the basis can always reach that, so that any lesser maximum is preferred.
    """

    summary: Summary
    target: Array
    exact_fit: float
    saturated: bool

    def best(self, alpha: Pull, beta: Pull, spare: int = 0) -> tuple[float, float]:
        """α and β, where the level's posterior uses up `spare` degrees of freedom."""
        left, sizes, _ = self.summary.axes
        along = self.target @ left
        rest, rows = np.sum((self.target - left @ along) ** 2), self.summary.n - spare
        if not len(sizes):
            return np.inf, rows / rest
        count = rows + 2 * (alpha.power + beta.power)

        def profile(logs: Array) -> tuple[Array, Array]:
            """F, up to a constant, and the best β at each ln λ."""
            ratio = np.exp(logs)
            gains = 1 + sizes**2 / ratio[:, None]
            squares = rest + (1 / gains) @ along**2 + 2 * (alpha.rate * ratio + beta.rate)
            noise = count / squares if alpha.fixed is None else alpha.fixed / ratio
            noise = noise if beta.fixed is None else np.full(len(logs), beta.fixed)
            value = count * np.log(noise) - noise * squares - np.log(gains).sum(axis=1)
            return value / 2 + alpha.power * logs, noise

        top = np.maximum(sizes.max() ** 2, (self.target @ self.target) / (alpha.rate or np.inf))
        low, high = np.log([sizes.min() ** 2 * 1e-26, top * 1e8])
        values, noises = profile(logs := low + (high - low) * _GRID)
        if self.saturated and beta.fixed is None:
            is_peak = (np.diff(values, prepend=np.inf) > 0) & (noises < self.exact_fit)
            is_peak[:-1] &= values[:-1] >= values[1:]
            values = np.where(is_peak, values, -np.inf)
        if (best := int(values.argmax())) == len(logs) - 1:
            return np.inf, noises[best]
        for _ in range(_REFINEMENTS):
            low, high = logs[max(best - 1, 0)], logs[min(best + 1, len(logs) - 1)]
            values, noises = profile(logs := low + (high - low) * _GRID)
            best = int(values.argmax())
        return np.exp(logs[best]) * noises[best], min(noises[best], 100 * self.exact_fit)
