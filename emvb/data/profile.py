"""The few facts about training data that default priors and units are built from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from emvb.arrays import Array
from emvb.data.table import Data

STEPS = 64
_LEVELS = np.linspace(0, 1, STEPS + 1)
_SKETCHED = 8192


@dataclass(frozen=True, eq=False)
class Profile:
    """Each column's name, levels, and weighted summaries of its observed cells.

    Attributes:
        quantiles: (columns, `STEPS` + 1), evenly spaced, from a few thousand rows at most.
        n: The number of observations.
    """

    columns: tuple[str, ...]
    levels: Mapping[str, tuple[str, ...]]
    mean: Array
    variance: Array
    quantiles: Array
    n: float

    @classmethod
    def of(cls, data: Data, transform: Callable[[Array], Array]) -> "Profile":
        """Profile the transformed cells in one pass. A constant column has variance exactly 0."""
        origin = np.full(len(data.columns), np.nan)
        count, first, second = np.zeros((3, len(origin)))
        for _, raw, weights in data.chunks():
            cells = transform(raw)
            if np.isnan(origin).any():
                origin = np.where(np.isnan(origin), _nearest_to_mean(cells), origin)
            centred = cells - origin[:, None]
            if data.missing:
                holes = np.isnan(centred)
                centred[holes] = 0
                count += ~holes @ weights
            else:
                count += weights.sum()
            first += centred @ weights
            second += np.square(centred, out=centred) @ weights
        shift = first / count
        some = slice(None, None, -(-len(data) // _SKETCHED))
        quantiles = _quantiles(
            transform(data.cells(some)),
            data.weights if data.weights is None else data.weights[some],
        )
        moments = origin + shift, second / count - shift**2
        return cls(data.columns, data.levels, *moments, quantiles, data.n)

    @classmethod
    def blank(cls, columns: Sequence[str], levels: Mapping[str, tuple[str, ...]]) -> "Profile":
        """Columns without data: whatever is derived from their scale is NaN."""
        unknown = np.full(len(columns), np.nan)
        return cls(tuple(columns), levels, unknown, unknown, unknown[:, None] + _LEVELS, 1)

    def select(self, columns: Sequence[str]) -> "Profile":
        """Some columns, by name."""
        index = [self.columns.index(name) for name in columns]
        levels = {name: self.levels[name] for name in columns if name in self.levels}
        summaries = self.mean[index], self.variance[index], self.quantiles[index]
        return Profile(tuple(columns), levels, *summaries, self.n)

    def shortest_span(self, share: float) -> Array:
        """The least width that holds a share of each column, and at least ten observations."""
        steps = min(math.ceil(STEPS * max(share, 10 / self.n)), STEPS)
        return (self.quantiles[:, steps:] - self.quantiles[:, :-steps]).min(axis=1)


def _quantiles(cells: Array, weights: Array | None) -> Array:
    """Values that occur in the data, so that a weight and a repeated row give the same ones."""
    if weights is None:
        ordered = np.sort(cells, axis=1)
        ranks = np.ceil((~np.isnan(ordered)).sum(axis=1)[:, None] * _LEVELS).astype(int) - 1
        return np.take_along_axis(ordered, np.maximum(ranks, 0), axis=1)
    found = np.full((len(cells), len(_LEVELS)), np.nan)
    for quantiles, column in zip(found, cells, strict=True):
        if (seen := ~np.isnan(column) & (weights > 0)).any():
            own = weights[seen]
            quantiles[:] = np.quantile(column[seen], _LEVELS, weights=own, method="inverted_cdf")
    return found


def _nearest_to_mean(cells: Array) -> Array:
    """A central observed cell of each column, or NaN for a column with none."""
    cells = cells[:, :64] if not np.isnan(cells[:, :64]).any() else cells
    seen = ~np.isnan(cells)
    mean = np.where(seen, cells, 0).sum(axis=1) / np.maximum(seen.sum(axis=1), 1)
    nearest = np.where(seen, np.abs(cells - mean[:, None]), np.inf).argmin(axis=1)
    return cells[np.arange(len(cells)), nearest]
