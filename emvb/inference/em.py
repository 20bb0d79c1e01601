"""The EM algorithm, as coordinate ascent on one function:

    F(q, θ) = E_q[ln p(x, z | θ)] + H[q] − penalty(θ)

The E-step maximises F over q(z), and the M-step over θ. The method is set by two choices:

    em        q(z) exact          θ a point, no penalty             F = ln p(x; θ)
    map       q(z) exact          θ a point, penalty −ln p(θ)       F = ln p(x; θ) + ln p(θ)
    hard-em   q(z) a point mass   θ a point, no penalty             F ≤ ln p(x; θ)
    vb        q(z) exact          θ ~ q(θ), penalty KL(q(θ) ‖ p)    F = ELBO ≤ ln p(x)

Under VB the E-step sees expectations where EM's sees values, and the M-step keeps each block's
whole conditional distribution where EM's keeps its mode.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from emvb.arrays import Array
from emvb.inference.sweep import Sweep
from emvb.priors import Beliefs
from emvb.priors.block import total_penalty
from emvb.protocols import Shard


class Expectation(NamedTuple):
    """What an E-step leaves: F, each component's effective rows, and the statistics of q(z)."""

    value: Array
    counts: Array
    statistics: Any


@dataclass(frozen=True)
class Ascent:
    """The two half steps, for a batch of runs at once."""

    sweep: Sweep
    hard: bool = False

    def e_step(self, beliefs: Beliefs) -> Expectation:
        """q(z) ∝ exp E[ln p(x, z | θ)]. F is then its log normaliser, less the penalties."""
        infer = self.sweep.joint.local_step(beliefs, self.hard)

        def summarise(shard: Shard) -> tuple[Array, Array, Any]:
            local = infer(shard)
            return local.bound, local.counts, local.statistics()

        bound, counts, statistics = self.sweep.total(summarise)
        penalty = total_penalty(self.sweep.joint.blocks, beliefs)
        return Expectation(bound - penalty, counts, statistics)

    def m_step(self, statistics: Any, beliefs: Beliefs) -> Beliefs:
        """θ = argmax Q(θ, θ_old) − penalty(θ), where Q sees only q's statistics."""
        return self.sweep.joint.update(statistics, beliefs)

    def iterate(self, beliefs: Beliefs) -> tuple[Expectation, Beliefs]:
        expectation = self.e_step(beliefs)
        return expectation, self.m_step(expectation.statistics, beliefs)
