"""The Gaussian distribution of missing cells, given the rest of their row.

With precision Λ, centred row c, missing part u and observed part o:

    c_u | c_o ~ N(−Λ_uu⁻¹ Λ_uo c_o, Λ_uu⁻¹),    p(x_o) = p(x_o, x̂_u) (2π)^(|u|/2) |Λ_uu|^(−1/2)

so the complete-data kernels serve once the holes are filled with the conditional mean x̂_u. The same
holds under VB with E[Λ] for Λ. Shapes are those of `kernels.gaussian`.
"""

from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import invert_cholesky
from emvb.kernels.simd import helper, kernel


class Gaps(NamedTuple):
    """Incomplete (row, group) pairs, called members, sorted by which cells they lack.

    Attributes:
        groups: (patterns,) the group of columns that each pattern lies in.
        masks: (patterns, b) true where missing.
        edges: (patterns + 1,) where each pattern's members start.
        rows: (members,) each member's row.
        values: (members, b) its cells, with zero where missing.
        holes: (missing cells, 3) row, column and position when listed member by member.
    """

    groups: Array
    masks: Array
    edges: Array
    rows: Array
    values: Array
    holes: Array


def find_gaps(x: Array, b: int) -> Gaps:
    """Sort the incomplete rows of x (d, rows), in groups of b columns, by pattern."""
    cells = x.reshape(-1, b, x.shape[1])
    groups, rows = np.nonzero(np.isnan(cells).any(axis=1))
    values = cells[groups, :, rows]
    order = np.lexsort((*np.packbits(np.isnan(values), axis=1).T, groups))
    groups, rows, values = groups[order], rows[order], values[order]
    masks = np.isnan(values)
    changes = (masks[1:] != masks[:-1]).any(axis=1) | (groups[1:] != groups[:-1])
    starts = np.flatnonzero(np.append(True, changes))
    members, columns = np.nonzero(masks)
    holes = np.column_stack([rows[members], groups[members] * b + columns, np.arange(len(members))])
    values[masks] = 0.0
    by_row = holes[np.argsort(holes[:, 0], kind="stable")]
    return Gaps(groups[starts], masks[starts], np.append(starts, len(rows)), rows, values, by_row)


@helper
def _condition(precision: Array, mask: Array, absent: Array, work: Array) -> tuple[int, float]:
    """List the missing cells, and leave Λ_uu⁻¹ in `work`. Returns |u| and ln |Λ_uu|."""
    size = 0
    for i in range(len(mask)):
        absent[size] = i
        size += mask[i]
    for a in range(size):
        for c in range(a + 1):
            work[a, c] = precision[absent[a], absent[c]]
    log_det = invert_cholesky(work, size)
    for a in range(size):
        for c in range(a + 1):
            product = 0.0
            for i in range(a, size):
                product += work[i, a] * work[i, c]
            work[a, c] = product
    for a in range(size):
        for c in range(a):
            work[c, a] = work[a, c]
    return size, log_det


@kernel
def impute(gaps: Gaps, means: Array, precisions: Array, rows: int) -> tuple[Array, Array]:
    """The centred conditional means (m, holes), and −½ ln |Λ_uu| for each row (m, rows)."""
    components, _, b, _ = precisions.shape
    groups, masks, edges, member_rows, values, holes = gaps
    fills, corrections = np.empty((components, len(holes))), np.zeros((components, rows))
    absent, work, slopes = np.empty(b + 1, np.int64), np.empty((b, b)), np.empty(b)
    for m in range(components):
        position = 0
        for pattern, g in enumerate(groups):
            size, log_det = _condition(precisions[m, g], masks[pattern], absent, work)
            first, last = edges[pattern], edges[pattern + 1]
            for a in range(size):
                for j in range(b):
                    slope = 0.0
                    for c in range(size):
                        slope -= work[a, c] * precisions[m, g, absent[c], j]
                    slopes[j] = 0.0 if masks[pattern, j] else slope
                for member in range(first, last):
                    fill = 0.0
                    for j in range(b):
                        fill += slopes[j] * (values[member, j] - means[m, g * b + j])
                    fills[m, position + (member - first) * size + a] = fill
            for member in range(first, last):
                corrections[m, member_rows[member]] -= 0.5 * log_det
            position += (last - first) * size
    return fills, corrections


@kernel
def add_uncertainty(second: Array, gaps: Gaps, precisions: Array, weights: Array) -> None:
    """Add Σ w Λ_uu⁻¹, the spread of the missing cells about their fills, to second moments."""
    components, _, b, _ = precisions.shape
    groups, masks, edges, member_rows, _, _ = gaps
    absent, work = np.empty(b + 1, np.int64), np.empty((b, b))
    for m in range(components):
        for pattern, g in enumerate(groups):
            size, _ = _condition(precisions[m, g], masks[pattern], absent, work)
            mass = 0.0
            for member in range(edges[pattern], edges[pattern + 1]):
                mass += weights[m, member_rows[member]]
            for a in range(size):
                for c in range(size):
                    second[m, g, absent[a], absent[c]] += mass * work[a, c]
