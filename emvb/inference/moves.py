"""Split-and-merge moves: new guesses at the labels, made from those of a local optimum.

A poor optimum usually spends two components where one would do and one where two are needed
(Ueda, Nakano, Ghahramani and Hinton, 2000). A move frees a component and gives it part of another.
"""

from functools import partial
from itertools import combinations

import numpy as np

from emvb.arrays import Array
from emvb.inference.starts import Guess, Partitions
from emvb.protocols import UNUSED


def propose(starts: Partitions, q: Array, count: int) -> list[Guess]:
    """About `count` moves from q (k, rows), the likeliest to help first.

    Where a prior can hold an unused component, merges alone are tried too.
    """
    rng, joint, weighted = starts.rng, starts.joint, q * starts.weights
    sizes = weighted.sum(axis=1)
    used, unused = np.flatnonzero(sizes >= UNUSED), np.flatnonzero(sizes < UNUSED)
    # The share of each component's rows that other components also claim.
    shared = (weighted @ (1 - q).T).diagonal() / np.maximum(sizes, UNUSED)
    spare = used[np.argsort(-shared[used], kind="stable")]
    crowded = used[np.argsort([-_misfit(starts, weighted[j]) for j in used], kind="stable")]

    moves: list[Guess] = [lambda: q]
    # A fixed block can tell components apart, and then it matters which has which rows.
    swaps = [(i, j) for a, b in combinations(joint.classes, 2) for i in a for j in b]
    moves += [
        partial(_swap, q, *swaps[index]) for index in rng.permutation(len(swaps))[: 4 * count]
    ]
    if len(used) > 1 and any(block.role.uses_prior for block in joint.blocks.values()):
        moves += [partial(_merge, starts, q, j) for j in spare[: count // 2]]
    if len(unused):
        pairs = [(unused[0], j) for j in crowded]
    else:
        ranks = sorted(np.ndindex(len(used), len(used)), key=lambda ab: (ab[0] + 1) * (ab[1] + 1))
        pairs = [(spare[a], crowded[b]) for a, b in ranks if spare[a] != crowded[b]]
    for attempt in range(count if pairs else 0):
        (free, full), style = pairs[attempt % len(pairs)], attempt // len(pairs)
        moves.append(partial(_split, starts, q, free, full, style, rng.random(2)))
    return moves


def _moments(starts: Partitions, weights: Array) -> tuple[Array, Array]:
    """The points about their weighted mean, and their coordinate along the longest axis."""
    centred = starts.points - (starts.points @ weights / weights.sum())[:, None]
    _, axes = np.linalg.eigh(np.nan_to_num(centred * weights @ centred.T))
    longest = axes[:, -1]
    return centred, longest * np.sign(longest.sum()) @ centred


def _misfit(starts: Partitions, weights: Array) -> float:
    """The Jarque-Bera statistic along the longest axis: how unlike one bump a component is."""
    _, along = _moments(starts, weights)
    squares = along * along
    m2, m3, m4 = (
        moment @ weights / weights.sum() for moment in (squares, squares * along, squares**2)
    )
    return float(np.nan_to_num(weights.sum() * (m3**2 / m2**3 + (m4 / m2**2 - 3) ** 2 / 4)))


def _swap(q: Array, i: int, j: int) -> Array:
    swapped = q.copy()
    swapped[[i, j]] = q[[j, i]]
    return swapped


def _merge(starts: Partitions, q: Array, free: int) -> Array:
    """Share a component's rows among the others, as they would have had them without it."""
    sizes = q @ starts.weights
    centres = q * starts.weights @ starts.points.T / sizes[:, None]
    distances = np.nan_to_num(((centres - centres[free]) ** 2).sum(axis=1), nan=np.inf)
    distances[free] = np.inf
    rest = q.copy()
    rest[free] = 0
    rest[np.argmin(np.where(sizes >= UNUSED, distances, np.inf))] += 1e-100
    return rest / rest.sum(axis=0)


def _split(
    starts: Partitions, q: Array, free: int, full: int, style: int, uniforms: Array
) -> Array:
    """Hand over half of a component along its longest axis or, later, the rows near one of its."""
    rest = _merge(starts, q, free)
    weights = rest[full] * starts.weights
    centred, along = _moments(starts, weights)
    if style == 0:
        taken = along > 0
    else:
        seed = np.searchsorted(np.cumsum(weights), uniforms[0] * weights.sum())
        distances = ((centred - centred[:, [min(seed, len(weights) - 1)]]) ** 2).sum(axis=0)
        share = 0.05 + 0.45 * uniforms[1]
        taken = distances <= np.quantile(distances, share, weights=weights, method="inverted_cdf")
    rest[free] = rest[full] * taken
    rest[full] -= rest[free]
    return rest
