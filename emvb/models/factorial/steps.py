"""The factorial HMM's E-step on one shard, for each family of q(z)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.data import Data
from emvb.errors import InputError
from emvb.kernels.factorial import approximate, exact, gibbs, particles
from emvb.kernels.factorial.potential import Expectations, Potential
from emvb.kernels.simd import padded
from emvb.models.factorial.design import Design
from emvb.models.factorial.emission import Emission, Rows
from emvb.models.hmm import MEAN_FIELD
from emvb.priors import Beliefs
from emvb.priors.distribution import weigh
from emvb.protocols import DRAWS, EXACT, Local, Q, Shard, Span

STRUCTURED = "structured"
RESTRICTED = {STRUCTURED: approximate.structured, MEAN_FIELD: approximate.mean_field}

#: The most numbers in the matrices of all of a shard's patterns of missing cells.
MOST_PATTERN_CELLS = 2**25


def shard(design: Design, data: Data, span: Span) -> Shard:
    rows = Rows.of(padded(data.cells(span.rows)))
    most = MOST_PATTERN_CELLS // (design.chains * design.k + len(data.columns)) ** 2
    if len(rows.seen) > most:
        raise InputError(
            f"a sequence has {len(rows.seen):,} patterns of missing cells, past the limit of "
            f"{most:,} at this size; cut it into shorter sequences, or leave out sparse columns"
        )
    return Shard(span, rows, padded(data.frequencies(span.rows), 0))


def memory(design: Design, shard: Shard, q: Q) -> int:
    """The number of E-steps so far, and then the last one's marginals or draw."""
    return 0 if q.family == EXACT else 1 + design.chains * design.k * len(shard.frequencies)


@dataclass(eq=False)
class Step:
    """ln p(x, z | θ) on a shard, as a `potential` for the labels and a constant for each row."""

    design: Design
    beliefs: Beliefs
    shard: Shard

    def __post_init__(self) -> None:
        beliefs, rows, edges = self.beliefs, self.shard.encoded, self.shard.span.edges
        assert edges is not None
        self.emission = Emission(self.design, beliefs["coefficients"], beliefs["covariance"], rows)
        self.constants, fields, couplings = self.emission.quadratic()
        chains = beliefs["initial"].mean_log, beliefs["transitions"].mean_log
        self.potential = Potential(
            fields, couplings, *chains, rows.patterns, edges, self.shard.frequencies
        )

    def _solve(self, q: Q, memory: Array) -> tuple[Array, Callable[[], Expectations]]:
        """The rows' terms, and the rest of q(z) on demand."""
        if q.family == EXACT:
            return exact.solve(self.potential)
        last = memory[:, 1:].reshape(self.potential.fields.shape, copy=False)
        if q.family == DRAWS:
            found = gibbs.sample(self.potential, last, q.draws, q.rng(self.shard))
        else:
            found = approximate.infer(self.potential, RESTRICTED[q.family], last, memory[:, 0])
        return found.terms, lambda: found

    def infer(self, q: Q) -> Local:
        potential, frequencies = self.potential, self.shard.frequencies
        terms, expected = self._solve(q, self.shard.memory)

        def counts() -> Parameters:
            found, firsts = expected(), potential.edges[:-1]
            initial = found.marginals[..., firsts] @ frequencies[firsts]
            return {
                "initial": initial.reshape(potential.log_initial.shape),
                "transitions": found.pairs,
            }

        def statistics() -> dict[str, Any]:
            return counts() | {"sums": self.emission.sums(expected(), frequencies)}

        bound = (normalisers := self.constants + terms) @ frequencies
        if q.family == DRAWS:
            bound += sum(weigh(own, self.beliefs[name].mean_log) for name, own in counts().items())
        return Local(bound, statistics, normalisers)

    def marginals(self, q: Q) -> Array:
        """(M k, rows) for a batch of one, starting from nothing."""
        blank = np.full((1, memory(self.design, self.shard, q)), np.nan)
        return self._solve(q, blank)[1]().marginals[0, :, : self.shard.size]

    def forecast(self, count: int, seed: int) -> Array:
        """(rows,) ln p(x_t | x_<t) for a batch of one, by a filter with `count` particles."""
        found = particles.run(self.potential, count, Q(seed=seed).rng(self.shard))
        return (self.constants + found.normalisers)[0, : self.shard.size]
