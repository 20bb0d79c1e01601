"""A few coupled chains as one ordinary chain, whose states are their joint states."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emvb.arrays import Array
from emvb.kernels.factorial.potential import Expectations, Potential, by_row, joint_states

#: Up to this many joint states, moving all the chains at once is quicker than one at a time.
FEW_STATES = 16


def has_few_states(potential: Potential) -> bool:
    return bool(potential.k**potential.chains <= FEW_STATES)


@dataclass(frozen=True, eq=False)
class Joined:
    """The `chains` of a potential, in the shapes of `kernels.chain`."""

    potential: Potential
    chains: Array

    @classmethod
    def all_of(cls, potential: Potential) -> "Joined":
        return cls(potential, np.arange(potential.chains))

    @cached_property
    def entries(self) -> Array:
        """Where these chains lie in s."""
        k = self.potential.k
        return (self.chains[:, None] * k + np.arange(k)).ravel()

    @property
    def states(self) -> Array:
        """(joint states, entries) that part of s in each joint state."""
        return joint_states(len(self.chains), self.potential.k)

    @property
    def _by_chain(self) -> Array:
        """The same as (chains, joint states, k)."""
        return self.states.reshape(-1, len(self.chains), self.potential.k).swapaxes(0, 1)

    @cached_property
    def within(self) -> Array:
        """(batch, joint states, rows or 1) ½ sᵀ couplings s among these chains."""
        couplings = self.potential.couplings[..., self.entries[:, None], self.entries]
        halves = np.vecdot(self.states @ couplings, self.states).mT / 2
        return by_row(halves, self.potential.patterns)

    def arguments(self, fields: Array) -> tuple[Array, Array, Array, Array]:
        """The table and the rest that a pass takes, given `fields` (batch, entries, rows)."""
        potential, table = self.potential, self.states @ fields
        table += self.within
        initial = potential.log_initial[:, self.chains].reshape(len(table), -1, 1)
        table[..., potential.edges[:-1]] += self.states @ initial
        moves = self._by_chain @ potential.log_transitions[:, self.chains] @ self._by_chain.mT
        return (
            table,
            np.ascontiguousarray(moves.sum(axis=1)),
            potential.edges,
            potential.frequencies,
        )

    def counts(self, pairs: Array) -> Array:
        """(batch, chains, k, k) each chain's transition counts, from those of the joint states."""
        return self._by_chain.mT @ pairs[:, None] @ self._by_chain

    def expectations(self, terms: Array, table: Array, pairs: Array) -> Expectations:
        """From what a pass over all the chains leaves."""
        visits = self.potential.correlate(table, np.ones_like(table[:, :1]))
        marginals = self.states.T @ table
        marginals *= self.potential.per_frequency
        products = self.states.T @ (visits * self.states)
        return Expectations(terms, marginals, products, self.counts(pairs))
