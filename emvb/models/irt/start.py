"""Slopes to start from, by principal axis factoring of at most a few thousand rows."""

import numpy as np

from emvb.arrays import Array
from emvb.data import Data

_MOST_ROWS, _ROUNDS = 4000, 8
#: A second factor with this share of the first one's variance may have an optimum of its own.
_RIVAL = 0.4


def principal_factors(data: Data, shares: Array, count: int) -> Array:
    """(count, items) correlations with the answers, given each item's share of right ones."""
    rows = slice(None, None, 1 + len(data) // _MOST_ROWS)
    cells, weights = data.cells(rows), data.frequencies(rows)
    gaps = np.where(np.isnan(cells), 0, cells - shares[:, None]) * np.sqrt(weights / weights.sum())
    sds = np.sqrt((gaps**2).sum(axis=1))
    gaps /= np.where(sds > 0, sds, 1)[:, None]
    factors, unexplained = np.zeros((count, len(shares))), 1.0 * (sds > 0)
    for j in range(count):
        # Uneven values, so that a test with half its items reversed does not cancel.
        own = np.linspace(0.3, 0.7, len(shares)) * np.cos(2 * j * np.arange(len(shares)))
        for _ in range(_ROUNDS):
            pull = gaps @ (own @ gaps) - factors @ own @ factors - (unexplained - own**2) * own
            own = (pull / np.sqrt(abs(pull @ own) + 1e-12)).clip(-0.8, 0.8)
        factors[j], unexplained = own, unexplained - own**2
    return factors


def has_rival(factors: Array) -> bool:
    """Whether the items may measure two things, or nothing much."""
    first, *others = np.vecdot(factors, factors)
    return any(other > _RIVAL * first for other in others)


def rough_slopes(factors: Array, shares: Array, count: int) -> Array:
    """(count, items) for abilities along the first factor, and then between it and the last."""
    turns = np.pi * np.arange(count)[:, None] / count
    loadings = np.cos(turns) * factors[0] + np.sin(turns) * factors[-1]
    # From a correlation with a right answer, to one with the normal variable behind it, to logits.
    spread = np.maximum(shares * (1 - shares), 0.01)
    behind = (loadings / (1.6 * np.sqrt(spread)) * (4 * spread) ** 0.2).clip(-0.9, 0.9)
    return np.copysign(np.maximum(np.abs(behind), 0.15), behind) * 1.7 / np.sqrt(1 - behind**2)
