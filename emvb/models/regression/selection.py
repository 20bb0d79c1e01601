"""Which weights to use, when each has its own precision. The evidence has many maxima."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.relevance import select_weights
from emvb.models.regression.basis import Summary

#: The price of a weight is known only roughly, so successive starts take these multiples of it.
_MARKUPS = (1.0, 0.5, 2.0)
#: Further maxima are sought if one climb takes no more than about this many operations.
_AFFORDABLE = 1e8
_SHAKES = 12


class Selection(NamedTuple):
    """λ = α / β for each weight, β, and the objective, which is −∞ for an exact fit."""

    ratios: Array
    noise: float
    value: float


@dataclass(frozen=True, eq=False)
class Selector:
    """Chooses which weights to use. `noise` is β, or NaN if it is learned."""

    gram: Array
    n: float
    noise: float

    @classmethod
    def of(cls, summary: Summary, target: Array, noise: float | Array) -> "Selector":
        gram = np.empty((len(summary.gram) + 1,) * 2)
        gram[:-1, :-1], gram[-1, -1] = summary.gram, target @ target
        gram[-1, :-1] = gram[:-1, -1] = target @ summary.features
        return cls(gram, summary.n, float(noise))

    def climb(self, ratios: Array, price: float = 0.0, steps: int | None = None) -> Selection:
        steps = 1000 + 20 * len(ratios) if steps is None else steps
        return Selection(*select_weights(self.gram, ratios, self.n, self.noise, price, steps))

    def _search(self, price: float, ridge: float | None, rng: Rng) -> list[Selection]:
        """Climb from no weights and from all of them and, if those differ, shake the better."""
        saturated = ridge is not None
        squares = self.gram.diagonal()[:-1]
        p, one_row = len(squares), np.where(squares > 0, squares / self.n, np.inf)
        found = [self.climb(np.full(p, np.inf), price)]
        if found[0].value == -np.inf and not saturated:
            return found
        if p**3 < _AFFORDABLE:
            found.append(self.climb(one_row, price))
            if abs(found[0].value - found[1].value) < 1e-6 and not saturated:
                return found
            if ridge is not None:
                # Wide kernels help only together, with large weights, which no single step finds.
                # A climb from there can drown in rounding, so the start is a candidate too.
                ratios = np.where(squares > 0, ridge, np.inf)
                found += [self.climb(ratios, price), self.climb(ratios, price, steps=0)]
        for _ in range(_SHAKES):
            best = max(found, key=lambda each: each.value)
            used = int(np.count_nonzero(best.ratios < np.inf))
            if best.value == -np.inf or 10 * _SHAKES * p * used**2 > _AFFORDABLE:
                break
            ratios = np.where(rng.random(p) < 0.3, np.inf, best.ratios)
            ratios = np.where(rng.random(p) < max(2 * used, 10) / p, one_row, ratios)
            found.append(self.climb(ratios, price))
        return found

    def starts(
        self, count: int, price: float, ridge: float | None, rng: Rng
    ) -> tuple[Array, Array]:
        """α (count, p) and β (count,).

        Args:
            price: What a prior in effect charges for each weight.
            ridge: Given only for a saturated basis, the best λ for all the weights to share.
        """
        chosen = []
        for member in range(count):
            found = self._search(price * _MARKUPS[member % len(_MARKUPS)], ridge, rng)
            chosen.append(max(found, key=lambda each: each.value))
        ratios, noise, _ = map(np.array, zip(*chosen, strict=True))
        return ratios * noise[:, None], noise
