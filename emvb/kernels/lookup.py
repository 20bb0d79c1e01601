"""Sums through a table of indices `codes` (columns, rows), in which −1 means no entry."""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import kernel


@kernel
def gather(entries: Array, codes: Array) -> Array:
    """(m, rows) the sum over columns of each row's entries (m, size)."""
    table = np.zeros((len(entries), codes.shape[1]))
    for m in range(len(entries)):
        for column in codes:
            for t, code in enumerate(column):
                if code >= 0:
                    table[m, t] += entries[m, code]
    return table


@kernel
def scatter(weights: Array, codes: Array, size: int) -> Array:
    """(m, size) the total of the weights (m, rows) that fall on each entry."""
    sums = np.zeros((len(weights), size))
    for m in range(len(weights)):
        for column in codes:
            for t, code in enumerate(column):
                if code >= 0:
                    sums[m, code] += weights[m, t]
    return sums
