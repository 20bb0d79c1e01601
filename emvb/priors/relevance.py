"""Automatic relevance determination for the columns of a matrix, with the precisions summed out.

    W_jc | α_c ~ N(0, unit_j / α_c),    α_c ~ Gamma(shape, rate)

The best q(α) is a function of E Σ_j W_jc² / unit_j, so it need not be stored. Put into the bound,
it leaves each column's Student-t density, taken at that expectation. For a point, that is the exact
marginal prior, which has no funnel for ADVI and NUTS to fall into.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from emvb.arrays import Array, Rng
from emvb.priors.gamma import Gamma
from emvb.priors.hierarchical import Child
from emvb.priors.normal import LOG_TWO_PI, Normal


@dataclass(frozen=True, eq=False)
class NormalRows(Normal):
    """VB's posterior: independent rows, with means (batch, d, k) and a full precision each."""

    def kl(self, prior: Any) -> Array:
        entropy = (self.mean.shape[-1] * (1 + LOG_TWO_PI) - self._whitened[1]) / 2
        return -prior.log_marginal(self).sum(axis=1) - entropy.sum(axis=1)


@dataclass(frozen=True, eq=False)
class Relevance(Child):
    """
    Attributes:
        mean: (d, k) zeros.
        unit: (d, 1).
        shape, rate: (k,).
    """

    unit: Array
    shape: Array
    rate: Array

    def given(self, parent: Any) -> Any:
        return self

    def map(self, function: Any) -> Self:
        return replace(self, **{name: function(array) for name, array in self.arrays.items()})

    def template(self) -> NormalRows:
        return NormalRows(*super().template().arrays.values())

    def _posterior(self, squares: Array) -> Gamma:
        total = (squares / self.unit).sum(axis=-2)
        return Gamma(self.shape, self.rate).updated(np.array(self.mean.shape[-2] / 2), total / 2)

    def precisions(self, belief: Any) -> Array:
        """(batch, k) E[α], given a point or a posterior for the matrix."""
        return self._posterior(belief.mean**2 + belief.variance).mean

    def _log_marginal(self, squares: Array) -> Array:
        ratio = (
            self._posterior(squares).log_normaliser - Gamma(self.shape, self.rate).log_normaliser
        )
        return ratio - (LOG_TWO_PI + np.log(self.unit)).sum(axis=-2) / 2

    def log_marginal(self, belief: Normal) -> Array:
        """(batch, k) ln ∫ exp E ln p(W | α) p(α) dα."""
        return self._log_marginal(belief.mean**2 + belief.variance)

    def log_density(self, value: Array) -> Array:
        return self._log_marginal(value**2)

    def sample(self, rng: Rng) -> Array:
        precisions = Gamma(self.shape, self.rate).sample(rng)[..., None, :]
        return rng.standard_normal(self.mean.shape) * np.sqrt(self.unit / precisions)
