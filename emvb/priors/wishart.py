"""The inverse Wishart distribution, conjugate to covariances."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import digamma, gammaln

from emvb.arrays import Array, Rng
from emvb.kernels.linalg import diagonal, invert, outer, whiten
from emvb.priors.distribution import Distribution, Whitened


@dataclass(frozen=True, eq=False)
class InverseWishart(Distribution, Whitened):
    """Density ∝ |Σ|^(−(ν + b + 1)/2) exp(−tr(Ψ Σ⁻¹)/2) over b × b matrices, as in SciPy.

    Attributes:
        degrees_of_freedom: ν, (...). It need not be whole.
        scale: Ψ, (..., b, b).
    """

    degrees_of_freedom: Array
    scale: Array

    def flat(self) -> "InverseWishart":
        power = np.full_like(self.degrees_of_freedom, -self._size - 1)
        return InverseWishart(power, np.zeros_like(self.scale))

    def updated(self, count: Array, scatter: Array) -> "InverseWishart":
        return InverseWishart(self.degrees_of_freedom + count, self.scale + scatter)

    @property
    def _size(self) -> int:
        return self.scale.shape[-1]

    @property
    def _nu(self) -> Array:
        """ν, shaped to broadcast against matrices."""
        return self.degrees_of_freedom[..., None, None]

    @property
    def _halves(self) -> Array:
        """(ν − i)/2 for i < b: the arguments of the multivariate gamma function."""
        return (self.degrees_of_freedom[..., None] - np.arange(self._size)) / 2

    @cached_property
    def _whitened_scale(self) -> tuple[Array, Array]:
        return whiten(self.scale)

    @property
    def mean(self) -> Array:
        excess = self._nu - self._size - 1
        return self.scale / np.where(excess > 0, excess, np.nan)

    @property
    def mode(self) -> Array:
        return self.scale / (self._nu + (self._size + 1))

    @property
    def typical(self) -> Array:
        return self.scale / self._nu

    @property
    def variance(self) -> Array:
        excess, spread = self._nu - self._size, diagonal(self.scale)
        top = (excess + 1) * self.scale**2 + (excess - 1) * outer(spread, spread)
        return top / np.where(excess > 3, excess * (excess - 1) ** 2 * (excess - 3), np.nan)

    @cached_property
    def whitened(self) -> tuple[Array, Array]:
        factor, log_det = self._whitened_scale
        mean_log_det = log_det - digamma(self._halves).sum(axis=-1) - self._size * np.log(2)
        return np.sqrt(self._nu) * factor, mean_log_det

    @cached_property
    def log_normaliser(self) -> Array:
        b, (_, log_det) = self._size, self._whitened_scale
        multigamma = gammaln(self._halves).sum(axis=-1) + b * (b - 1) / 4 * np.log(np.pi)
        return multigamma + self.degrees_of_freedom / 2 * (b * np.log(2) - log_det)

    def _expected_log_density(self, factor: Array, log_det: Array) -> Array:
        trace = (factor @ self.scale * factor).sum(axis=(-2, -1))
        power = self.degrees_of_freedom + self._size + 1
        return -(power * log_det + trace) / 2 - self.log_normaliser

    def log_density(self, value: Array) -> Array:
        return self._expected_log_density(*whiten(value))

    def gradient(self, value: Array) -> Array:
        precision = invert(value)
        return precision @ (self.scale - (self._nu + self._size + 1) * value) @ precision / 2

    def kl(self, prior: "InverseWishart") -> Array:
        own = self._expected_log_density(*self.whitened)
        return own - prior._expected_log_density(*self.whitened)

    def sample(self, rng: Rng) -> Array:
        """Bartlett's construction: Σ = C (Tᵀ T)⁻¹ Cᵀ, where Ψ = C Cᵀ and T is triangular."""
        triangle = np.triu(rng.standard_normal(self.scale.shape), 1)
        index = np.arange(self._size)
        # With ν near its limit, Σ can be so long in one direction that rounding makes it singular.
        floor = 1e-10 if self._size > 1 else 1e-100
        triangle[..., index, index] = np.sqrt(np.maximum(rng.chisquare(2 * self._halves), floor))
        root = np.linalg.cholesky(self.scale) @ np.linalg.inv(triangle)
        return root @ root.mT
