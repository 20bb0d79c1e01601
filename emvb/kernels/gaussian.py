"""Mahalanobis distances and weighted moments, about each component's own mean.

The d columns form `groups` of `b` with no correlation between groups: one group of d for a full
covariance, d groups of one for a diagonal. Shapes, with m running over batch × component:

    x (d, rows)    means (m, d)    factors (m, groups, b, b), lower triangular    tables (m, rows)

`holes` lists the missing cells by row as (row, column, index into `fills`), and `fills` (m, holes)
holds the centred value that each component expects there.
"""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import LANES, helper, kernel, load, splat, store, total

_TILE = 256
# Rows of a tile start at different offsets in a page, so that they do not evict one another.
_STRIDE = _TILE + LANES


@helper
def _tile(columns: int) -> Array:
    """Scratch space that starts on a cache line."""
    space = np.zeros(columns * _STRIDE + LANES)
    skip = -(np.int64(space.ctypes.data) // 8) % LANES
    return space[skip : skip + columns * _STRIDE].reshape(columns, _STRIDE)


@helper
def _centre(
    tile: Array, x: Array, start: int, mean: Array, holes: Array, fills: Array, hole: int
) -> int:
    """Put x − mean for the rows from `start` in the tile, and return the next hole to fill."""
    size = min(_TILE, x.shape[1] - start)
    for i in range(len(x)):
        for t in range(0, size, LANES):
            store(tile, (i, t), load(x, (i, start + t)) - mean[i])
    while hole < len(holes) and holes[hole, 0] < start + size:
        tile[holes[hole, 1], holes[hole, 0] - start] = fills[holes[hole, 2]]
        hole += 1
    return hole


@kernel
def half_distances(
    x: Array, means: Array, factors: Array, offsets: Array, holes: Array, fills: Array
) -> Array:
    """The table offset − ½ ‖W (x − mean)‖²."""
    d, rows = x.shape
    components, groups, b, _ = factors.shape
    table, tile = np.empty((components, rows)), _tile(d)
    for m in range(components):
        hole = 0
        for start in range(0, rows, _TILE):
            hole = _centre(tile, x, start, means[m], holes, fills[m], hole)
            size = min(_TILE, rows - start)
            for t in range(0, size, LANES):
                store(table, (m, start + t), splat(offsets[m]))
            for g in range(groups):
                for i in range(b % 4):
                    for t in range(0, size, LANES):
                        z = splat(0.0)
                        for j in range(i + 1):
                            z += factors[m, g, i, j] * load(tile, (g * b + j, t))
                        store(table, (m, start + t), load(table, (m, start + t)) - 0.5 * z * z)
                # Four rows of W at a time share each load of the data.
                for t in range(0, size if b >= 4 else 0, LANES):
                    squares = splat(0.0)
                    for i in range(b % 4, b, 4):
                        z0 = z1 = z2 = z3 = splat(0.0)
                        for j in range(i + 4):
                            centred = load(tile, (g * b + j, t))
                            z0 += factors[m, g, i, j] * centred
                            z1 += factors[m, g, i + 1, j] * centred
                            z2 += factors[m, g, i + 2, j] * centred
                            z3 += factors[m, g, i + 3, j] * centred
                        squares += (z0 * z0 + z1 * z1) + (z2 * z2 + z3 * z3)
                    store(table, (m, start + t), load(table, (m, start + t)) - 0.5 * squares)
    return table


@helper
def _add_products(into: Array, weighted: Array, tile: Array, first: int, size: int) -> None:
    """Add Σ_t weighted[i, t] tile[j, t] to into[i, j] for j ≤ i, in one group of columns."""
    b = len(into)
    for i in range(b % 4):
        for j in range(i + 1):
            product = splat(0.0)
            for t in range(0, size, LANES):
                product += load(weighted, (first + i, t)) * load(tile, (first + j, t))
            into[i, j] += total(product)
    for i in range(b % 4, b, 4):
        for j in range(i + 4):
            p0 = p1 = p2 = p3 = splat(0.0)
            for t in range(0, size, LANES):
                centred = load(tile, (first + j, t))
                p0 += load(weighted, (first + i, t)) * centred
                p1 += load(weighted, (first + i + 1, t)) * centred
                p2 += load(weighted, (first + i + 2, t)) * centred
                p3 += load(weighted, (first + i + 3, t)) * centred
            into[i, j] += total(p0)
            into[i + 1, j] += total(p1)
            into[i + 2, j] += total(p2)
            into[i + 3, j] += total(p3)


@kernel
def moments(
    x: Array, means: Array, weights: Array, b: int, holes: Array, fills: Array
) -> tuple[Array, Array, Array]:
    """Σ w (m,), Σ w c (m, d) and Σ w c cᵀ (m, groups, b, b), where c = x − mean."""
    d, rows = x.shape
    components, groups = len(means), d // b
    mass, first = np.zeros(components), np.zeros((components, d))
    second = np.zeros((components, groups, b, b))
    tile, weighted = _tile(d), _tile(d)
    for m in range(components):
        hole = 0
        for start in range(0, rows, _TILE):
            hole = _centre(tile, x, start, means[m], holes, fills[m], hole)
            size = min(_TILE, rows - start)
            partial = splat(0.0)
            for t in range(0, size, LANES):
                partial += load(weights, (m, start + t))
            mass[m] += total(partial)
            for i in range(d):
                partial = splat(0.0)
                for t in range(0, size, LANES):
                    product = load(weights, (m, start + t)) * load(tile, (i, t))
                    store(weighted, (i, t), product)
                    partial += product
                first[m, i] += total(partial)
            for g in range(groups):
                _add_products(second[m, g], weighted, tile, g * b, size)
        for g in range(groups):
            for i in range(b):
                for j in range(i):
                    second[m, g, j, i] = second[m, g, i, j]
    return mass, first, second
