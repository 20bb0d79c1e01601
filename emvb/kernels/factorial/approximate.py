"""Variational E-steps for coupled chains, which treat one chain at a time as an ordinary one.

Given the others' marginals, chain m is a hidden Markov chain with the scores

    fields_m + ½ diag(couplings_mm) + Σ_{n ≠ m} couplings_mn E s_n

Smoothing it is the structured approximation of Ghahramani and Jordan (1997), and factorising it
over time is their mean field. A sweep over the chains costs O(rows × M² × k²).

Where chains can explain each other's contributions, that ascent stops at local optima which can be
thousands of nats short. So it starts from a particle filter's path, and now and then starts from
another and keeps whichever stretches of rows that improves.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from emvb.arrays import Array
from emvb.kernels import approximate_chain, chain
from emvb.kernels.factorial import particles
from emvb.kernels.factorial.potential import Expectations, Potential, correlate, transform
from emvb.kernels.linalg import diagonal

#: The most sweeps from nothing, and from the last E-step's marginals.
COLD_SWEEPS, WARM_SWEEPS = 40, 2
#: About how many warm E-steps one from nothing costs.
COLD_WORK = 15
#: Sweeps stop when they gain less than this many nats for each row.
_TOLERANCE = 1e-7
#: The size of the filter whose path is a start.
_PARTICLES = 16
#: Two q are taken to agree about a row if no marginal differs by more than this.
_AGREEMENT = 0.1

#: A pass over one chain, called as those of `kernels.chain` are and then with its last marginals.
type Step = Callable[[Array, Array, Array, Array, Array], tuple[Array, Array]]


def structured(
    table: Array, log_transitions: Array, edges: Array, frequencies: Array, _: Array
) -> tuple[Array, Array]:
    """q(z) = Π_m q_m(chain m)."""
    return chain.smooth(table, log_transitions, edges, frequencies)


def mean_field(
    table: Array, log_transitions: Array, edges: Array, frequencies: Array, last: Array
) -> tuple[Array, Array]:
    """q(z) = Π_m Π_t q_mt(z_mt)."""
    return approximate_chain.factorise(table, log_transitions, edges, frequencies, last.copy(), 6)


def infer(potential: Potential, step: Step, marginals: Array, ages: Array) -> Expectations:
    """Raise the bound, which the rows' terms add up to, from the last E-step's `marginals`.

    Those (batch, M k, rows) are overwritten, and so are the `ages` (batch,), which count the
    E-steps so far. A member whose age is NaN has had none.
    """
    result, cold = Expectations.zeros(potential), np.isnan(ages)
    ages[:] = np.where(cold, 1, ages + 1)
    # At ages 4, 16, 64 and so on: often while θ moves fast, and at little cost in all.
    due = np.log2(ages) % 2 == 0
    if len(members := np.flatnonzero(~cold)):
        warm = _Chains(potential.take(members), step)
        result.put(members, warm.climb(marginals[members], WARM_SWEEPS))
    if len(members := np.flatnonzero(due & ~cold)):
        chains = _Chains(potential.take(members), step)
        result.put(members, chains.challenge(result.take(members), int(ages[members[0]])))
    if len(members := np.flatnonzero(cold)):
        result.put(members, _from_nothing(potential.take(members), step))
    marginals[...] = result.marginals
    return result


def _from_nothing(potential: Potential, step: Step) -> Expectations:
    """The structured q is the better of its first optimum and the one that it reaches from the mean
    field's. Its bound is therefore never below the mean field's."""
    chains = _Chains(potential, structured)
    found = chains.from_path(0)
    factorised = _Chains(potential, mean_field).climb(found.marginals, COLD_SWEEPS)
    if step is mean_field:
        return factorised
    best = chains.better(found, chains.climb(factorised.marginals, WARM_SWEEPS))
    return chains.climb(best.marginals, COLD_SWEEPS)


@dataclass(eq=False)
class _Chains:
    """Products of one distribution for each chain, each of the family that `step` finds."""

    potential: Potential
    step: Step

    def __post_init__(self) -> None:
        potential, chain_of = (
            self.potential,
            np.arange(self.potential.chains).repeat(self.potential.k),
        )
        self.same_chain = chain_of[:, None] == chain_of
        self.across = np.where(self.same_chain, 0.0, potential.couplings)
        self.alone, own = potential.opened(), diagonal(potential.couplings).mT / 2
        self.alone += own[..., potential.patterns] if own.shape[2] > 1 else own
        self.per_frequency = 1 / np.maximum(potential.frequencies, 1e-300)

    def _sweep(self, marginals: Array) -> tuple[Array, Array]:
        """Update each chain in turn, in place. Returns the rows' terms and the counts."""
        potential, k = self.potential, self.potential.k
        terms, pairs = np.zeros_like(marginals[:, 0]), np.empty(potential.log_transitions.shape)
        for m in range(potential.chains):
            own = slice(m * k, (m + 1) * k)
            pulls = transform(self.across[:, :, own], potential.patterns, marginals)
            table, moves = pulls + self.alone[:, own], potential.log_transitions[:, m].copy()
            found, pairs[:, m] = self.step(
                table, moves, potential.edges, potential.frequencies, marginals[:, own]
            )
            np.multiply(table, self.per_frequency, out=marginals[:, own])
            terms += found - np.einsum("bjt,bjt->bt", marginals[:, own], pulls)
        pulls = transform(self.across, potential.patterns, marginals)
        terms += np.einsum("bjt,bjt->bt", marginals, pulls) / 2
        terms[:, potential.edges[-1] :] = 0.0
        return terms, pairs

    def climb(self, start: Array, sweeps: int) -> Expectations:
        """Sweep from some marginals until no member's bound rises."""
        potential, marginals, bound = self.potential, start.copy(), np.array(-np.inf)
        for _ in range(sweeps):
            terms, pairs = self._sweep(marginals)
            last, bound = bound, terms @ potential.frequencies
            if not (bound - last > _TOLERANCE * potential.frequencies.sum()).any():
                break
        # Different chains are independent, and one chain is in one state at a time.
        weighted, count = marginals * potential.frequencies, potential.couplings.shape[1]
        products = correlate(weighted, marginals, potential.patterns, count)
        totals = np.where(self.same_chain, products, 0.0).sum(axis=-1, keepdims=True)
        products = np.where(self.same_chain, totals * np.eye(len(self.same_chain)), products)
        return Expectations(terms, marginals, products, pairs)

    def better(self, first: Expectations, second: Expectations) -> Expectations:
        """For each member, the one with the higher bound. It overwrites `first`."""
        wins = (second.terms - first.terms) @ self.potential.frequencies > 0
        first.put(wins, second.take(wins))
        return first

    def from_path(self, seed: int) -> Expectations:
        start = particles.run(self.potential, _PARTICLES, np.random.default_rng(seed)).path
        return self.climb(start, WARM_SWEEPS + 1)

    def challenge(self, found: Expectations, seed: int) -> Expectations:
        """Climb from a new path, and then from the better of the two in each stretch of dispute."""
        rival = self.from_path(seed)
        disputed = np.abs(rival.marginals - found.marginals).max(axis=1) > _AGREEMENT
        opens = disputed & ~np.roll(disputed, 1, axis=1)
        opens[:, 0] = True
        stretches = opens.cumsum().reshape(opens.shape)
        gains = np.bincount(stretches.ravel(), (rival.terms - found.terms).ravel())
        spliced = np.where(gains[stretches][:, None] > 0, rival.marginals, found.marginals)
        return self.better(self.better(found, rival), self.climb(spliced, WARM_SWEEPS))
