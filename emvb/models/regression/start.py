"""Starts for the precisions. The evidence can have several maxima, so these search widely."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.relevance import select_weights
from emvb.models.regression.basis import Summary

_GRID = np.linspace(0, 1, 129)
#: The price of a weight is known only roughly, so successive starts take these multiples of it.
_MARKUPS = (1.0, 0.5, 2.0)
#: Further maxima are sought if one climb takes no more than about this many operations.
_AFFORDABLE = 1e8
_SHAKES = 12


class Pull(NamedTuple):
    """A precision x adds power × ln x − rate × x to F, unless it is `fixed`."""

    power: Array
    rate: Array
    fixed: Array | None


def shared(
    summary: Summary,
    target: Array,
    spare: int,
    alpha: Pull,
    beta: Pull,
    exact_fit: float,
    saturated: bool,
) -> tuple[float, float]:
    """The best α and β. Given λ = α / β the best β has a closed form, so this is a search in λ.

    Args:
        spare: The degrees of freedom that the level's posterior uses up.
        exact_fit: A β that counts as infinite. A `saturated` basis can always reach it, so there
            any lesser maximum is preferred.
    """
    left, sizes, _ = summary.axes
    along = target @ left
    rest, rows = np.sum((target - left @ along) ** 2), summary.n - spare
    if not len(sizes):
        return np.inf, rows / rest

    def profile(logs: Array) -> tuple[Array, Array]:
        ratio = np.exp(logs)
        gains = 1 + sizes**2 / ratio[:, None]
        count = rows + 2 * (alpha.power + beta.power)
        squares = rest + (1 / gains) @ along**2 + 2 * (alpha.rate * ratio + beta.rate)
        noise = count / squares if alpha.fixed is None else alpha.fixed / ratio
        noise = noise if beta.fixed is None else np.full(len(logs), beta.fixed)
        value = count * np.log(noise) - noise * squares - np.log(gains).sum(axis=1)
        return value / 2 + alpha.power * logs, noise

    top = np.maximum(sizes.max() ** 2, (target @ target) / (alpha.rate or np.inf))
    low, high = np.log([sizes.min() ** 2 * 1e-26, top * 1e8])
    values, noises = profile(logs := low + (high - low) * _GRID)
    if saturated and beta.fixed is None:
        is_peak = (np.diff(values, prepend=np.inf) > 0) & (noises < exact_fit)
        is_peak[:-1] &= values[:-1] >= values[1:]
        values = np.where(is_peak, values, -np.inf)
    if (best := int(values.argmax())) == len(logs) - 1:
        return np.inf, noises[best]
    for _ in range(4):
        low, high = logs[max(best - 1, 0)], logs[min(best + 1, len(logs) - 1)]
        values, noises = profile(logs := low + (high - low) * _GRID[::2])
        best = int(values.argmax())
    return np.exp(logs[best]) * noises[best], min(noises[best], 100 * exact_fit)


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
