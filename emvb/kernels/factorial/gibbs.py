"""A blocked Gibbs sampler for coupled chains: whole paths of a few chains, given the others'.

One chain alone could seldom hand a contribution over to another, so each sweep deals the chains
into new groups, and draws a group as one chain on its joint states. If one group holds all the
chains, the draws are independent, and are made together at the cost of a few.
"""

from functools import cache

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels import approximate_chain
from emvb.kernels.factorial import particles
from emvb.kernels.factorial.potential import (
    Expectations,
    Potential,
    correlate,
    joint_states,
    transform,
)

#: The most joint states in a group of several chains.
GROUP_STATES = 9
#: A new sampler starts from a path of a filter with so many particles, and discards some sweeps.
_PARTICLES, _BURN_IN = 64, 3


def count_groups(chains: int, k: int) -> int:
    return -(-chains // max(1, int(np.log(GROUP_STATES + 0.5) / np.log(k))))


def sample(potential: Potential, path: Array, draws: int, rng: Rng) -> Expectations:
    """Averages over `draws` sweeps from `path`, as s (batch, M k, rows), which is overwritten.

    A member whose path is NaN has none yet. The rows' terms leave out the transitions, and draws
    have no entropy.
    """
    if (groups := count_groups(potential.chains, potential.k)) == 1:
        return _all_at_once(potential, draws, rng)
    if len(cold := np.flatnonzero(np.isnan(path[:, 0, 0]))):
        some = potential.take(cold)
        sample(some, fresh := particles.run(some, _PARTICLES, rng).path, _BURN_IN, rng)
        path[cold] = fresh
    result, fields = Expectations.zeros(potential), potential.opened()
    patterns, count = potential.patterns, potential.couplings.shape[1]
    for _ in range(draws):
        for group in np.array_split(rng.permutation(potential.chains), groups):
            own = (group[:, None] * potential.k + np.arange(potential.k)).ravel()
            table = _scores(potential, fields, path, own)
            result.pairs[:, group] += _draw(potential, table, group, 1, rng)
            path[:, own] = _states(len(group), potential.k).T @ np.sign(table)
        pulls = fields + transform(potential.couplings, patterns, path) / 2
        result.terms[...] += np.einsum("bjt,bjt->bt", path, pulls)
        result.marginals[...] += path
        result.products[...] += correlate(path * potential.frequencies, path, patterns, count)
    return Expectations(*(total / draws for total in result))


def _all_at_once(potential: Potential, draws: int, rng: Rng) -> Expectations:
    states, fields = _states(potential.chains, potential.k), potential.opened()
    scores = _scores(potential, fields, np.zeros_like(fields), np.arange(fields.shape[1]))
    pairs = _draw(potential, table := scores.copy(), np.arange(potential.chains), draws, rng)
    shares, ones = table / np.maximum(potential.frequencies, 1e-300), np.ones_like(table[:, :1])
    visits = correlate(table, ones, potential.patterns, potential.couplings.shape[1])
    terms = np.einsum("bjt,bjt->bt", shares, scores)
    return Expectations(terms, states.T @ shares, states.T @ (visits * states), pairs)


@cache
def _states(chains: int, k: int) -> Array:
    return joint_states(range(chains), chains, k)


def _scores(potential: Potential, fields: Array, path: Array, own: Array) -> Array:
    """(batch, joint states, rows) for the chains whose entries of s are `own`, given the rest."""
    states, patterns = _states(len(own) // potential.k, potential.k), potential.patterns
    couplings = states @ potential.couplings[:, :, own]
    within = (couplings[..., own] * states).sum(axis=3).mT / 2
    couplings[..., own] = 0.0
    table = transform(couplings, patterns, path) + states @ fields[:, own]
    table += within[..., patterns] if within.shape[2] > 1 else within
    return np.ascontiguousarray(table)


def _draw(potential: Potential, table: Array, group: Array, draws: int, rng: Rng) -> Array:
    """Turn a group's scores into frequency × the shares of some draws. Returns its counts."""
    by_chain = _states(len(group), potential.k).reshape(-1, len(group), potential.k).swapaxes(0, 1)
    moves = (by_chain @ potential.log_transitions[:, group] @ by_chain.mT).sum(axis=1)
    rows, paths = (potential.edges, potential.frequencies), np.full(len(potential.edges) - 1, draws)
    _, pairs = approximate_chain.draw(table, np.ascontiguousarray(moves), *rows, paths, rng)
    return by_chain.mT @ pairs[:, None] @ by_chain
