"""Exponential families whose cells take few values, so that several columns share one look-up.

A bundle of columns has one code for each combination of its values. Scoring a row then takes one
look-up for each bundle, instead of one product for each column and level.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.families.base import Scores
from emvb.families.exponential import ExponentialFamily
from emvb.kernels.lookup import gather, scatter

#: A bundle's table has at most this many entries, so that it stays in the first-level cache.
_MOST_COMBINATIONS = 512


class Bundles(NamedTuple):
    """`codes` (bundles, rows) for `size` columns each, in base `radix`: the levels, and missing."""

    codes: Array
    radix: int
    size: int


@cache
def _digits(radix: int, size: int) -> Array:
    """(size × radix, radix^size) whether each combination has each digit in each place."""
    places = np.arange(radix**size) // radix ** np.arange(size)[:, None] % radix
    return (places[:, None] == np.arange(radix)[:, None]).reshape(size * radix, -1).astype(float)


@dataclass(frozen=True)
class Enumerable(ExponentialFamily):
    """Cells are 0, 1, ..., `levels` − 1. With too many levels, it works like its parent."""

    @property
    def levels(self) -> int:
        raise NotImplementedError

    @property
    def _bundled(self) -> bool:
        return self.levels <= max(self.terms, 4)

    @property
    def outcomes(self) -> float:
        return np.float64(self.levels) ** len(self.profile.columns)

    @property
    def width(self) -> int:
        return 1 + len(self.profile.columns) // 4 if self._bundled else super().width

    @cached_property
    def _by_level(self) -> Array:
        """(terms + 1, levels) the features of each level, and its ln h."""
        return self.feature_table(np.arange(float(self.levels))[None])

    def encode(self, cells: Array) -> Any:
        if not self._bundled:
            return super().encode(cells)
        (d, rows), radix = cells.shape, self.levels + bool(np.isnan(cells).any())
        room = min(_MOST_COMBINATIONS, rows / 8)
        count = -(-d // max(1, int(np.log(room) / np.log(max(radix, 2)))))
        size = -(-d // count)
        digits = np.zeros((count * size, rows))
        np.fmin(cells, self.levels, out=digits[:d])
        codes = float(radix) ** np.arange(size) @ digits.reshape(count, size, rows)
        codes += radix**size * np.arange(count)[:, None]
        return Bundles(codes.astype(np.uint32), radix, size)

    def potential(self, beliefs: Any) -> Array:
        """(batch, k, columns, levels) each level's score."""
        if not self._bundled:
            return super().potential(beliefs)
        return np.stack(self.natural(beliefs), axis=-1) @ self._by_level[:-1] + self._by_level[-1]

    def score(self, potential: Array, encoded: Any) -> Scores:
        if not self._bundled:
            return super().score(potential, encoded)
        (batch, k, d, levels), (codes, radix, size) = potential.shape, encoded
        each = np.zeros((batch, k, len(codes) * size, radix))
        each[:, :, :d, :levels] = potential
        entries = each.reshape(-1, size * radix)
        entries = entries @ _digits(radix, size) if size > 1 else entries

        def summarise(weights: Array) -> Array:
            sums = scatter(weights.reshape(batch * k, -1), codes, entries.size // (batch * k))
            sums = sums.reshape(entries.shape) @ _digits(radix, size).T if size > 1 else sums
            counts = sums.reshape(each.shape)[:, :, :d, :levels]
            return (counts @ self._by_level[:-1].T).transpose(3, 0, 1, 2)

        return Scores(
            gather(entries.reshape(batch * k, -1), codes).reshape(batch, k, -1), summarise
        )
