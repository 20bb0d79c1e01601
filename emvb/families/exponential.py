"""Exponential families with independent columns, where both halves of an E-step are products.

    ln p(x | θ) = Σ_columns [ Σ_j η_j(θ) T_j(x) + ln h(x) ]

The log normaliser is the coefficient of a feature that is 1, so EM and VB differ only in whether
the coefficients are values or expectations. A missing cell has all its features zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.data import Data
from emvb.families.base import Family, Scores
from emvb.families.integrals import Collapse, additive_term
from emvb.priors import Beliefs


@dataclass(frozen=True)
class ExponentialFamily(Family):
    """Statistics are (terms, batch, k, columns): the weighted sum of each feature."""

    @property
    def terms(self) -> int:
        """The number of features for each column."""
        return 2

    def features(self, cells: Array) -> Sequence[Array | float]:
        """T_j(x) for each term."""
        raise NotImplementedError

    def log_base(self, cells: Array) -> Array:
        """ln h(x), in pieces that sum over the first axis."""
        return np.zeros((1, cells.shape[1]))

    def natural(self, beliefs: Beliefs) -> Sequence[Array]:
        """E η_j for each term, (batch, k, columns)."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        return self.terms * len(self.profile.columns) + 1

    def conjugate(self, data: Data) -> set[str]:
        return set(self.blocks)

    def count_totals(self, data: Data) -> Array | None:
        if not self.domain.discrete:
            return None
        size = self.terms * len(data.columns) + 1
        gram, totals = np.zeros((size, size)), np.zeros(size)
        for _, cells, weights in data.chunks():
            features = np.vstack([np.ones(len(weights)), self.feature_table(cells)[:-1]])
            gram, totals = gram + features @ features.T, totals + features @ weights
        # A statistic that is linear in earlier ones, such as failures in successes, adds no states.
        pivots = np.abs(np.linalg.qr(gram + 0.0, mode="r").diagonal())
        return totals[pivots > 1e-12 * np.linalg.norm(gram, axis=0)]

    def encode(self, cells: Array) -> Any:
        return self.feature_table(cells)

    def feature_table(self, cells: Array) -> Array:
        """(terms × columns + 1, rows): the features, term by term, and then ln h."""
        encoded = np.empty((self.terms * len(cells) + 1, cells.shape[1]))
        features = encoded[:-1].reshape(self.terms, *cells.shape)
        for slot, feature in zip(features, self.features(cells), strict=True):
            slot[...] = feature
        np.copyto(features, 0, where=np.isnan(cells))
        encoded[-1] = np.nansum(self.log_base(cells), axis=0)
        return encoded

    def potential(self, beliefs: Beliefs) -> Array:
        natural = self.natural(beliefs)
        return np.concatenate([*natural, np.ones((*natural[0].shape[:2], 1))], axis=-1)

    def score(self, potential: Array, encoded: Array) -> Scores:
        lead = potential.shape[:2]
        table = potential.reshape(-1, len(encoded)) @ encoded

        def summarise(weights: Array) -> Array:
            sums = weights.reshape(table.shape) @ encoded[:-1].T
            return sums.reshape(*lead, self.terms, -1).transpose(2, 0, 1, 3)

        return Scores(table.reshape(*lead, -1), summarise)

    def predictive(self, beliefs: Beliefs, cells: Array) -> Array | None:
        """p(x | data) = h(x) Z(posterior updated by x) / Z(posterior), for a conjugate family."""
        (name, *others), encoded = self.blocks, self.feature_table(cells)
        if others or not hasattr(posterior := beliefs[name], "log_normaliser"):
            return None
        features = self.row_statistics(encoded)
        ratios = self.observe(posterior, features).log_normaliser - posterior.log_normaliser
        return ratios.reshape(*ratios.shape[:2], -1).sum(axis=2).T[None] + encoded[-1]

    def row_statistics(self, encoded: Array) -> Array:
        """(terms, rows, 1, columns) a batch of statistics, each from one row alone."""
        return encoded[:-1].T.reshape(encoded.shape[1], 1, self.terms, -1).transpose(2, 0, 1, 3)

    def integrate(self, cells: Array) -> Collapse:
        ((name, block),), encoded = self.blocks.items(), self.feature_table(cells)
        increments = self.observe(block.prior.map(np.zeros_like), self.row_statistics(encoded))
        return Collapse(encoded[-1][:, None], [additive_term(name, block.prior, increments)])

    def observe(self, distribution: Any, statistics: Array) -> Any:
        """The conjugate update of a family with a single block."""
        raise NotImplementedError

    def conditional(self, name: str, statistics: Array, beliefs: Beliefs) -> Any:
        return self.observe(self.blocks[name].base, statistics)
