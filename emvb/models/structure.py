"""How the labels z depend on one another: the half of a model that is not its family."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.priors import Beliefs, Dirichlet
from emvb.priors.distribution import weigh
from emvb.priors.part import Part
from emvb.protocols import DRAWS, EXACT, MODE, Q, Shard


class Inferred(NamedTuple):
    """The results of a local step, as in `protocols.Local`, with each block's expected counts."""

    bound: Array
    normalisers: Array
    counts: Array
    statistics: Parameters


def draws_for(frequencies: Array, q: Q) -> Array:
    """How many times to draw each unit's labels. One that stands for several is drawn for each."""
    return np.clip(np.ceil(q.draws * frequencies), 1, 2**53).astype(np.int64)


@dataclass(frozen=True)
class Structure(Part):
    """p(z | θ). Every block is a set of probability vectors, and its statistics are counts."""

    families: ClassVar[tuple[str, ...]] = (EXACT, MODE, DRAWS)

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

    def memory(self, k: int, shard: Shard, q: Q) -> int:
        """As `Joint.memory`."""
        return 0

    def work(self, k: int, q: Q) -> float:
        """Roughly the nanoseconds for each row that a q takes beyond the exact one's."""
        # Many draws are made at once, as binomial counts.
        return k * min(4 * q.draws, 50)

    def infer(self, potential: Parameters, table: Array, shard: Shard, q: Q) -> Inferred:
        """Turn a family's table of scores into frequency × q(z), in place.

        Under draws, the bound and the normalisers are those of the exact q that is drawn from.
        """
        raise NotImplementedError

    def count(self, marginals: Array, shard: Shard) -> Parameters:
        """The statistics of a q(z) that is the product of its marginals (batch, k, rows)."""
        raise NotImplementedError

    def sample(self, values: Parameters, lengths: Array, rng: Rng) -> Array:
        """Labels for sequences of these lengths; `values` have no batch axis."""
        raise NotImplementedError
