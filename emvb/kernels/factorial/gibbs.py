"""A blocked Gibbs sampler for coupled chains: whole paths of a few chains, given the others'.

One chain alone could seldom hand a contribution over to another, so each sweep deals the chains
into new groups, and draws a group as one chain on its joint states.
"""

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


def sample(potential: Potential, path: Array, draws: int, rng: Rng) -> Expectations:
    """Averages over `draws` sweeps from `path`, as s (batch, M k, rows), which is overwritten.

    A member whose path is NaN has none yet. The rows' terms leave out the transitions, and draws
    have no entropy.
    """
    if len(cold := np.flatnonzero(np.isnan(path[:, 0, 0]))):
        some = potential.take(cold)
        path[cold] = particles.run(some, _PARTICLES, rng).path
        sample(some, fresh := path[cold], _BURN_IN, rng)
        path[cold] = fresh
    result, fields = Expectations.zeros(potential), potential.opened()
    patterns, count = potential.patterns, potential.couplings.shape[1]
    size = max(1, int(np.log(GROUP_STATES + 0.5) / np.log(potential.k)))
    for _ in range(draws):
        for group in np.array_split(
            rng.permutation(potential.chains), -(-potential.chains // size)
        ):
            result.pairs[:, group] += _redraw(potential, fields, path, group, rng)
        pulls = fields + transform(potential.couplings, patterns, path) / 2
        result.terms[...] += np.einsum("bjt,bjt->bt", path, pulls)
        result.marginals[...] += path
        result.products[...] += correlate(path * potential.frequencies, path, patterns, count)
    return Expectations(*(total / draws for total in result))


def _redraw(potential: Potential, fields: Array, path: Array, group: Array, rng: Rng) -> Array:
    """Draw some chains' part of `path`, and return their transition counts."""
    k, patterns, frequencies = potential.k, potential.patterns, potential.frequencies
    own = (group[:, None] * k + np.arange(k)).ravel()
    states = joint_states(range(len(group)), len(group), k)
    by_chain = states.reshape(len(states), -1, k).transpose(1, 0, 2)
    couplings = states @ potential.couplings[:, :, own]
    within = (couplings[..., own] * states).sum(axis=3).mT / 2
    couplings[..., own] = 0.0
    table = transform(couplings, patterns, path) + states @ fields[:, own]
    table += within[..., patterns] if within.shape[2] > 1 else within
    moves = (by_chain @ potential.log_transitions[:, group] @ by_chain.mT).sum(axis=1)
    given = np.ascontiguousarray(table), np.ascontiguousarray(moves), potential.edges, frequencies
    _, pairs = approximate_chain.draw(*given, np.ones(len(potential.edges) - 1, np.int64), rng)
    path[:, own] = states.T @ np.sign(given[0])
    return by_chain.mT @ pairs[:, None] @ by_chain
