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

#: In clear-cut clusters, the most of a component's rows that others may claim.
_SHARED = 0.04
#: The fewest rows in each, and the fewest for each of its parameters without a prior and with one.
_ROWS, _ROWS_EACH, _ROWS_EACH_UNDER_PRIOR = 20, 2, 10


def is_clear_cut(starts: Partitions, q: Array) -> bool:
    """Whether each component is one sizeable bump, apart from the rest, so that no move can help.

    Freeing a component would merge two distinct clusters, and there is none to split with it.
    """
    joint, weighted = starts.joint, q * starts.weights
    each = _ROWS_EACH_UNDER_PRIOR if _can_empty(starts) else _ROWS_EACH
    return bool(
        len(joint.classes) == 1
        and weighted.sum(axis=1).min() >= max(_ROWS, each * joint.size / joint.k)
        and _shared(weighted, q).max() < _SHARED
        and all(_is_one_bump(starts, weights) for weights in weighted)
    )


def propose(starts: Partitions, q: Array, count: int) -> list[Guess]:
    """About `count` moves from q (k, rows), the likeliest to help first."""
    rng, joint, weighted = starts.rng, starts.joint, q * starts.weights
    sizes = weighted.sum(axis=1)
    used, unused = np.flatnonzero(sizes >= UNUSED), np.flatnonzero(sizes < UNUSED)
    spare = used[np.argsort(-_shared(weighted, q)[used], kind="stable")]
    crowded = used[np.argsort([-_misfit(starts, weighted[j]) for j in used], kind="stable")]

    moves: list[Guess] = [lambda: q]
    # A fixed block can tell components apart, and then it matters which has which rows.
    swaps = [(i, j) for a, b in combinations(joint.classes, 2) for i in a for j in b]
    moves += [
        partial(_swap, q, *swaps[index]) for index in rng.permutation(len(swaps))[: 4 * count]
    ]
    if len(used) > 1 and _can_empty(starts):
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


def _can_empty(starts: Partitions) -> bool:
    """Whether a prior can hold an unused component, so that a merge alone may be a gain."""
    return any(block.role.uses_prior for block in starts.joint.blocks.values())


def _shared(weighted: Array, q: Array) -> Array:
    """(k,) the share of each component's rows that other components also claim."""
    return np.vecdot(weighted, 1 - q) / np.maximum(weighted.sum(axis=1), UNUSED)


def _principal(starts: Partitions, weights: Array, axes: int) -> tuple[Array, Array]:
    """The points about their weighted mean, and their coordinates along the longest `axes`."""
    centred = starts.points - (starts.points @ weights / weights.sum())[:, None]
    scatter = centred * weights @ centred.T
    longest = np.linalg.eigh(np.where(np.isnan(scatter), 0, scatter))[1].T[-axes:]
    return centred, longest * np.sign(longest.sum(axis=1, keepdims=True)) @ centred


def _shape(starts: Partitions, weights: Array, axes: int) -> tuple[Array, Array]:
    """A component's squared skewness and its kurtosis, along each of its longest axes."""
    _, along = _principal(starts, weights, axes)
    squares, shares = along * along, weights / weights.sum()
    m2, m3, m4 = squares @ shares, squares * along @ shares, squares * squares @ shares
    return m3**2 / m2**3, m4 / m2**2


def _misfit(starts: Partitions, weights: Array) -> float:
    """The Jarque-Bera statistic along the longest axis: how unlike a Gaussian a component is."""
    (skew,), (kurtosis,) = _shape(starts, weights, axes=1)
    return float(np.fmax(weights.sum() * (skew + (kurtosis - 3) ** 2 / 4), 0))


def _is_one_bump(starts: Partitions, weights: Array) -> bool:
    """Kurtosis − skewness² is 3 for a Gaussian, and falls to 1 as it parts into two clusters.

    A cluster too small to show in that, or a stray row, shows in the kurtosis itself.
    """
    skew, kurtosis = _shape(starts, weights, axes=5)
    return bool(((kurtosis - skew > 2.1) & (kurtosis < 5)).all())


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
    centred, (along,) = _principal(starts, weights, axes=1)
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
