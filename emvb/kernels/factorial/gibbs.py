"""A blocked Gibbs sampler for coupled chains: whole paths of a few chains, given the others'.

One chain alone could seldom hand a contribution over to another, so each sweep deals the chains
into new groups, and draws a group as one chain on its joint states. If one group holds all the
chains, the draws are independent, and are made together at the cost of a few.
"""

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels import approximate_chain
from emvb.kernels.factorial import particles
from emvb.kernels.factorial.joined import Joined
from emvb.kernels.factorial.potential import Expectations, Potential, transform

#: The most joint states in a group of several chains.
GROUP_STATES = 9
#: A new sampler starts from a path of a filter with so many particles, and discards some sweeps.
_PARTICLES, _BURN_IN = 64, 3


def count_groups(chains: int, k: int) -> int:
    return -(-chains // max(1, int(np.log(GROUP_STATES + 0.5) / np.log(k))))


def sample(potential: Potential, path: Array, draws: int, rng: Rng) -> Expectations:
    """Averages over `draws` sweeps from `path`, as s (batch, M k, rows), which is overwritten.

    A member whose path is NaN has none yet. The rows' terms are their scores alone, without the
    chains' own probabilities, and draws have no entropy.
    """
    if count_groups(potential.chains, potential.k) == 1:
        return _all_at_once(potential, draws, rng)
    if len(cold := np.flatnonzero(np.isnan(path[:, 0, 0]))):
        some = potential.take(cold)
        sample(some, fresh := particles.run(some, _PARTICLES, rng).path, _BURN_IN, rng)
        path[cold] = fresh
    result = Expectations.zeros(potential)
    for _ in range(draws):
        result.pairs[...] += _sweep(potential, path, rng)
        pulls = transform(potential.couplings / 2, potential.patterns, path)
        pulls += potential.fields
        result.terms[...] += np.einsum("bjt,bjt->bt", path, pulls)
        result.marginals[...] += path
        result.products[...] += potential.correlate(path * potential.frequencies, path)
    for total in result:
        total /= draws
    return result


def _sweep(potential: Potential, path: Array, rng: Rng) -> Array:
    """Redraw every chain in `path`, and return the counts of its transitions."""
    counts, order = np.empty(potential.log_transitions.shape), rng.permutation(potential.chains)
    for chains in np.array_split(order, count_groups(potential.chains, potential.k)):
        group = Joined(potential, chains)
        with_others = potential.couplings[:, :, group.entries]
        with_others[..., group.entries] = 0.0
        fields = transform(with_others, potential.patterns, path)
        fields += potential.fields[:, group.entries]
        table, pairs = _draw(group, fields, 1, rng)
        counts[:, chains] = group.counts(pairs)
        path[:, group.entries] = group.states.T @ np.sign(table, out=table)
    return counts


def _all_at_once(potential: Potential, draws: int, rng: Rng) -> Expectations:
    group = Joined.all_of(potential)
    table, pairs = _draw(group, potential.fields, draws, rng)
    terms = np.einsum("bjt,bjt->bt", table, group.within)
    terms *= potential.per_frequency
    result = group.expectations(terms, table, pairs)
    terms += np.einsum("bjt,bjt->bt", result.marginals, potential.fields)
    return result


def _draw(group: Joined, fields: Array, draws: int, rng: Rng) -> tuple[Array, Array]:
    """Frequency × the joint states' shares of some draws, and the counts of their transitions."""
    table, *rest = group.arguments(fields)
    paths = np.full(len(group.potential.edges) - 1, draws)
    return table, approximate_chain.draw(table, *rest, paths, rng)[1]
