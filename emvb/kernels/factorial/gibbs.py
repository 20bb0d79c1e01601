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
    by_row,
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
    for _ in range(draws):
        for group in np.array_split(rng.permutation(potential.chains), groups):
            own = (group[:, None] * potential.k + np.arange(potential.k)).ravel()
            others = potential.couplings[:, :, own]
            others[..., own] = 0.0
            pulls = transform(others, potential.patterns, path)
            pulls += fields[:, own]
            table, pairs = _draw(potential, group, pulls, 1, rng)
            result.pairs[:, group] += pairs
            path[:, own] = _states(len(group), potential.k).T @ np.sign(table, out=table)
        pulls = transform(potential.couplings / 2, potential.patterns, path)
        pulls += fields
        result.terms[...] += np.einsum("bjt,bjt->bt", path, pulls)
        result.marginals[...] += path
        result.products[...] += potential.correlate(
            np.multiply(path, potential.frequencies, out=pulls), path
        )
    for total in result:
        total /= draws
    return result


def _all_at_once(potential: Potential, draws: int, rng: Rng) -> Expectations:
    states, everyone = _states(potential.chains, potential.k), np.arange(potential.chains)
    table, pairs = _draw(potential, everyone, fields := potential.opened(), draws, rng)
    visits = potential.correlate(table, np.ones_like(table[:, :1]))
    table *= potential.per_frequency
    marginals, within = states.T @ table, by_row(_within(potential, everyone), potential.patterns)
    terms = np.einsum("bjt,bjt->bt", marginals, fields) + np.einsum("bjt,bjt->bt", table, within)
    return Expectations(terms, marginals, states.T @ (visits * states), pairs)


@cache
def _states(chains: int, k: int) -> Array:
    return joint_states(range(chains), chains, k)


def _within(potential: Potential, group: Array) -> Array:
    """(batch, joint states, patterns) ½ sᵀ couplings s among a group of chains."""
    states = joint_states(group, potential.chains, potential.k)
    return np.vecdot(states @ potential.couplings, states).mT / 2


def _draw(
    potential: Potential, group: Array, fields: Array, draws: int, rng: Rng
) -> tuple[Array, Array]:
    """Draw a group's paths under its own `fields` (batch, chains × k, rows).

    Returns frequency × the draws' shares (batch, joint states, rows), and the chains' counts.
    """
    states = _states(len(group), potential.k)
    table = states @ fields
    table += by_row(_within(potential, group), potential.patterns)
    by_chain = states.reshape(len(states), len(group), -1).swapaxes(0, 1)
    moves = (by_chain @ potential.log_transitions[:, group] @ by_chain.mT).sum(axis=1)
    rows, paths = (potential.edges, potential.frequencies), np.full(len(potential.edges) - 1, draws)
    _, pairs = approximate_chain.draw(table, np.ascontiguousarray(moves), *rows, paths, rng)
    return table, by_chain.mT @ pairs[:, None] @ by_chain
