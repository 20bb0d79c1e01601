"""How the labels z depend on one another: the half of a model that is not its family."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.priors import Beliefs, Dirichlet
from emvb.priors.distribution import weigh
from emvb.priors.part import Part
from emvb.protocols import Fold, Shard, Span

NO_ROWS = np.empty(0, dtype=np.intp)


def priority_sample(weights: Array, count: int, rng: Rng) -> tuple[Array, Array]:
    """`count` units, a heavy one surely and light ones by chance, and the weight of each.

    Priority sampling (Duffield, Lund and Thorup, 2007), scaled so that a light unit counts as at
    most one observation. The units come in order.
    """
    if count >= len(weights):
        return np.arange(len(weights)), weights
    uniforms = rng.uniform(1e-300, 1, len(weights))
    priorities = np.divide(weights, uniforms, out=uniforms)
    order = np.argpartition(priorities, -count - 1)
    chosen, bar = np.sort(order[-count:]), priorities[order[-count - 1]]
    return chosen, np.maximum(weights[chosen], bar) / max(bar, 1)


def with_favoured(units: Array, weights: Array, favoured: Array) -> tuple[Array, Array]:
    """A sample's units and weights, with more units that count once each."""
    extra = np.setdiff1d(favoured, units)
    order = np.argsort(joined := np.append(units, extra))
    return joined[order], np.append(weights, np.ones(len(extra)))[order]


class Inferred(NamedTuple):
    """The results of a local step, as in `protocols.Local`, with each block's expected counts."""

    bound: Array
    normalisers: Array
    counts: Array
    statistics: Parameters


@dataclass(frozen=True)
class Structure(Part):
    """p(z | θ). Every block is a set of probability vectors, and its statistics are counts."""

    def conditional(self, name: str, statistics: Parameters, beliefs: Beliefs) -> Dirichlet:
        return self.blocks[name].base.updated(statistics[name])

    def potential(self, beliefs: Beliefs) -> Parameters:
        """E ln of each block."""
        return {name: beliefs[name].mean_log for name in self.blocks}

    def expected_log_prior(self, statistics: Parameters, beliefs: Beliefs) -> Any:
        logs = self.potential(beliefs)
        return sum(weigh(statistics[name], logs[name]) for name in logs)

    @property
    def lags(self) -> dict[str, tuple[int, ...]]:
        """For each block, the rows whose labels share a factor with it: 0 is this, 1 the last."""
        raise NotImplementedError

    def edges(self, data: Data) -> Array:
        """Where each unit that is independent of the others starts, and where the last ends."""
        raise NotImplementedError

    def prepare(self, data: Data) -> Data:
        """Training data without whatever carries no information."""
        raise NotImplementedError

    def condense(self, data: Data) -> Data:
        """Discrete data with the same likelihood and, if possible, fewer rows."""
        return data

    def spans(self, data: Data, rows: int) -> list[Span]:
        raise NotImplementedError

    def infer(self, potential: Parameters, table: Array, shard: Shard, hard: bool) -> Inferred:
        """Turn a family's table of scores into frequency × q(z), in place."""
        raise NotImplementedError

    def count(self, marginals: Array, shard: Shard) -> Parameters:
        """The statistics of a q(z) that is the product of its marginals (batch, k, rows)."""
        raise NotImplementedError

    def subsample(self, data: Data, rows: int, rng: Rng, favoured: Array = NO_ROWS) -> Data:
        raise NotImplementedError

    def folds(self, data: Data, count: int, rng: Rng) -> list[Fold]:
        """Splits for held-out scoring that respect the dependence between rows."""
        raise NotImplementedError

    def sample(self, values: Parameters, lengths: Array, rng: Rng) -> Array:
        """Labels for sequences of these lengths; `values` have no batch axis."""
        raise NotImplementedError
