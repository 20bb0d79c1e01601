"""Which rows of a mixed model are independent given θ."""

from dataclasses import dataclass, fields, replace

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.data.groups import group_column, is_nested
from emvb.data.partitioned import concatenate
from emvb.layouts import Groups, edges_of
from emvb.protocols import Fold, Span


@dataclass(frozen=True, eq=False, kw_only=True)
class Crossing(Data):
    """Held-out groups that share effects with the training rows, coded as if they shared none.

    Attributes:
        whole: These rows with their true codes, and then those of `train`.
    """

    train: Data
    whole: Data


@dataclass(frozen=True)
class Clusters(Groups):
    """The groups of `Data.lengths` if all others nest in them, and otherwise one unit of all rows.

    Attributes:
        groupings: The name of every grouping.
    """

    groupings: tuple[str, ...] = ()

    def _positions(self, data: Data) -> list[int]:
        return [data.columns.index(group_column(name, data.columns)) for name in self.groupings]

    def is_crossed(self, data: Data) -> bool:
        if len(self.groupings) == 1:
            return False
        units = _units(data)
        return not all(
            is_nested(data.values[:, j].astype(np.intp), units) for j in self._positions(data)
        )

    def edges(self, data: Data) -> Array:
        return np.array([0, len(data)]) if self.is_crossed(data) else edges_of(data)

    def spans(self, data: Data, rows: int) -> list[Span]:
        return super().spans(replace(data, lengths=np.diff(self.edges(data))), rows)

    def folds(self, data: Data, count: int, rng: Rng) -> list[Fold]:
        """Whole groups."""
        folds = super().folds(data, count, rng)
        if not self.is_crossed(data):
            return folds
        return [fold._replace(scored=self._crossing(fold)) for fold in folds]

    def _crossing(self, fold: Fold) -> Crossing:
        apart = self._apart(fold.scored)
        own = {each.name: getattr(apart, each.name) for each in fields(apart)}
        return Crossing(**own, train=fold.train, whole=concatenate([fold.scored, fold.train]))

    def _apart(self, data: Data) -> Data:
        values, units = data.values.copy(), _units(data)
        for j in self._positions(data):
            pairs = units * (values[:, j].max() + 1) + values[:, j]
            values[:, j] = np.unique(pairs, return_inverse=True)[1]
        return replace(data, values=values)


def _units(data: Data) -> Array:
    lengths = np.diff(edges_of(data))
    return np.arange(len(lengths)).repeat(lengths)
