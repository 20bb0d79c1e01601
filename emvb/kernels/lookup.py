"""Sums through a table of indices `codes` (columns, rows), of unsigned integers."""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import kernel


@kernel
def gather(entries: Array, codes: Array) -> Array:
    """(m, rows) the sum over columns of each row's entries (m, size)."""
    columns, rows = codes.shape
    table = np.empty((len(entries), rows))
    for m in range(len(entries)):
        own, sums = entries[m], table[m]
        for t in range(rows):
            sums[t] = own[codes[0, t]] if columns % 2 else 0.0
        for c in range(columns % 2, columns, 2):
            for t in range(rows):
                sums[t] += own[codes[c, t]] + own[codes[c + 1, t]]
    return table


@kernel
def scatter(weights: Array, codes: Array, size: int) -> Array:
    """(m, size) the total of the weights (m, rows) that fall on each entry."""
    columns, rows = codes.shape
    sums = np.zeros((len(weights), size))
    for m in range(len(weights)):
        own, totals = weights[m], sums[m]
        for c in range(0, columns - 1, 2):
            for t in range(rows):
                weight = own[t]
                totals[codes[c, t]] += weight
                totals[codes[c + 1, t]] += weight
        for t in range(rows if columns % 2 else 0):
            totals[codes[columns - 1, t]] += own[t]
    return sums
