"""Conjugate blocks integrated out: ln p(x | z) as a function of statistics that add.

    ln p(x | z) = Σ_rows log_base[z] + Σ_integrals log_marginal(Σ_rows features[z])

Statistics are (width, k, particles), with one particle for each labelling z.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.predictives import rate_gains, urn_gains
from emvb.priors import Dirichlet, Gamma
from emvb.priors.supports import flatten


class Integral(Protocol):
    """Some blocks, integrated out together."""

    @property
    def work(self) -> float:
        """Roughly the nanoseconds that `add_gains` takes for one particle and component."""

    def log_marginal(self, statistics: Array) -> Array:
        """(particles,) ln of the posterior's normaliser over the prior's."""

    def add_gains(self, statistics: Array, row: Array, gains: Array) -> None:
        """Add to `gains` (k, particles) what a row (width, k) would add to `log_marginal`."""

    def draw(self, statistics: Array, rng: Rng) -> Sequence[Array]:
        """For each block, one draw from each particle's posterior."""


class Term(NamedTuple):
    """An integral over the named blocks, and some rows' features (rows, width, k) for it."""

    blocks: tuple[str, ...]
    integral: Integral
    features: Array


class Collapse(NamedTuple):
    """Some rows as the integrals see them; `log_base` (rows, k) is what no free block touches."""

    log_base: Array
    terms: list[Term]


class _Additive:
    """An integral whose statistics add to the prior's own parameters."""

    def posterior(self, statistics: Array) -> Any:
        raise NotImplementedError

    def log_marginal(self, statistics: Array) -> Array:
        before = self.posterior(np.zeros_like(statistics[..., :1])).log_normaliser
        return flatten(self.posterior(statistics).log_normaliser - before).sum(axis=1)

    def draw(self, statistics: Array, rng: Rng) -> Sequence[Array]:
        return (self.posterior(statistics).sample(rng),)


@dataclass(frozen=True, eq=False)
class Urns(_Additive):
    """Probabilities (k, ..., levels) under a Dirichlet. The statistics count each level."""

    prior: Dirichlet

    @classmethod
    def term(cls, name: str, prior: Dirichlet, counts: Array) -> Term:
        """From each row's counts, which broadcast to (rows, k, ..., levels)."""
        counts = np.broadcast_to(counts, (len(counts), *prior.concentration.shape))
        return Term((name,), cls(prior), counts.reshape(*counts.shape[:2], -1).mT)

    @property
    def work(self) -> float:
        levels = self.prior.concentration.shape[-1]
        return self.prior.concentration[0].size * (0.5 + 5 / levels)

    def posterior(self, statistics: Array) -> Dirichlet:
        return self.prior.updated(statistics.T.reshape(-1, *self.prior.concentration.shape))

    def add_gains(self, statistics: Array, row: Array, gains: Array) -> None:
        start, levels = flatten(self.prior.concentration).T, self.prior.concentration.shape[-1]
        urn_gains(statistics, row, start.copy(), levels, gains)


@dataclass(frozen=True, eq=False)
class Rates(_Additive):
    """Rates (k, columns) under gamma priors. The statistics are events, and then exposures."""

    prior: Gamma

    @classmethod
    def term(cls, name: str, prior: Gamma, events: Array, exposures: Array) -> Term:
        """From each row's events and exposures, which broadcast to (rows, k, columns)."""
        both = np.broadcast_arrays(events, exposures, prior.shape)[:2]
        return Term((name,), cls(prior), np.concatenate(both, axis=2).mT)

    @property
    def work(self) -> float:
        return 15 * self.prior.shape.shape[1]

    def posterior(self, statistics: Array) -> Gamma:
        return self.prior.updated(*np.split(statistics.T, 2, axis=2))

    def add_gains(self, statistics: Array, row: Array, gains: Array) -> None:
        rate_gains(statistics, row, np.hstack([self.prior.shape, self.prior.rate]).T.copy(), gains)


def additive_term(name: str, prior: Dirichlet | Gamma, increments: Any) -> Term:
    """The term for a block to whose prior each row adds `increments`, a batch of its own kind."""
    kind: Any = Urns if isinstance(prior, Dirichlet) else Rates
    return kind.term(name, prior, *increments.arrays.values())
