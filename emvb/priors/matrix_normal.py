"""The matrix normal distribution, conjugate to the coefficients of a multivariate regression."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.linalg import diagonal, invert, whiten
from emvb.priors.distribution import Distribution
from emvb.priors.normal import LOG_TWO_PI


@dataclass(frozen=True, eq=False)
class MatrixNormal(Distribution):
    """B (p, d) given Σ has Cov(B_ia, B_jb) = (gram⁻¹)_ij Σ_ab. Compare `ScaledNormal`."""

    mean: Array
    gram: Array

    def flat(self) -> "MatrixNormal":
        return MatrixNormal(self.mean, np.zeros_like(self.gram))

    def updated(self, gram: Array, origin: Array, cross: Array) -> "MatrixNormal":
        """After rows x ~ N(Bᵀ φ, Σ), with Σ φ φᵀ = gram and Σ φ (x − originᵀ φ)ᵀ = cross."""
        total = self.gram + gram
        # Along a direction that no row bears on, the ridge keeps the mean at the origin.
        ridge = 1e-14 * diagonal(total).max(axis=-1)[..., None, None] * np.eye(total.shape[-1])
        pull = self.gram @ (self.mean - origin) + cross
        return MatrixNormal(origin + invert(total + ridge) @ pull, total)

    @cached_property
    def whitened(self) -> tuple[Array, Array]:
        """W with gram⁻¹ = Wᵀ W, and ln |gram|."""
        return whiten(self.gram)

    @property
    def strength(self) -> Array:
        """(..., p) that of each row's marginal distribution, N(mean, Σ / strength)."""
        return 1 / np.square(self.whitened[0]).sum(axis=-2)

    @property
    def mode(self) -> Array:
        return self.mean

    def given(self, parent: Any) -> "_Given":
        """With E[Σ⁻¹] for Σ⁻¹. That leaves KL between two such distributions exact."""
        factor, log_det = parent.whitened
        return _Given(self, factor[:, 0, 0], log_det[:, 0, 0])


class _Given(NamedTuple):
    """A matrix normal whose Σ is known, by W with Σ⁻¹ = Wᵀ W and by ln |Σ|."""

    rows: MatrixNormal
    factor: Array
    log_det: Array

    def gradient(self, value: Array) -> Array:
        return self.rows.gram @ (self.rows.mean - value) @ (self.factor.mT @ self.factor)

    def _distance(self, value: Array) -> Array:
        return (self.gradient(value) * (self.rows.mean - value)).sum(axis=(-2, -1))

    def log_density(self, value: Array) -> Array:
        p, d = value.shape[-2:]
        log_det = d * self.rows.whitened[1] - p * self.log_det
        return (log_det - self._distance(value) - p * d * LOG_TWO_PI) / 2

    def kl(self, prior: "_Given") -> Array:
        (p, d), (root, log_det) = self.rows.mean.shape[-2:], self.rows.whitened
        trace = (root @ prior.rows.gram * root).sum(axis=(-2, -1))
        return (
            d * (trace - p + log_det - prior.rows.whitened[1]) + prior._distance(self.rows.mean)
        ) / 2

    def sample(self, rng: Rng) -> Array:
        noise = self.rows.whitened[0].mT @ rng.standard_normal(self.rows.mean.shape)
        # Σ Wᵀ is a square root of Σ.
        return self.rows.mean + noise @ self.factor @ invert(self.factor.mT @ self.factor)
