"""A scan of the likelihood of a model with one effect in each group, to start at its highest peak.

At each ratio of the effects' variance to σ², both β and σ² have closed forms. There may be two
peaks, if slopes within groups differ from those between them or if groups are very unequal.
"""

from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.effects import Equations, eliminate
from emvb.kernels.linalg import whiten

#: The peak is that of a polynomial through so many points on either side of the best one.
_SIDE = 6
_TO_POWERS = np.linalg.inv(np.vander(np.linspace(-1, 1, 2 * _SIDE + 1)))
#: Numbers that one batch of ratios may hold, and the most columns that are worth a scan.
_CELLS, MOST_COLUMNS = 2**18, 200


class Peak(NamedTuple):
    """The best point of a scan.

    Attributes:
        coefficients: (p,) β.
        is_exact: Whether it lies well inside the range, where it is found to many digits.
    """

    coefficients: Array
    effect_variance: float
    residual_variance: float
    is_exact: bool

    def pack(self) -> Array:
        return np.append(self.coefficients, self[1:])

    @classmethod
    def unpack(cls, packed: Array) -> "Peak":
        return cls(packed[:-3], packed[-3], packed[-2], bool(packed[-1]))


def log_ratios(size: float) -> Array:
    """Where to look, for groups of about `size` rows."""
    return np.arange(-7, 13, 0.5) - np.log(size)


def sums(grid: Array, equations: Equations, within: Array) -> tuple[Array, Array]:
    """At each ln ratio, σ² [x r]ᵀ V⁻¹ [x r] and ln |V / σ²|, for residuals r of covariance V."""
    groups, q, _ = equations.roots.shape
    loadings = np.exp(grid / 2)[:, None, None] * np.eye(q)
    grams, log_dets = np.empty((len(grid), *within.shape)), np.empty(len(grid))
    for start in range(0, len(grid), batch := 1 + _CELLS // equations.roots.size):
        some = slice(start, start + batch)
        found = eliminate(equations, np.ones(groups), loadings[some], len(within))
        grams[some], log_dets[some] = found.gram + within, found.log_dets.sum(axis=1)
    return grams, log_dets


def peak(grid: Array, n: float, grams: Array, log_dets: Array) -> Peak | None:
    """From the `sums` of all n rows; None if the likelihood still rises at the largest ratio."""
    factors, _ = whiten(grams)
    values = n * np.log(factors[:, -1, -1]) - log_dets / 2
    if not np.isfinite(values).all() or (best := int(values.argmax())) == len(grid) - 1:
        return None
    place, factor, is_exact = grid[best], factors[best], False
    if _SIDE <= best < len(grid) - _SIDE:
        near = slice(best - _SIDE, best + _SIDE + 1)
        turns = np.roots(np.polyder(_TO_POWERS @ (values[near] - values[best])))
        if len(turns := turns[(turns.imag == 0) & (np.abs(turns) < 1 / _SIDE)].real) == 1:
            weights, is_exact = (np.vander(turns, 2 * _SIDE + 1) @ _TO_POWERS)[0], True
            place, (factor, _) = weights @ grid[near], whiten(grams[near].T @ weights)
    # The last row of the factor is (−β, 1) over the root of the residual sum of squares.
    variance = factor[-1, -1] ** -2 / n
    return Peak(-factor[-1, :-1] / factor[-1, -1], variance * np.exp(place), variance, is_exact)
