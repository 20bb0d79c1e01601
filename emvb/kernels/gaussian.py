"""Mahalanobis distances and weighted moments, about each component's own mean.

The d columns form `groups` of `b` with no correlation between groups: one group of d for a full
covariance, d groups of one for a diagonal. Shapes, with m running over batch × component:

    x (d, rows)    means (m, d)    factors (m, groups, b, b), lower triangular    tables (m, rows)

`holes` lists the missing cells by row as (row, column, index into `fills`), and `fills` (m, holes)
holds the centred value that each component expects there.
"""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import LANES, helper, kernel, load, splat, spread, store, total

_TILE = 256
# Rows of a tile start at different offsets in a page, so that they do not evict one another.
_STRIDE = _TILE + LANES
# With this many correlated columns, it pays to skip rows whose weight is lost in rounding.
_WIDE = 12
_NEGLIGIBLE = 1e-24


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
        centre = splat(mean[i])
        for t in range(0, size, LANES):
            store(tile, (i, t), load(x, (i, start + t)) - centre)
    while hole < len(holes) and holes[hole, 0] < start + size:
        tile[holes[hole, 1], holes[hole, 0] - start] = fills[holes[hole, 2]]
        hole += 1
    return hole


@kernel
def half_distances(
    table: Array, x: Array, means: Array, factors: Array, offsets: Array, holes: Array, fills: Array
) -> None:
    """Fill the table with offset − ½ ‖W (x − mean)‖²."""
    d, rows = x.shape
    components, groups, b, _ = factors.shape
    tile = _tile(d)
    for m in range(components):
        hole = 0
        for start in range(0, rows, _TILE):
            hole = _centre(tile, x, start, means[m], holes, fills[m], hole)
            size = min(_TILE, rows - start)
            for t in range(0, size, LANES):
                squares = splat(0.0)
                # Columns that stand alone need only this one pass.
                for g in range(groups if b == 1 else 0):
                    z = spread(factors, (m, g, 0, 0)) * load(tile, (g, t))
                    squares += z * z
                store(table, (m, start + t), offsets[m] - 0.5 * squares)
            for g in range(groups if b > 1 else 0):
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


@helper
def _add_products(into: Array, weighted: Array, tile: Array, size: int) -> None:
    """Add Σ_t weighted[i, t] tile[j, t] to into[i, j] for j ≤ i, in one group of columns."""
    b = len(into)
    for i in range(b % 3):
        for j in range(i + 1):
            product = splat(0.0)
            for t in range(0, size, LANES):
                product += load(weighted, (i, t)) * load(tile, (j, t))
            into[i, j] += total(product)
    # Three by two fills the registers. A last odd column is computed twice and counted once.
    for i in range(b % 3, b, 3):
        for j in range(0, i + 3, 2):
            p0 = p1 = p2 = q0 = q1 = q2 = splat(0.0)
            after = min(j + 1, b - 1)
            for t in range(0, size, LANES):
                left, right = load(tile, (j, t)), load(tile, (after, t))
                w = load(weighted, (i, t))
                p0, q0 = p0 + w * left, q0 + w * right
                w = load(weighted, (i + 1, t))
                p1, q1 = p1 + w * left, q1 + w * right
                w = load(weighted, (i + 2, t))
                p2, q2 = p2 + w * left, q2 + w * right
            into[i, j] += total(p0)
            into[i + 1, j] += total(p1)
            into[i + 2, j] += total(p2)
            if after > j:
                into[i, after] += total(q0)
                into[i + 1, after] += total(q1)
                into[i + 2, after] += total(q2)


@helper
def _drop_negligible(tile: Array, own: Array, size: int, floor: float, kept: Array) -> int:
    """If most of a tile's weights are below the floor, close up the rest. Returns the new size."""
    count = 0
    for t in range(size):
        kept[count] = t
        count += not own[t] <= floor
    if 3 * count > size:
        return size
    for i in range(len(tile)):
        for t in range(count):
            tile[i, t] = tile[i, kept[t]]
    for t in range(count):
        own[t] = own[kept[t]]
    store(own, (count,), splat(0.0))
    return -(-count // LANES) * LANES


@kernel
def moments(
    x: Array, means: Array, weights: Array, b: int, holes: Array, fills: Array
) -> tuple[Array, Array, Array]:
    """Σ w (m,), Σ w c (m, d) and Σ w c cᵀ (m, groups, b, b), where c = x − mean."""
    d, rows = x.shape
    components, groups = len(means), d // b
    mass, first = np.zeros(components), np.zeros((components, d))
    second = np.zeros((components, groups, b, b))
    tile, weighted, own, kept = _tile(d), _tile(d), np.empty(_STRIDE), np.empty(_STRIDE, np.uint64)
    for m in range(components):
        hole = 0
        for start in range(0, rows, _TILE):
            hole = _centre(tile, x, start, means[m], holes, fills[m], hole)
            size = min(_TILE, rows - start)
            partial = splat(0.0)
            for t in range(0, size, LANES):
                store(own, (t,), load(weights, (m, start + t)))
                partial += load(own, (t,))
            mass[m] += total(partial)
            if b >= _WIDE:
                size = _drop_negligible(
                    tile, own, size, _NEGLIGIBLE * mass[m] / (start + size), kept
                )
            for i in range(d):
                partial = squares = splat(0.0)
                for t in range(0, size, LANES):
                    centred = load(tile, (i, t))
                    product = load(own, (t,)) * centred
                    partial += product
                    if b == 1:
                        squares += product * centred
                    else:
                        store(weighted, (i, t), product)
                first[m, i] += total(partial)
                if b == 1:
                    second[m, i, 0, 0] += total(squares)
            for g in range(groups if b > 1 else 0):
                _add_products(second[m, g], weighted[g * b :], tile[g * b :], size)
        for g in range(groups):
            for i in range(b):
                for j in range(i):
                    second[m, g, j, i] = second[m, g, i, j]
    return mass, first, second
