"""Quick partitions of points (dimensions, rows), from which fits start."""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import LANES, helper, if_greater, kernel, load, splat, store, total


@helper
def _approach(
    points: Array, centre: Array, label: int, old: Array, new: Array, weights: Array
) -> float:
    """Offer every row a centre. Rows of `old` and `new` are (squared distance, label).

    Returns the weighted sum of the new squared distances.
    """
    cost = splat(0.0)
    for t in range(0, points.shape[1], LANES):
        distance = splat(0.0)
        for i in range(len(points)):
            gap = load(points, (i, t)) - centre[i]
            distance += gap * gap
        nearest = load(old, (0, t))
        store(new, (1, t), if_greater(nearest, distance, label, load(old, (1, t))))
        nearest = if_greater(nearest, distance, distance, nearest)
        store(new, (0, t), nearest)
        cost += nearest * load(weights, (t,))
    return total(cost)


@helper
def _pick(weights: Array, distances: Array, spread: bool, uniform: float) -> int:
    """Draw a row by its weight, times its distance if `spread`. A seed is never drawn again."""
    row, target = 0, 0.0
    for t in range(len(weights)):
        target += uniform * weights[t] * (distances[t] if spread else distances[t] > 0)
    for t in range(len(weights)):
        odds = weights[t] * (distances[t] if spread else distances[t] > 0)
        if odds > 0:
            row, target = t, target - odds
            if target < 0:
                break
    return row


@kernel
def partition(points: Array, weights: Array, uniforms: Array, spread: bool, sweeps: int) -> Array:
    """Label each row by its nearest of k seeds, and then take some of Lloyd's steps.

    `uniforms` is (k, tries). Each seed is the best of its tries, drawn by squared distance from
    the earlier seeds if `spread` (k-means++) and otherwise by weight alone.
    """
    (d, rows), (k, tries) = points.shape, uniforms.shape
    state, trial = np.empty((2, rows)), np.empty((2, rows))
    centres = np.empty((k, d))
    for t in range(rows):
        state[0, t], state[1, t] = np.inf, 0.0
    for j in range(k):
        far, best, lowest = spread and j > 0, 0, np.inf
        for attempt in range(tries if j else 1):
            row = _pick(weights, state[0], far, uniforms[j, attempt])
            tried = _approach(points, points[:, row], j, state, trial, weights) if tries > 1 else 0
            # Ties are common, and must not be broken by rounding that depends on the units.
            if tried < lowest * (1 - 1e-6):
                best, lowest = row, tried
        _approach(points, points[:, best], j, state, state, weights)
    for _ in range(sweeps):
        for j in range(k):
            size = splat(0.0)
            for t in range(0, rows, LANES):
                gap = load(state, (1, t)) - j
                store(trial, (0, t), if_greater(gap * gap, 0.0, 0.0, load(weights, (t,))))
                size += load(trial, (0, t))
            for i in range(d):
                moment = splat(0.0)
                for t in range(0, rows, LANES):
                    moment += load(trial, (0, t)) * load(points, (i, t))
                centres[j, i] = total(moment) / total(size)
        for t in range(0, rows, LANES):
            store(state, (0, t), splat(np.inf))
        for j in range(k):
            _approach(points, centres[j], j, state, state, weights)
    return state[1]
