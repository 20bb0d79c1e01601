"""Variational E-steps for coupled chains, which treat one chain at a time as an ordinary one.

Given the others' marginals, chain m is a hidden Markov chain with the scores

    fields_m + ½ diag(couplings_mm) + Σ_{n ≠ m} couplings_mn E s_n

Smoothing it is the structured approximation of Ghahramani and Jordan (1997), and factorising it
over time is their mean field. A sweep over the chains costs O(rows × M² × k²).

Where chains can explain each other's contributions, that ascent stops at local optima which can be
thousands of nats short. So it starts from a likely path of all the chains together, and now and
then starts from another and keeps whichever stretches of rows that improves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emvb.arrays import Array
from emvb.kernels import approximate_chain, chain
from emvb.kernels.factorial import particles
from emvb.kernels.factorial.joined import Joined, has_few_states
from emvb.kernels.factorial.potential import Expectations, Potential, by_row, transform
from emvb.kernels.linalg import diagonal

#: The most sweeps from nothing, and from the last E-step's marginals.
COLD_SWEEPS, WARM_SWEEPS = 40, 2
#: About how many warm E-steps one from nothing costs.
COLD_WORK = 15
#: Sweeps stop when they gain less than so many nats a row. That rises with the rows, up to so
#: many, since otherwise the one stretch that settles last would hold up a whole long sequence.
_TOLERANCE, _LONG = 1e-5, 20_000
#: The mean field's step sweeps along its chain at most this many times.
_PASSES = 6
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
    given = table, log_transitions, edges, frequencies
    return approximate_chain.factorise(*given, last.copy(), _PASSES)


def infer(potential: Potential, step: Step, marginals: Array, ages: Array) -> Expectations:
    """Raise the bound, which the rows' terms add up to, from the last E-step's `marginals`.

    Those (batch, M k, rows) are overwritten, and so are the `ages` (batch,), which count the
    E-steps so far. A member whose age is NaN has had none.
    """
    result, cold = Expectations.zeros(potential)._replace(marginals=marginals), np.isnan(ages)
    ages[:] = np.where(cold, 1, ages + 1)
    # At ages 4, 16, 64 and so on: often while θ moves fast, and at little cost in all.
    due = np.log2(ages) % 2 == 0

    def chains(members: slice | Array) -> _Chains:
        return _Chains(potential.take(members), step)

    for members in _chosen(~cold):
        result.put(members, chains(members).climb(marginals[members], WARM_SWEEPS))
    for members in _chosen(due & ~cold):
        result.put(members, chains(members).challenge(result.take(members), int(ages[members][0])))
    for members in _chosen(cold):
        result.put(members, _from_nothing(potential.take(members), step))
    return result


def _chosen(mask: Array) -> list[slice | Array]:
    """An index of the members in the mask, if it has any. For all of them, it makes no copies."""
    return [slice(None) if mask.all() else mask] if mask.any() else []


def _likely_path(potential: Potential, seed: int) -> Array:
    """s (batch, M k, rows) on the best path, or on a particle's if the joint states are many."""
    if not has_few_states(potential):
        return particles.run(potential, _PARTICLES, np.random.default_rng(seed)).path
    joined = Joined.all_of(potential)
    table, moves, edges, frequencies = joined.arguments(potential.fields)
    chain.decode(table, moves, edges, np.ones_like(frequencies))
    return joined.states.T @ table


def _from_nothing(potential: Potential, step: Step) -> Expectations:
    """The structured q is the better of its first optimum and the one that it reaches from the mean
    field's. Its bound is therefore never below the mean field's."""
    chains = _Chains(potential, structured)
    found = chains.from_path(0)
    factorised = _Chains(potential, mean_field).climb(found.marginals.copy(), COLD_SWEEPS)
    if step is mean_field:
        return factorised
    best = chains.better(found, chains.climb(factorised.marginals, WARM_SWEEPS))
    return chains.climb(best.marginals, COLD_SWEEPS)


@dataclass(frozen=True, eq=False)
class _Chains:
    """Products of one distribution for each chain, each of the family that `step` finds."""

    potential: Potential
    step: Step

    @cached_property
    def _chain_of(self) -> Array:
        return np.arange(self.potential.chains).repeat(self.potential.k)

    @cached_property
    def _alone(self) -> Array:
        """Each chain's scores, before the others' pull."""
        scores = self.potential.opened()
        scores += by_row(diagonal(self.potential.couplings).mT / 2, self.potential.patterns)
        return scores

    def _sweep(self, marginals: Array) -> tuple[Array, Array]:
        """Update each chain in turn, in place. Returns the rows' terms and the counts."""
        potential, k, couplings = self.potential, self.potential.k, self.potential.couplings
        patterns, rows = potential.patterns, (potential.edges, potential.frequencies)
        terms, pairs = np.zeros_like(marginals[:, 0]), np.empty(potential.log_transitions.shape)
        is_later = self._chain_of[:, None] < self._chain_of
        later = transform(couplings * is_later, patterns, marginals)
        for m, moves in enumerate(potential.log_transitions.swapaxes(0, 1).copy()):
            own, earlier = slice(m * k, (m + 1) * k), slice(m * k)
            table = transform(couplings[..., own, earlier], patterns, marginals[:, earlier])
            table += later[:, own]
            table += self._alone[:, own]
            found, pairs[:, m] = self.step(table, moves, *rows, marginals[:, own])
            np.multiply(table, potential.per_frequency, out=marginals[:, own])
            terms += found
        # Two chains' coupling counts once, in the term of the one that moved last.
        terms -= np.einsum("bjt,bjt->bt", marginals, later)
        terms[:, potential.edges[-1] :] = 0.0
        return terms, pairs

    def climb(self, marginals: Array, sweeps: int) -> Expectations:
        """Sweep from some marginals, which are overwritten, until no member's bound rises."""
        potential, bound = self.potential, np.array(-np.inf)
        least = _TOLERANCE * min(potential.edges[-1] / _LONG, 1) * potential.frequencies.sum()
        for _ in range(sweeps):
            terms, pairs = self._sweep(marginals)
            last, bound = bound, terms @ potential.frequencies
            if not (bound - last > least).any():
                break
        # Different chains are independent, and one chain is in one state at a time.
        products = potential.correlate(marginals * potential.frequencies, marginals)
        same_chain = self._chain_of[:, None] == self._chain_of
        totals = np.where(same_chain, products, 0.0).sum(axis=-1, keepdims=True)
        products = np.where(same_chain, totals * np.eye(len(same_chain)), products)
        return Expectations(terms, marginals, products, pairs)

    def better(self, first: Expectations, second: Expectations) -> Expectations:
        """For each member, the one with the higher bound. It overwrites `first`."""
        wins = (second.terms - first.terms) @ self.potential.frequencies > 0
        for members in _chosen(wins):
            first.put(members, second.take(members))
        return first

    def from_path(self, seed: int) -> Expectations:
        return self.climb(_likely_path(self.potential, seed), WARM_SWEEPS + 1)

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
