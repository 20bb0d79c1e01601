"""Families with independent columns and no sufficient statistic short of the values themselves."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.families.base import Family, Scores
from emvb.kernels.lookup import gather, scatter


class Distinct(NamedTuple):
    """A shard's distinct values, column by column, and each cell's index among them, plus 1."""

    values: Array
    columns: Array
    codes: Array


@dataclass(frozen=True)
class Histogram:
    """The weight (batch, k, entries) that each component gives to each (value, column) entry."""

    values: Array
    columns: Array
    weights: Array
    d: int

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(
            np.concatenate([self.values, other.values]),
            np.concatenate([self.columns, other.columns]),
            np.concatenate([self.weights, other.weights], axis=-1),
            self.d,
        )

    def total(self, terms: Array | float) -> Array:
        """(batch, k, d) the weighted sum of a term for each entry. No weight means no term."""
        weighted = np.where(self.weights > 0, self.weights * terms, 0.0)
        sums = scatter(
            weighted.reshape(-1, len(self.values)), self.columns[None].astype(np.uint32), self.d
        )
        return sums.reshape(*weighted.shape[:2], self.d)


@dataclass(frozen=True)
class Tabulated(Family):
    """The density is computed once for each distinct value. Statistics are a `Histogram`."""

    def entry_scores(self, potential: Any, values: Array, columns: Array) -> Array:
        """(batch, k, entries) E ln p(value | component) for values from the given columns."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        return 3 * len(self.profile.columns)

    def encode(self, cells: Array) -> Distinct:
        codes, found, count = np.zeros(cells.shape, np.uint32), [], 1
        for column, seen in enumerate(~np.isnan(cells)):
            values, index = np.unique(cells[column, seen], return_inverse=True)
            codes[column, seen], count = count + index, count + len(values)
            found.append(values)
        columns = np.repeat(np.arange(len(cells)), [len(values) for values in found])
        return Distinct(np.concatenate(found), columns, codes)

    def score(self, potential: Any, encoded: Distinct) -> Scores:
        values, columns, codes = encoded
        scores = self.entry_scores(potential, values, columns)
        batch, k, size = scores.shape
        # A missing cell has code 0, and scores 0.
        entries = np.zeros((batch * k, size + 1))
        entries[:, 1:] = scores.reshape(batch * k, size)

        def summarise(weights: Array) -> Histogram:
            sums = scatter(weights.reshape(batch * k, -1), codes, size + 1)[:, 1:]
            return Histogram(values, columns, sums.reshape(scores.shape), len(codes))

        table = gather(entries, codes)
        return Scores(table.reshape(batch, k, -1), summarise)
