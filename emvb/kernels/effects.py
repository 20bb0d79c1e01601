"""Summing out Gaussian effects that each belong to one group.

Group i has the effects u ~ N(0, I) and, once its rows are rotated, q equations

    Bᵢ γ = Rᵢ L u + noise of variance 1,

where γ holds everything else in the linear predictor. With F = Rᵢ L, summing out u leaves Bᵢ γ
with the covariance Mᵢ = I + F Fᵀ.
"""

from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import invert_cholesky
from emvb.kernels.simd import helper, kernel


class Equations(NamedTuple):
    """Every group's Rᵢ and Bᵢ.

    Attributes:
        roots: (groups, q, q) the upper triangular Rᵢ.
        pointer, columns: The columns of Bᵢ that are not 0 are `columns[pointer[i]:pointer[i + 1]]`,
            in rising order.
        values: (entries, q) those columns.
    """

    roots: Array
    pointer: Array
    columns: Array
    values: Array


class Eliminated(NamedTuple):
    """What is left once every u is summed out.

    Attributes:
        gram: (batch, size of γ, size of γ) Σ Bᵢᵀ Mᵢ⁻¹ Bᵢ.
        log_dets: (batch, groups) ln |Mᵢ|.
        gains: (batch, groups, q, q) Fᵀ Mᵢ⁻¹, which takes Bᵢ γ to the mean of u.
        shrinkage: (batch, groups, q, q) Fᵀ Mᵢ⁻¹ F = I − the covariance of u given γ.
    """

    gram: Array
    log_dets: Array
    gains: Array
    shrinkage: Array


def eliminate(equations: Equations, copies: Array, loadings: Array, size: int) -> Eliminated:
    """For L = `loadings` (batch, q, q) and a γ of this size. Each group counts `copies` times."""
    batch, shape = len(loadings), equations.roots.shape
    gains, shrinkage = np.empty((2, batch, *shape))
    found = Eliminated(np.zeros((batch, size, size)), np.empty((batch, shape[0])), gains, shrinkage)
    _eliminate(*equations, copies, loadings, *found)
    return found


def substitute(
    equations: Equations, found: Eliminated, centre: Array, spread: Array
) -> tuple[Array, Array]:
    """The mean of each u (batch, groups, q), and I − its covariance, given the moments of γ.

    Args:
        centre: (batch, size of γ) the mean of γ.
        spread: (batch, r, r) the covariance of its first r entries; the others are known.
    """
    means, shrinkage = np.empty(found.gains.shape[:3]), found.shrinkage.copy()
    _substitute(*equations[1:], found.gains, centre, spread, means, shrinkage)
    return means, shrinkage


@helper
def _whiten_group(roots: Array, i: int, loadings: Array, member: int, f: Array, w: Array) -> float:
    """Set f = Rᵢ L and w = the inverse Cholesky factor of I + f fᵀ, and return ln |I + f fᵀ|."""
    q = len(f)
    for a in range(q):
        for b in range(q):
            total = 0.0
            for c in range(a, q):
                total += roots[i, a, c] * loadings[member, c, b]
            f[a, b] = total
        for b in range(a + 1):
            total = 1.0 if a == b else 0.0
            for c in range(q):
                total += f[a, c] * f[b, c]
            w[a, b] = total
    return invert_cholesky(w, q)


@kernel
def _eliminate(
    roots: Array,
    pointer: Array,
    columns: Array,
    values: Array,
    copies: Array,
    loadings: Array,
    gram: Array,
    log_dets: Array,
    gains: Array,
    shrinkage: Array,
) -> None:
    q = roots.shape[1]
    f, w, wf = np.empty((q, q)), np.empty((q, q)), np.empty((q, q))
    white = np.empty((gram.shape[1], q))
    for member in range(len(loadings)):
        for i in range(len(roots)):
            log_dets[member, i] = _whiten_group(roots, i, loadings, member, f, w)
            for a in range(q):
                for b in range(q):
                    total = 0.0
                    for c in range(a + 1):
                        total += w[a, c] * f[c, b]
                    wf[a, b] = total
            for a in range(q):
                for b in range(q):
                    gain = shrunk = 0.0
                    for c in range(q):
                        gain += wf[c, a] * w[c, b]
                        shrunk += wf[c, a] * wf[c, b]
                    gains[member, i, a, b], shrinkage[member, i, a, b] = gain, shrunk
            first = pointer[i]
            for j in range(pointer[i + 1] - first):
                for a in range(q):
                    total = 0.0
                    for c in range(a + 1):
                        total += w[a, c] * values[first + j, c]
                    white[j, a] = total
                for k in range(j + 1):
                    total = 0.0
                    for a in range(q):
                        total += white[j, a] * white[k, a]
                    gram[member, columns[first + j], columns[first + k]] += copies[i] * total
        for j in range(gram.shape[1]):
            for k in range(j):
                gram[member, k, j] = gram[member, j, k]


@kernel
def _substitute(
    pointer: Array,
    columns: Array,
    values: Array,
    gains: Array,
    centre: Array,
    spread: Array,
    means: Array,
    shrinkage: Array,
) -> None:
    q, uncertain = values.shape[1], spread.shape[1]
    pull, seen, passed = np.empty(q), np.empty(q), np.empty((centre.shape[1], q))
    for member in range(len(gains)):
        for i in range(gains.shape[1]):
            first, count = pointer[i], 0
            for a in range(q):
                total = 0.0
                for j in range(first, pointer[i + 1]):
                    total += values[j, a] * centre[member, columns[j]]
                seen[a] = total
            for a in range(q):
                total = 0.0
                for c in range(q):
                    total += gains[member, i, a, c] * seen[c]
                means[member, i, a] = total
            while first + count < pointer[i + 1] and columns[first + count] < uncertain:
                for a in range(q):
                    total = 0.0
                    for c in range(q):
                        total += gains[member, i, a, c] * values[first + count, c]
                    passed[count, a] = total
                count += 1
            for j in range(count):
                for a in range(q):
                    total = 0.0
                    for k in range(count):
                        total += (
                            spread[member, columns[first + j], columns[first + k]] * passed[k, a]
                        )
                    pull[a] = total
                for a in range(q):
                    for b in range(q):
                        shrinkage[member, i, a, b] -= passed[j, a] * pull[b]
