"""The few facts about training data that default priors and units are built from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from emvb.arrays import Array
from emvb.data.observed import Data
from emvb.data.quantiles import quantiles

STEPS = 64
_LEVELS = np.linspace(0, 1, STEPS + 1)


@dataclass(frozen=True, eq=False)
class Profile:
    """Each column's name, levels, and weighted summaries of its observed cells.

    Attributes:
        quantiles: (columns, `STEPS` + 1), evenly spaced; NaN until `with_quantiles` adds them.
        seen: The share of each column that is not missing.
        n: The number of observations.
        correlation: (columns, columns), if `with_correlation` has added it.
        extras: Any other arrays that a model needs again, and so are saved with a fit.
    """

    columns: tuple[str, ...]
    levels: Mapping[str, tuple[str, ...]]
    mean: Array
    variance: Array
    quantiles: Array
    seen: Array
    n: float
    correlation: Array | None = None
    extras: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, data: Data, transform: Callable[[Array], Array]) -> "Profile":
        """The moments of the transformed cells. A constant column has variance exactly 0."""
        origin = _central_cells(data.glimpse, transform)

        def sums(part: Data) -> Array:
            count, first, second = totals = np.zeros((3, len(origin)))
            for _, raw, weights in part.chunks():
                centred = transform(raw) - origin[:, None]
                if part.missing:
                    holes = np.isnan(centred)
                    centred[holes] = 0
                    count += ~holes @ weights
                else:
                    count += weights.sum()
                first += centred @ weights
                second += np.square(centred, out=centred) @ weights
            return totals

        count, first, second = reduce(np.add, data.map(sums))
        shift = first / count
        unknown = np.full((len(origin), STEPS + 1), np.nan)
        moments = origin + shift, second / count - shift**2
        return cls(data.columns, data.levels, *moments, unknown, count / data.n, data.n)

    def with_quantiles(self, data: Data, transform: Callable[[Array], Array]) -> "Profile":
        """Add the quantiles. Every transform keeps the order of a column's values."""
        raw = quantiles(data, _LEVELS)
        return replace(self, quantiles=transform(raw))

    def with_correlation(self, data: Data, transform: Callable[[Array], Array]) -> "Profile":
        """Add the correlations, shrunk by d / (n + d) so that they are never singular."""
        d, sd = len(self.columns), np.sqrt(np.where(self.variance > 0, self.variance, 1))
        mean = self.mean[:, None]

        def products(part: Data) -> Array:
            total = np.zeros((d, d))
            for _, raw, weights in part.chunks():
                centred = transform(raw) - mean
                centred = np.nan_to_num(centred, copy=False) if part.missing else centred
                total += (centred if part.weights is None else centred * weights) @ centred.T
            return total

        gram = reduce(np.add, data.map(products))
        correlation = (gram + gram.T) / (2 * (self.n + d) * (sd[:, None] * sd))
        correlation.flat[:: d + 1] = 1
        return replace(self, correlation=correlation)

    @classmethod
    def blank(cls, columns: Sequence[str], levels: Mapping[str, tuple[str, ...]]) -> "Profile":
        """Columns without data: whatever is derived from their scale is NaN."""
        unknown = np.full(len(columns), np.nan)
        return cls(
            tuple(columns),
            levels,
            unknown,
            unknown,
            unknown[:, None] + _LEVELS,
            np.ones(len(columns)),
            1,
        )

    def select(self, columns: Sequence[str]) -> "Profile":
        """Some columns, by name."""
        index = [self.columns.index(name) for name in columns]
        levels = {name: self.levels[name] for name in columns if name in self.levels}
        summaries = self.mean[index], self.variance[index], self.quantiles[index], self.seen[index]
        correlation = None if self.correlation is None else self.correlation[np.ix_(index, index)]
        return Profile(tuple(columns), levels, *summaries, self.n, correlation)

    def low(self, share: float) -> Array:
        """The value below which a share of each column lies, and at least ten observations."""
        return self.quantiles[:, self._steps(share)]

    def tightness(self, k: int, share: float) -> Array:
        """For each column, how much of `share` × variance its densest part allows a component.

        Distant clusters or an outlier inflate a column's variance, and a prior of that scale would
        swamp the rows. Half of a Gaussian with 1/k of the rows spans 1.35 of its sds; twice the sd
        that this implies is allowed for. A span of 0 comes from ties, and says nothing.
        """
        steps = self._steps(1 / (2 * k))
        spans = self.quantiles[:, steps:] - self.quantiles[:, :-steps]
        shortest = np.where(spans > 0, spans, np.inf).min(axis=1)
        return np.maximum(np.fmin((2 * shortest / 1.35) ** 2 / (share * self.variance), 1), 1e-24)

    def _steps(self, share: float) -> int:
        return min(math.ceil(STEPS * max(share, 10 / self.n)), STEPS)


def _central_cells(data: Data, transform: Callable[[Array], Array]) -> Array:
    """The median of each column's first observed cells, or 0 for a column with none."""
    if not data.missing:
        top = np.sort(transform(data.cells(slice(64))))
        return top[:, top.shape[1] // 2]
    found = np.full(len(data.columns), np.nan)
    for _, raw, _ in data.chunks():
        ordered = np.sort(transform(raw))
        middle = np.count_nonzero(~np.isnan(ordered), axis=1) // 2
        found = np.where(np.isnan(found), ordered[np.arange(len(found)), middle], found)
        if not np.isnan(found).any():
            return found
    return np.nan_to_num(found)
