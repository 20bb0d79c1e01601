"""The EM algorithm, as coordinate ascent on one function:

    F(q, θ) = E_q[ln p(x, z | θ)] + H[q] − penalty(θ)

The E-step maximises F over q(z), and the M-step over θ. The method is set by two choices:

    em        q(z) exact          θ a point, no penalty             F = ln p(x; θ)
    map       q(z) exact          θ a point, penalty −ln p(θ)       F = ln p(x; θ) + ln p(θ)
    vem       q(z) restricted     θ a point, no penalty             F ≤ ln p(x; θ)
    mcem      q(z) draws          θ a point, no penalty             F is not known
    hard-em   q(z) a point mass   θ a point, no penalty             F ≤ ln p(x; θ)
    vb        q(z) either         θ ~ q(θ), penalty KL(q(θ) ‖ p)    F = ELBO ≤ ln p(x)

Under VB the E-step sees expectations where EM's sees values, and the M-step keeps each block's
whole conditional distribution where EM's keeps its mode.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.data import Data
from emvb.inference.sweep import Sweep
from emvb.priors import Beliefs
from emvb.protocols import EXACT_Q, Q, Shard


class Expectation(NamedTuple):
    """What an E-step leaves: F, each component's effective rows, and the statistics of q(z)."""

    value: Array
    counts: Array
    statistics: Any


@dataclass(frozen=True)
class Ascent:
    """The two half steps, for a batch of runs at once."""

    sweep: Sweep
    q: Q = EXACT_Q

    @cached_property
    def work(self) -> float:
        """Roughly the nanoseconds that one E-step takes."""
        return self.sweep.work_under(self.q)

    def on(self, rows: Data) -> "Ascent":
        """The same steps on other rows."""
        return Ascent(Sweep(self.sweep.joint, rows, self.sweep.threads), self.q)

    def e_step(self, beliefs: Beliefs, memory: Array | None = None) -> Expectation:
        """q(z) ∝ exp E[ln p(x, z | θ)]. F is then its log normaliser, less the penalties."""
        infer = self.sweep.local(beliefs, self.q, memory)

        def summarise(shard: Shard) -> tuple[Array, Any, Any]:
            local = infer(shard)
            return local.bound, 0 if local.counts is None else local.counts, local.statistics()

        bound, counts, statistics = self.sweep.total(summarise)
        if not np.ndim(counts):
            counts = np.full((len(bound), 1), float(self.sweep.data.n))
        return Expectation(bound - self.sweep.joint.penalty(beliefs), counts, statistics)

    def m_step(self, statistics: Any, beliefs: Beliefs) -> Beliefs:
        """θ = argmax Q(θ, θ_old) − penalty(θ), where Q sees only q's statistics."""
        return self.sweep.joint.update(statistics, beliefs)
