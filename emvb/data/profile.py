"""The few facts about training data that default priors and units are built from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from emvb.arrays import Array
from emvb.data.table import Data


@dataclass(frozen=True, eq=False)
class Profile:
    """Each column's name, levels, and weighted mean and variance over its observed cells."""

    columns: tuple[str, ...]
    levels: Mapping[str, tuple[str, ...]]
    mean: Array
    variance: Array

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
        return cls(data.columns, data.levels, origin + shift, second / count - shift**2)

    @classmethod
    def blank(cls, columns: Sequence[str], levels: Mapping[str, tuple[str, ...]]) -> "Profile":
        """Columns without data: whatever is derived from their scale is NaN."""
        unknown = np.full(len(columns), np.nan)
        return cls(tuple(columns), levels, unknown, unknown)

    def select(self, columns: Sequence[str]) -> "Profile":
        """Some columns, by name."""
        index = [self.columns.index(name) for name in columns]
        levels = {name: self.levels[name] for name in columns if name in self.levels}
        return Profile(tuple(columns), levels, self.mean[index], self.variance[index])


def _nearest_to_mean(cells: Array) -> Array:
    """A central observed cell of each column, or NaN for a column with none."""
    cells = cells[:, :64] if not np.isnan(cells[:, :64]).any() else cells
    seen = ~np.isnan(cells)
    mean = np.where(seen, cells, 0).sum(axis=1) / np.maximum(seen.sum(axis=1), 1)
    nearest = np.where(seen, np.abs(cells - mean[:, None]), np.inf).argmin(axis=1)
    return cells[np.arange(len(cells)), nearest]
