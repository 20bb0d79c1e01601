"""Square roots of Gram matrices: a few rows with the same sums of products as many."""

from collections.abc import Iterable
from functools import reduce

import numpy as np
from scipy.linalg import lapack

from emvb.arrays import Array

#: Forming products squares the condition number. That is safe while every column keeps this share
#: of its sum of squares after regression on those before it.
_WELL_CONDITIONED = 1e-6


def square_root(rows: Array) -> Array:
    """R with RᵀR = rowsᵀ rows, and no more rows than columns."""
    if len(rows) <= rows.shape[1]:
        return rows
    gram = rows.T @ rows
    root, failure = lapack.dpotrf(gram)
    if not failure and (root.diagonal() ** 2 > _WELL_CONDITIONED * gram.diagonal()).all():
        return root
    return np.linalg.qr(rows, mode="r")


def joint_root(pieces: Iterable[Array]) -> Array:
    """The square root of some pieces stacked, with one piece in memory at a time."""
    return reduce(lambda a, b: square_root(np.vstack([a, b])), map(square_root, pieces))


def singular_axes(matrix: Array) -> tuple[Array, Array, Array]:
    """U, s and V with matrix = U diag(s) Vᵀ, less the axes that are only rounding error.

    The eigenvectors of the smaller Gram matrix take a third of the time of an SVD. They serve
    unless some of its eigenvalues are too small to trust and yet not 0.
    """
    if len(matrix) < matrix.shape[1]:
        right, sizes, left = singular_axes(matrix.T)
        return left, sizes, right
    if matrix.shape[1] > 32:
        squares, right = np.linalg.eigh(matrix.T @ matrix)
        trusted, images = squares > _WELL_CONDITIONED * squares[-1], matrix @ right
        if np.abs(images[:, ~trusted]).max(initial=0) <= 1e-13 * np.sqrt(squares[-1]):
            sizes = np.sqrt(squares[trusted])
            return images[:, trusted] / sizes, sizes, right[:, trusted]
    left, sizes, right = np.linalg.svd(matrix, full_matrices=False)
    real = sizes > 1e-14 * sizes.max(initial=0)
    return left[:, real], sizes[real], right[real].T
