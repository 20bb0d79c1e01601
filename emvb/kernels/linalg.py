"""Cholesky factors of many small matrices, with NaN rather than an error for a bad one.

One collapsed restart must not stop the others in its batch, which rules out `numpy.linalg`.
"""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import helper, kernel

#: Above this size LAPACK is faster, in spite of a Python call for each matrix.
_LARGE = 40


@helper
def invert_cholesky(work: Array, size: int) -> float:
    """Overwrite A = L Lᵀ, in the corner of `work`, with L⁻¹, and return ln |A|."""
    log_det = 0.0
    for i in range(size):
        for j in range(i + 1):
            remainder = work[i, j]
            for c in range(j):
                remainder -= work[i, c] * work[j, c]
            if j < i:
                work[i, j] = remainder / work[j, j]
            else:
                pivot = remainder if remainder > 0 else np.nan
                work[i, i] = np.sqrt(pivot)
                log_det += np.log(pivot)
    for i in range(size):
        work[i, i] = 1 / work[i, i]
        for c in range(i):
            multiple = -work[i, c] * work[i, i]
            work[i, c] = 0.0
            for j in range(c + 1):
                work[i, j] += multiple * work[c, j]
        for j in range(i + 1, size):
            work[i, j] = 0.0
    return log_det


@kernel
def _whiten(matrices: Array) -> Array:
    log_dets = np.empty(len(matrices))
    for m in range(len(matrices)):
        log_dets[m] = invert_cholesky(matrices[m], matrices.shape[1])
    return log_dets


def _whiten_large(matrices: Array) -> Array:
    from scipy.linalg import lapack

    log_dets = np.full(len(matrices), np.nan)
    for m, matrix in enumerate(matrices):
        # LAPACK sees the transpose, so its upper triangle is our lower one.
        root, failure = lapack.dpotrf(matrix.T, lower=0, overwrite_a=1)
        if failure or not np.isfinite(root.diagonal()).all():
            matrix[:] = np.nan
            continue
        log_dets[m] = 2 * np.log(root.diagonal()).sum()
        matrix[:] = lapack.dtrtri(root, lower=0, overwrite_c=1)[0].T
    return log_dets


def whiten(matrices: Array) -> tuple[Array, Array]:
    """For each A in (..., b, b): the lower triangular W with A⁻¹ = Wᵀ W, and ln |A|."""
    factors = np.array(matrices, dtype=np.float64, order="C")
    solve = _whiten if factors.shape[-1] <= _LARGE else _whiten_large
    log_dets = solve(factors.reshape(-1, *factors.shape[-2:]))
    return factors, log_dets.reshape(factors.shape[:-2])


def invert(matrices: Array) -> Array:
    """The inverse of each positive definite matrix in (..., b, b)."""
    factors, _ = whiten(matrices)
    return factors.mT @ factors


def diagonal(matrices: Array) -> Array:
    """The diagonal of each matrix in (..., b, b)."""
    return matrices.diagonal(axis1=-2, axis2=-1)


def outer(left: Array, right: Array) -> Array:
    """The outer product of each pair of vectors in (..., b)."""
    return left[..., :, None] * right[..., None, :]
