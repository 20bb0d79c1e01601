"""Rows reduced to what the Gaussian likelihood needs, so that no iteration sees them again.

The grouping with the most effects is the inner one. Each of its groups' rows are rotated so that
only q of them involve its effects, and the others are summed into one Gram matrix. Nothing is
subtracted, so the residual variance may be a tiny share of that between groups.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.data import Data
from emvb.data.design import Matrices
from emvb.kernels.linalg import diagonal, outer
from emvb.models.mixed.base import numbered
from emvb.models.mixed.effects import Effects

#: A column of z that has this share of its length left within a group adds no direction there.
_SPENT = 1e-10


class Groups(NamedTuple):
    """The groups of one grouping.

    Attributes:
        codes: (rows,) each row's group.
        copies: (groups,) the frequency of the unit that each is in.
        grams: (groups, q, q) zᵀ z.
        columns: Where their effects are in γ, unless they are the inner ones.
    """

    codes: Array
    copies: Array
    grams: Array
    columns: slice


class Reduced(NamedTuple):
    """In terms of γ = (−the other groupings' effects, −β, 1): see `kernels.effects`.

    Attributes:
        within: The Gram matrix of the rotated rows that do not involve the inner effects.
        n: The number of observations.
    """

    roots: Array
    pointer: Array
    columns: Array
    values: Array
    within: Array
    groups: Sequence[Groups]
    n: float


def project(z: Array, dense: Array, codes: Array) -> tuple[Array, Array, Array, Array]:
    """Gram-Schmidt within each group: z = Q R, and dense = Q B + what is left.

    From z (q, rows) and dense (c, rows): Q (q, rows), R (groups, q, q), B (groups, c, q) and the
    remainder (c, rows). Q has zeros where a group's z has no further direction.
    """
    q, count = len(z), int(codes.max()) + 1
    work, parts = np.concatenate([z, dense]), np.zeros((count, q, q + len(dense)))
    for a in range(q):
        length = np.sqrt(np.bincount(codes, work[a] ** 2))
        is_new = length > _SPENT * np.linalg.norm(parts[:, :a, a], axis=1)
        parts[:, a, a] = length * is_new
        work[a] *= np.divide(1, length, out=np.zeros(count), where=is_new)[codes]
        for j in range(a + 1, len(work)):
            parts[:, a, j] = share = np.bincount(codes, work[a] * work[j])
            work[j] -= share[codes] * work[a]
    return work[:q], parts[:, :, :q].copy(), parts[:, :, q:].mT.copy(), work[q:]


def reduce_rows(rows: Matrices, copies: Array, inner: int) -> Reduced:
    """Reduce rows whose units have the frequencies `copies` (rows,)."""
    scale = np.sqrt(rows.repeats)
    z, codes = [each.T * scale for each in rows.z], list(map(numbered, rows.groups))
    dense = np.concatenate([rows.x.T, [rows.y - rows.offset]]) * scale
    directions, roots, values, left = project(z[inner], dense, codes[inner])

    groups, size = [], 0
    for g, own in enumerate(codes):
        each = np.empty(own.max() + 1)
        each[own] = copies
        grams = roots.mT @ roots if g == inner else _grams(z[g], own)
        width = 0 if g == inner else len(each) * len(z[g])
        groups.append(Groups(own, each, grams, slice(size, size := size + width)))

    (count, c, q), within = values.shape, (left * copies) @ left.T
    pointer, columns = np.arange(count + 1) * c, np.tile(np.arange(c), count)
    values = values.reshape(-1, q)
    if size:
        from scipy import sparse

        others = sparse.hstack(
            [_spread(z[g], codes[g]) for g in range(len(z)) if g != inner]
        ).tocsr()
        shared, weighted = _spread(directions, codes[inner]).T @ others, others.T * copies
        own = weighted @ others - (shared.T * groups[inner].copies.repeat(q)) @ shared
        across = weighted @ left.T
        within = np.block([[own.toarray(), across], [across.T, within]])
        last = sparse.bsr_array((values[:, :, None], columns, pointer), shape=(count * q, c))
        whole = sparse.hstack([shared, last]).tobsr(blocksize=(q, 1))
        whole.sort_indices()
        pointer, columns = whole.indptr.astype(np.intp), whole.indices.astype(np.intp)
        values = np.ascontiguousarray(whole.data[:, :, 0])
    return Reduced(roots, pointer, columns, values, within, groups, float(copies @ rows.repeats))


def _grams(z: Array, codes: Array) -> Array:
    products = outer(z.T, z.T).reshape(len(codes), -1)
    sums = np.array([np.bincount(codes, column) for column in products.T])
    return sums.T.reshape(-1, len(z), len(z))


def _spread(z: Array, codes: Array) -> Array:
    """z (q, rows) as a sparse matrix (rows, groups × q)."""
    from scipy import sparse

    q, rows = z.shape
    columns = (codes[:, None] * q + np.arange(q)).ravel()
    return sparse.csr_array((z.T.ravel(), columns, np.arange(rows + 1) * q))


def rough_fit(effects: Effects, data: Data) -> Parameters:
    """Least squares for β, and the residuals' sd about it and within the groups."""
    each, n = effects.passes(data), data.n
    # The columns are orthonormal. A second round removes what rounding left of a distant mean.
    [products] = each(lambda rows: (rows.weights * (rows.y - rows.offset) @ rows.x,))
    estimate = np.sum(products, axis=0) / n
    *sums, roots = each(partial(_about, estimate))
    products, ranks = (np.sum(own, axis=0) for own in sums)
    estimate, squares = (
        estimate + products[:-1] / n,
        products[-1] - products[:-1] @ products[:-1] / n,
    )
    root = np.concatenate(roots)
    axes, sizes, _ = np.linalg.svd(root[:, :-1], full_matrices=False)
    axes = axes[:, sizes**2 > 1e-12 * n]
    left, freedom = root[:, -1] - axes @ (root[:, -1] @ axes), n - ranks.max() - axes.shape[1]
    spread = np.sqrt(max(squares, 0) / n)
    noise = np.sqrt(left @ left / freedom) if freedom > 0.5 else spread
    return {"least_squares": estimate, "residual_sd": np.array([spread, noise])}


def _about(estimate: Array, rows: Matrices) -> tuple[Array, Array, Array]:
    """For the residuals r: [x r]ᵀ r, each grouping's rank, and a root of [x r] within groups."""
    scale, ranks = np.sqrt(rows.weights), []
    left = np.concatenate([rows.x.T, [rows.y - rows.offset - rows.x @ estimate]]) * scale
    products = left @ left[-1]
    for z, codes in zip(rows.z, rows.groups, strict=True):
        _, roots, _, left = project(z.T * scale, left, numbered(codes))
        ranks.append(np.count_nonzero(diagonal(roots)))
    return products, np.array(ranks), np.linalg.qr(left.T, mode="r")
