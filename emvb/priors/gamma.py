"""The gamma distribution, conjugate to rates and precisions, and its inverse, to variances."""

from dataclasses import dataclass

import numpy as np
from scipy.special import digamma, gammaln, xlogy

from emvb.arrays import Array, Rng
from emvb.priors.distribution import Distribution


@dataclass(frozen=True, eq=False)
class Gamma(Distribution):
    """Independent gamma distributions, with density ∝ x^(shape − 1) exp(−rate x)."""

    shape: Array
    rate: Array

    def flat(self) -> "Gamma":
        return Gamma(np.ones_like(self.shape), np.zeros_like(self.rate))

    def updated(self, events: Array, exposure: Array) -> "Gamma":
        return Gamma(self.shape + events, self.rate + exposure)

    @property
    def mean(self) -> Array:
        return self.shape / self.rate

    @property
    def mode(self) -> Array:
        return (self.shape - 1) / self.rate

    @property
    def has_mode(self) -> bool:
        return bool((self.shape >= 1).all())

    @property
    def variance(self) -> Array:
        return self.shape / self.rate**2

    @property
    def mean_log(self) -> Array:
        return digamma(self.shape) - np.log(self.rate)

    @property
    def log_normaliser(self) -> Array:
        return gammaln(self.shape) - self.shape * np.log(self.rate)

    def log_density(self, value: Array) -> Array:
        return xlogy(self.shape - 1, value) - self.rate * value - self.log_normaliser

    def gradient(self, value: Array) -> Array:
        return (self.shape - 1) / value - self.rate

    def kl(self, prior: "Gamma") -> Array:
        cross = (self.shape - prior.shape) * self.mean_log - (self.rate - prior.rate) * self.mean
        return cross - self.log_normaliser + prior.log_normaliser

    def sample(self, rng: Rng) -> Array:
        return np.maximum(rng.gamma(self.shape) / self.rate, np.finfo(float).tiny)


@dataclass(frozen=True, eq=False)
class InverseGamma(Distribution):
    """Independent variances, with density ∝ x^(−shape − 1) exp(−scale / x)."""

    shape: Array
    scale: Array

    def flat(self) -> "InverseGamma":
        return InverseGamma(-np.ones_like(self.shape), np.zeros_like(self.scale))

    def updated(self, count: Array, squares: Array) -> "InverseGamma":
        """After `count` Gaussian residuals with this sum of squares."""
        shape, scale = np.broadcast_arrays(self.shape + count / 2, self.scale + squares / 2)
        return InverseGamma(shape, scale)

    @property
    def _precision(self) -> Gamma:
        return Gamma(self.shape, self.scale)

    @property
    def mean(self) -> Array:
        return self.scale / np.where(self.shape > 1, self.shape - 1, np.nan)

    @property
    def mode(self) -> Array:
        return self.scale / (self.shape + 1)

    @property
    def typical(self) -> Array:
        return self.scale / self.shape

    @property
    def variance(self) -> Array:
        return self.mean**2 / np.where(self.shape > 2, self.shape - 2, np.nan)

    @property
    def mean_inverse(self) -> Array:
        return self._precision.mean

    @property
    def mean_log(self) -> Array:
        return -self._precision.mean_log

    def log_density(self, value: Array) -> Array:
        return self._precision.log_density(1 / value) - 2 * np.log(value)

    def gradient(self, value: Array) -> Array:
        return (self.scale / value - self.shape - 1) / value

    def kl(self, prior: "InverseGamma") -> Array:
        return self._precision.kl(prior._precision)

    def sample(self, rng: Rng) -> Array:
        return 1 / self._precision.sample(rng)
