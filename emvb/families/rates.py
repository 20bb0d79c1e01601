"""Families whose one parameter is a rate with a gamma prior: Poisson and exponential."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import gammaln

from emvb.arrays import Array, Parameters, Rng
from emvb.errors import InputError
from emvb.families.base import COUNTS, NON_NEGATIVES, PER_COLUMN, Domain
from emvb.families.exponential import ExponentialFamily
from emvb.priors import Beliefs, Block, Gamma, Role
from emvb.priors.part import Setting
from emvb.priors.supports import Positive


def declare_rates(setting: Setting, typical: Array, headroom: Array | float) -> dict[str, Block]:
    """Rates near `typical`, by default under an exponential prior with mean headroom × typical."""
    size = setting.per_column
    shape = setting.hyperparameter("shape", np.ones(size[1]))
    rate = setting.hyperparameter("rate", shape / (headroom * typical))
    prior = Gamma(np.full(size, shape), np.full(size, rate))
    return setting.block("rates", prior, Positive(size), PER_COLUMN, guess=typical, unit=typical)


def root_scale(counts: Array, means: Array) -> Array:
    """Centred square roots, on which scale counts have the same spread whatever their mean."""
    return np.nan_to_num(np.sqrt(counts) - np.sqrt(means)[:, None])


@dataclass(frozen=True)
class Poisson(ExponentialFamily):
    """x ~ Poisson(rates[z]), independently in each column."""

    name: ClassVar[str] = "poisson"

    @property
    def domain(self) -> Domain:
        return COUNTS

    def declare(self, setting: Setting) -> dict[str, Block]:
        mean = np.where(setting.profile.mean == 0, 1.0, setting.profile.mean)
        # The mean count of the row that an event falls in, which a rare high rate dominates.
        return declare_rates(setting, mean, 2 * (1 + setting.profile.variance / mean**2))

    def features(self, cells: Array) -> Sequence[Array | float]:
        return cells, 1.0

    def log_base(self, cells: Array) -> Array:
        return -gammaln(cells + 1)

    def natural(self, beliefs: Beliefs) -> Sequence[Array]:
        return beliefs["rates"].mean_log, -beliefs["rates"].mean

    def observe(self, distribution: Gamma, statistics: Array) -> Gamma:
        return distribution.updated(*statistics)

    def expected_values(self, values: Parameters) -> Array:
        return values["rates"]

    def embed(self, cells: Array) -> Array:
        return root_scale(cells, self.profile.mean)

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        return rng.poisson(values["rates"][labels])


@dataclass(frozen=True)
class Exponential(ExponentialFamily):
    """x ~ Exponential(rates[z]), independently in each column."""

    name: ClassVar[str] = "exponential"

    @property
    def domain(self) -> Domain:
        return NON_NEGATIVES

    def declare(self, setting: Setting) -> dict[str, Block]:
        for column, mean in zip(setting.profile.columns, setting.profile.mean, strict=True):
            if mean == 0:
                raise InputError(f"column {column!r} is constant at 0, so its rate is infinite")
        # Short waits would vanish from a mean that long ones dominate.
        mean, low = setting.profile.mean, setting.profile.low(1 / (2 * setting.k))
        return declare_rates(setting, 1 / mean, np.where(low > 0, np.maximum(mean / low, 10), 10))

    def features(self, cells: Array) -> Sequence[Array | float]:
        return 1.0, cells

    def natural(self, beliefs: Beliefs) -> Sequence[Array]:
        return beliefs["rates"].mean_log, -beliefs["rates"].mean

    def observe(self, distribution: Gamma, statistics: Array) -> Gamma:
        return distribution.updated(*statistics)

    def expected_values(self, values: Parameters) -> Array:
        return 1 / values["rates"]

    def spreads(self, beliefs: Beliefs) -> list[tuple[Array, Array]]:
        if self.blocks["rates"].role is not Role.MAXIMUM:
            return []
        means = 1 / beliefs["rates"].mean
        return [(means, means[..., None, None] ** 2)]

    def embed(self, cells: Array) -> Array:
        # The fourth root of an exponential variable is close to Gaussian.
        return np.nan_to_num((cells / self.profile.mean[:, None]) ** 0.25 - 1)

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        return rng.exponential(1 / values["rates"][labels])
