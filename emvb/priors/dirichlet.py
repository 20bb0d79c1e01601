"""Distributions over probabilities."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import digamma, gammaln, softmax, xlogy

from emvb.arrays import Array, Rng
from emvb.priors.distribution import Distribution


@dataclass(frozen=True, eq=False)
class Dirichlet(Distribution):
    """Independent Dirichlet distributions along the last axis."""

    concentration: Array

    def flat(self) -> "Dirichlet":
        return self.map(np.ones_like)

    def updated(self, counts: Array) -> "Dirichlet":
        return Dirichlet(self.concentration + counts)

    @property
    def _total(self) -> Array:
        return self.concentration.sum(axis=-1, keepdims=True)

    @property
    def mean(self) -> Array:
        return self.concentration / self._total

    @property
    def mode(self) -> Array:
        excess = self.concentration - 1
        return excess / excess.sum(axis=-1, keepdims=True)

    @property
    def has_mode(self) -> bool:
        return bool((self.concentration >= 1).all())

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self.mean) / (self._total + 1)

    @cached_property
    def mean_log(self) -> Array:
        return digamma(self.concentration) - digamma(self._total)

    @cached_property
    def log_normaliser(self) -> Array:
        return gammaln(self.concentration).sum(axis=-1) - gammaln(self._total[..., 0])

    def log_density(self, value: Array) -> Array:
        return xlogy(self.concentration - 1, value).sum(axis=-1) - self.log_normaliser

    def gradient(self, value: Array) -> Array:
        return (self.concentration - 1) / value

    def kl(self, prior: "Dirichlet") -> Array:
        cross = ((self.concentration - prior.concentration) * self.mean_log).sum(axis=-1)
        return cross - self.log_normaliser + prior.log_normaliser

    def sample(self, rng: Rng) -> Array:
        # Gamma(a) = Gamma(a + 1) U^(1/a), in logs because a sparse prior's draws underflow.
        a = self.concentration
        logs = np.log(rng.gamma(a + 1)) - rng.exponential(size=a.shape) / a
        return np.maximum(softmax(logs, axis=-1), np.finfo(float).tiny)


@dataclass(frozen=True, eq=False)
class Beta(Dirichlet):
    """A Dirichlet over (p, 1 − p), seen as a distribution of p."""

    def updated(self, counts: Array) -> "Beta":
        return Beta(self.concentration + counts)

    @property
    def _pair(self) -> Dirichlet:
        return Dirichlet(self.concentration)

    @property
    def mean(self) -> Array:
        return self._pair.mean[..., 0]

    @property
    def mode(self) -> Array:
        return self._pair.mode[..., 0]

    @property
    def variance(self) -> Array:
        return self._pair.variance[..., 0]

    @property
    def mean_log(self) -> Array:
        return self._pair.mean_log[..., 0]

    @property
    def mean_log_complement(self) -> Array:
        return self._pair.mean_log[..., 1]

    def log_density(self, value: Array) -> Array:
        return self._pair.log_density(np.stack([value, 1 - value], axis=-1))

    def gradient(self, value: Array) -> Array:
        excess = self.concentration - 1
        return excess[..., 0] / value - excess[..., 1] / (1 - value)

    def kl(self, prior: Dirichlet) -> Array:
        return self._pair.kl(prior)

    def sample(self, rng: Rng) -> Array:
        return self._pair.sample(rng)[..., 0]
