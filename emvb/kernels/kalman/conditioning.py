"""The small-matrix steps that the Kalman filter and smoother share, and the room for them.

Numba's cache does not see edits to this file: delete `kalman/__pycache__` after making one.
"""

import math

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import helper, kernel

#: A covariance has settled when a step changes it by no more than rounding might.
_ROUNDING = 4e-15


def room(d: int, k: int) -> tuple[Array, Array, Array]:
    """Some k × k matrices, the gains of a row's cells, and some rows of k."""
    return np.zeros((8, k, k)), np.zeros((d, k + 1)), np.zeros((2, 1, k))


@helper
def multiply(left: Array, right: Array, product: Array) -> None:
    """product = left rightᵀ."""
    for i in range(len(left)):
        for j in range(len(right)):
            product[i, j] = dot(left, i, right, j)


@helper
def dot(left: Array, i: int, right: Array, j: int) -> float:
    total = 0.0
    for c in range(left.shape[1]):
        total += left[i, c] * right[j, c]
    return total


@helper
def settle(old: Array, new: Array) -> bool:
    """Copy the lower triangle of `new` to both of `old`'s, and say whether it had settled."""
    settled = True
    for i in range(len(new)):
        for j in range(i + 1):
            settled &= (new[i, j] - old[i, j]) ** 2 <= _ROUNDING**2 * new[i, i] * new[j, j]
            old[i, j] = old[j, i] = new[i, j]
    return settled


@helper
def deflate(x: Array, p: Array, q: Array, j: int, size: float, work: Array) -> None:
    """X ← (I − p qᵀ) X (I − q pᵀ) + size p pᵀ, with row j of p and of q.

    This is Joseph's form. Its second factor removes the rounding error that the first one leaves,
    which keeps X positive and accurate when a cell is far more precise than its forecast.
    """
    for i in range(len(x)):
        along = dot(x, i, q, j)
        for c in range(len(x)):
            x[i, c] -= along * p[j, c]
    for c in range(len(x)):
        along = -size * p[j, c]
        for i in range(len(x)):
            along += q[j, i] * x[i, c]
        work[0, c] = along
    for i in range(len(x)):
        for c in range(i + 1):
            x[i, c] = x[c, i] = x[i, c] - p[j, i] * work[0, c]


@kernel
def observe(
    covariance: Array, loadings: Array, noise: Array, row: Array, gains: Array, work: Array
) -> float:
    """Condition on a row's cells in turn, and return ln of the density's height at its mean.

    A cell's row of `gains` becomes its gain K, and then 1 / F, the precision of its innovation.
    """
    k, height = len(covariance), 0.0
    for j in range(len(row)):
        if np.isnan(row[j]):
            continue
        variance = noise[j]
        for i in range(k):
            gains[j, i] = dot(covariance, i, loadings, j)
            variance += gains[j, i] * loadings[j, i]
        gains[j, k] = 1 / variance if noise[j] >= 0 else np.nan
        for i in range(k):
            gains[j, i] *= gains[j, k]
        deflate(covariance, gains, loadings, j, noise[j], work)
        height += math.log(gains[j, k] / (2 * math.pi)) / 2
    return height
