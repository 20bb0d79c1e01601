"""Square roots of Gram matrices: a few rows with the same sums of products as many."""

from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np
from scipy.linalg import lapack

from emvb.arrays import Array

#: Forming products squares the condition number. That is safe while every column keeps this share
#: of its sum of squares after regression on those before it.
_WELL_CONDITIONED = 1e-6


def square_root(pieces: Callable[[], Iterable[Array]], shape: tuple[int, int]) -> Array:
    """A few rows R with RᵀR = AᵀA. `pieces` gives the rows of A, and may be called twice."""
    rows, columns = shape
    if rows <= columns + 1:
        first, *others = pieces()
        return np.vstack([first, *others]) if others else first
    gram = reduce(np.add, (piece.T @ piece for piece in pieces()))
    root, failure = lapack.dpotrf(gram)
    if not failure and (root.diagonal() ** 2 > _WELL_CONDITIONED * gram.diagonal()).all():
        return root
    return reduce(stacked_root, pieces(), np.empty((0, columns)))


def stacked_root(above: Array, below: Array) -> Array:
    """The square root of two sets of rows together."""
    return np.linalg.qr(np.vstack([above, below]), mode="r")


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
