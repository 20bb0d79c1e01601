"""What every distribution over a block of parameters offers, and the simplest one: a point.

A belief carries one leading batch axis (restarts, or draws); a prior has none and broadcasts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.linalg import diagonal, whiten

#: Stands for ln 0 in scores. It is finite so that 0 × ln 0 = 0 needs no special case.
IMPOSSIBLE = -1e100
_RULED_OUT = IMPOSSIBLE * 1e-30


def safe_log(values: Array) -> Array:
    """ln of non-negative values, with `IMPOSSIBLE` for ln 0."""
    return np.maximum(np.log(values), IMPOSSIBLE)


def reveal(scores: Array) -> Array:
    """Scores for users, with −∞ wherever `IMPOSSIBLE` took part."""
    return np.where(scores < _RULED_OUT, -np.inf, scores)


def weigh(weights: Array, scores: Array) -> Array:
    """Σ weights × scores for each member of a batch, as in Q.

    An M-step rounds a probability to 0 when its count is lost in the total. That count, too, is 0.
    """
    if scores.min() < _RULED_OUT:
        weights = np.where((scores < _RULED_OUT) & (weights < 1e-9), 0, weights)
    return np.vecdot(weights.reshape(len(weights), -1), scores.reshape(len(scores), -1))


@dataclass(frozen=True, eq=False)
class Distribution:
    """A dataclass of arrays. Subclasses offer, as far as they can:

    - `mean`, `mode`, `variance`, and the expectations that E-steps need, such as `mean_log`;
    - `log_density(value)` and `kl(prior)`, in pieces that the caller sums, and `gradient(value)`;
    - `sample(rng)`: one draw for each member of the batch;
    - `updated(...)`: the conjugate update, and `flat()`: the improper member that is 1 everywhere,
      whose update is the likelihood itself.
    """

    @property
    def arrays(self) -> dict[str, Array]:
        """The distribution's own parameters."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def map(self, function: Callable[[Array], Array]) -> Self:
        """The same kind of distribution, with a function applied to each of its arrays."""
        return type(self)(*map(function, self.arrays.values()))

    @property
    def typical(self) -> Array:
        """A central value that always exists."""
        return self.mean  # type: ignore[attr-defined]

    def given(self, parent: Any) -> Any:
        """The distribution once the block that it may depend on is known."""
        return self


class Whitened:
    """For beliefs about a covariance Σ that set `whitened`: W and −E ln|Σ⁻¹|, E[Σ⁻¹] = Wᵀ W."""

    whitened: Any

    @cached_property
    def precision(self) -> Array:
        """E[Σ⁻¹]."""
        factor, _ = self.whitened
        return factor.mT @ factor


@dataclass(frozen=True, eq=False)
class Point(Distribution, Whitened):
    """A known value: each expectation is the function of the value itself.

    This is all that separates EM's E-step from VB's.
    """

    mean: Array

    @property
    def variance(self) -> Array:
        return np.zeros_like(self.mean)

    @property
    def mean_log(self) -> Array:
        return safe_log(self.mean)

    @property
    def mean_inverse(self) -> Array:
        return 1 / self.mean

    @property
    def mean_log_complement(self) -> Array:
        return safe_log(1 - self.mean)

    @cached_property
    def whitened(self) -> tuple[Array, Array]:
        return whiten(self.mean)

    def spread(self, precision: Array) -> float:
        return 0.0

    def sample(self, rng: Rng) -> Array:
        return self.mean


@dataclass(frozen=True, eq=False)
class Moments(Distribution):
    """The mean (batch, units, b) and covariance (batch, units, b, b) of latent vectors."""

    mean: Array
    covariance: Array

    @property
    def variance(self) -> Array:
        return diagonal(self.covariance)

    def pooled(self) -> "Moments":
        """The moments of an even mixture of the members of the batch, as a batch of one."""
        if len(self.mean) == 1:
            return self
        mean = self.mean.mean(axis=0, keepdims=True)
        gaps = np.moveaxis(self.mean - mean, 0, -1)
        return Moments(mean, (self.covariance.mean(axis=0) + gaps @ gaps.mT / len(self.mean))[None])


class Curve(NamedTuple):
    """A block's conditional density where it is not conjugate, known by its logarithm's slope."""

    gradient: Callable[[Array], Array]
