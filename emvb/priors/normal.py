"""Gaussian distributions over means.

A mean is (..., d). Its precision is (..., groups, b, b), block diagonal like the covariance that
it goes with.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.linalg import diagonal, whiten
from emvb.priors.distribution import Distribution
from emvb.priors.supports import Elementwise

LOG_TWO_PI = float(np.log(2 * np.pi))


def grouped(vectors: Array, b: int) -> Array:
    """(..., d) as (..., groups, b)."""
    return vectors.reshape(*vectors.shape[:-1], -1, b)


def times(blocks: Array, vectors: Array) -> Array:
    """Block-diagonal matrices (..., groups, b, b) times vectors (..., d)."""
    product = (blocks @ grouped(vectors, blocks.shape[-1])[..., None])[..., 0]
    return product.reshape(*product.shape[:-2], -1)


@dataclass(frozen=True, eq=False)
class Normal(Distribution):
    """N(mean, precision⁻¹): a prior on a mean that is independent of the covariance."""

    mean: Array
    precision: Array

    def flat(self) -> "Normal":
        return Normal(self.mean, np.zeros_like(self.precision))

    def updated(self, mass: Array, origin: Array, first: Array, noise: Array) -> "Normal":
        """After rows of precision `noise`, with Σ w = mass and Σ w (x − origin) = first."""
        precision = self.precision + mass[..., None, None, None] * noise
        pull = times(self.precision, self.mean - origin) + times(noise, first)
        return Normal(origin + times(Normal(origin, precision).covariance, pull), precision)

    @cached_property
    def _whitened(self) -> tuple[Array, Array]:
        factor, log_det = whiten(self.precision)
        groups = self.mean.shape[-1] // factor.shape[-1]
        # A spherical precision stores one block for all its groups.
        return factor, log_det.mean(axis=-1) * groups

    @cached_property
    def covariance(self) -> Array:
        factor, _ = self._whitened
        b = factor.shape[-1]
        return np.broadcast_to(factor.mT @ factor, (*grouped(self.mean, b).shape, b))

    @property
    def mode(self) -> Array:
        return self.mean

    @property
    def variance(self) -> Array:
        return diagonal(self.covariance).reshape(self.mean.shape)

    def spread(self, precision: Array) -> Array:
        """E (μ − mean)ᵀ precision (μ − mean)."""
        return (precision * self.covariance).sum(axis=(-3, -2, -1))

    def log_density(self, value: Array) -> Array:
        distance = -(self.gradient(value) * (value - self.mean)).sum(axis=-1)
        return (self._whitened[1] - distance - value.shape[-1] * LOG_TWO_PI) / 2

    def gradient(self, value: Array) -> Array:
        return times(self.precision, self.mean - value)

    def kl(self, prior: "Normal") -> Array:
        entropy = (self.mean.shape[-1] * (1 + LOG_TWO_PI) - self._whitened[1]) / 2
        return self.spread(prior.precision) / 2 - prior.log_density(self.mean) - entropy

    def sample(self, rng: Rng) -> Array:
        return self.mean + times(self._whitened[0].mT, rng.standard_normal(self.mean.shape))


@dataclass(frozen=True, eq=False)
class ScaledNormal(Distribution):
    """μ | Σ ~ N(mean, Σ / strength): with an inverse Wishart on Σ, the conjugate prior."""

    mean: Array
    strength: Array

    def flat(self) -> "ScaledNormal":
        return ScaledNormal(self.mean, np.zeros_like(self.strength))

    def updated(self, mass: Array, origin: Array, first: Array, noise: Array) -> "ScaledNormal":
        strength = self.strength + mass
        pull = self.strength[..., None] * (self.mean - origin) + first
        return ScaledNormal(origin + pull / strength[..., None], strength)

    def given(self, parent: Any) -> Normal:
        """With E[Σ⁻¹] for Σ⁻¹. That leaves KL between two such distributions exact."""
        return Normal(self.mean, self.strength[..., None, None, None] * parent.precision)

    @property
    def mode(self) -> Array:
        return self.mean

    def spread(self, precision: Array) -> Array:
        return self.mean.shape[-1] / self.strength


@dataclass(frozen=True, eq=False)
class WarpedNormal:
    """Independent values whose free coordinates are N(centre, sd²): a log-normal, for example.

    It is conjugate to nothing, so it only ever serves as a prior.
    """

    support: Elementwise
    centre: Array
    sd: Array

    def given(self, parent: Any) -> "WarpedNormal":
        return self

    @property
    def arrays(self) -> dict[str, Array]:
        return {"centre": self.centre, "sd": self.sd}

    def map(self, function: Any) -> "WarpedNormal":
        return WarpedNormal(self.support, function(self.centre), function(self.sd))

    def log_density(self, value: Array) -> Array:
        z = (self.support.inverse(value) - self.centre) / self.sd
        return -(z**2 + LOG_TWO_PI) / 2 - np.log(self.sd * self.support.slope(value))

    def gradient(self, value: Array) -> Array:
        pull = (self.centre - self.support.inverse(value)) / self.sd**2
        return (pull - self.support.bend(value)) / self.support.slope(value)

    def sample(self, rng: Rng) -> Array:
        return self.support.forward(rng.normal(self.centre, self.sd))
