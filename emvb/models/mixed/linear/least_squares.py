"""A first fit by least squares, which gives the start and the scale of the default priors."""

from functools import partial

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.data import Data
from emvb.data.design import Matrices
from emvb.kernels.linalg import diagonal
from emvb.models.mixed.base import RIVAL
from emvb.models.mixed.effects import Effects
from emvb.models.mixed.linear import scan
from emvb.models.mixed.within import Within, absorb

#: The slopes within groups make a rival start if they raise the residual variance by this share.
_CONFLICT = 0.5


def rough_fit(effects: Effects, data: Data) -> Parameters:
    """Least squares for β, the residuals' sd about it and within groups, and any other starts."""
    over_parts, n, grid = effects.passes(data), data.n, None
    if effects.is_scalar and len(effects.design.names) <= scan.MOST_COLUMNS:
        grid = scan.log_ratios(n / len(effects.terms[0].present))
    # The columns are orthonormal. A second round removes what rounding left of a distant mean.
    [products] = over_parts(lambda rows: (rows.weights * (rows.y - rows.offset) @ rows.x,))
    estimate = products / n
    roots, *parts = over_parts(partial(_about, estimate, grid), list)
    products, ranks, *scanned = (np.sum(each, axis=0) for each in parts)
    step, within = products[:-1] / n, Within.of(roots, n)
    variance, freedom = max(products[-1] / n - step @ step, 0), n - ranks.max() - within.rank
    noise = within.left / freedom if freedom > 0.5 else variance

    found = {"least_squares": estimate + step, "residual_sd": np.sqrt([variance, noise])}
    if (added := within.step @ within.step) > _CONFLICT * variance:
        found[RIVAL] = np.append(estimate + within.step, added + max(variance - noise, 0))
    if grid is not None and (peak := scan.peak(grid, n, *scanned)):
        found["peak"] = peak._replace(coefficients=estimate + peak.coefficients).pack()
    return found


def _about(estimate: Array, grid: Array | None, rows: Matrices) -> tuple:
    """For residuals r: a root of [x r] within groups, [x r]ᵀ r, the ranks of z, and any scan."""
    residuals = rows.y - rows.offset - rows.x @ estimate
    root, taken = absorb(rows, residuals, rows.weights)
    weighted = rows.weights * residuals
    products = np.append(weighted @ rows.x, weighted @ residuals)
    ranks = [np.count_nonzero(diagonal(equations.roots)) for equations in taken]
    scanned = () if grid is None else scan.sums(grid, taken[0], root.T @ root)
    return root, products, ranks, *scanned
