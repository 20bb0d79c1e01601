"""Products with the sparse matrix Z of one grouping, in which each row loads on one level.

Shapes: `levels` is (rows,), `loadings` (batch, rows, d), and each product has m columns.
"""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import kernel


@kernel
def _to_rows(levels: Array, loadings: Array, effects: Array) -> Array:
    batch, rows, d = loadings.shape
    out = np.zeros((batch, rows, effects.shape[3]))
    for s in range(batch):
        for r in range(rows):
            level = levels[r]
            for i in range(d):
                loading = loadings[s, r, i]
                for j in range(out.shape[2]):
                    out[s, r, j] += loading * effects[s, level, i, j]
    return out


@kernel
def _to_levels(levels: Array, count: int, loadings: Array, values: Array) -> Array:
    batch, rows, d = loadings.shape
    out = np.zeros((batch, count, d, values.shape[2]))
    for s in range(batch):
        for r in range(rows):
            level = levels[r]
            for i in range(d):
                loading = loadings[s, r, i]
                for j in range(out.shape[3]):
                    out[s, level, i, j] += loading * values[s, r, j]
    return out


def _plain(array: Array) -> Array:
    """The one type of array that the kernels are compiled for."""
    flags = array.flags
    return array if flags.c_contiguous and flags.writeable else array.copy()


def to_rows(levels: Array, loadings: Array, effects: Array) -> Array:
    """Z effects: (batch, count, d, m) becomes (batch, rows, m)."""
    return _to_rows(levels, _plain(loadings), _plain(effects))


def to_levels(levels: Array, count: int, loadings: Array, values: Array) -> Array:
    """Zᵀ values: (batch, rows, m) becomes (batch, count, d, m)."""
    return _to_levels(levels, count, _plain(loadings), _plain(values))
