"""A first fit by least squares, which gives the start and the scale of the default priors."""

from functools import partial

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.data import Data
from emvb.data.design import Matrices
from emvb.kernels.linalg import diagonal
from emvb.models.mixed.base import numbered
from emvb.models.mixed.effects import Effects
from emvb.models.mixed.linear.reduction import project


def rough_fit(effects: Effects, data: Data) -> Parameters:
    """Least squares for β, and the residuals' sd about it and within the groups."""
    over_parts, n = effects.passes(data), data.n
    # The columns are orthonormal. A second round removes what rounding left of a distant mean.
    [products] = over_parts(lambda rows: (rows.weights * (rows.y - rows.offset) @ rows.x,))
    estimate = products / n
    products, ranks, root = over_parts(partial(_about, estimate), np.vstack)
    products, ranks = products.sum(axis=0), ranks.sum(axis=0)
    estimate = estimate + products[:-1] / n
    squares = products[-1] - products[:-1] @ products[:-1] / n
    # Within groups, the residuals are regressed afresh on whatever the groups leave of x.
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
