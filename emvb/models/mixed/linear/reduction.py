"""Rows reduced to what the Gaussian likelihood needs, so that no iteration sees them again.

The grouping with the most effects is the inner one. Each of its groups' rows are rotated so that
only q of them involve its effects, and the others are summed into one Gram matrix. Nothing is
subtracted, so the residual variance may be a tiny share of that between groups.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.data.design import Matrices
from emvb.kernels.effects import Equations, eliminate
from emvb.models.mixed.base import numbered

#: A column of z that has this share of its length left within a group adds no direction there.
_SPENT = 1e-10


class Groups(NamedTuple):
    """The groups of one grouping.

    Attributes:
        codes: (rows,) each row's group.
        copies: (groups,) the frequency of the unit that each is in.
        total: The sum of those.
        grams: (groups, q, q) zᵀ z.
        columns: Where their effects are in γ, unless they are the inner ones.
    """

    codes: Array
    copies: Array
    total: float
    grams: Array
    columns: slice


class Reduced(NamedTuple):
    """In terms of γ = (−the other groupings' effects, −β, 1).

    Attributes:
        equations: The rotated rows that involve the inner effects.
        within: The Gram matrix of the rotated rows that do not involve the inner effects.
        n: The number of observations.
    """

    equations: Equations
    within: Array
    groups: Sequence[Groups]
    n: float


def project(z: Array, dense: Array, codes: Array) -> tuple[Array, Array, Array, Array]:
    """Gram-Schmidt within each group: z = Q R, and dense = Q B + what is left.

    From z (q, rows) and dense (c, rows): Q (q, rows), R (groups, q, q), B (groups, c, q) and the
    remainder (c, rows). Q has zeros where a group's z has no further direction.
    """
    q, count = len(z), int(codes.max()) + 1
    work, parts = np.concatenate([z, dense]), np.zeros((count, q, q + len(dense)))
    for a in range(q):
        length = np.sqrt(np.bincount(codes, work[a] ** 2))
        is_new = length > _SPENT * np.linalg.norm(parts[:, :a, a], axis=1)
        parts[:, a, a] = length * is_new
        work[a] *= np.divide(1, length, out=np.zeros(count), where=is_new)[codes]
        for j in range(a + 1, len(work)):
            parts[:, a, j] = share = np.bincount(codes, work[a] * work[j])
            work[j] -= share[codes] * work[a]
    return work[:q], parts[:, :, :q].copy(), parts[:, :, q:].mT.copy(), work[q:]


def reduce_rows(rows: Matrices, copies: Array, inner: int) -> Reduced:
    """Reduce rows whose units have the frequencies `copies` (rows,)."""
    scale = np.sqrt(rows.repeats)
    z, codes = [each.T * scale for each in rows.z], list(map(numbered, rows.groups))
    dense = np.concatenate([rows.x.T, [rows.y - rows.offset]]) * scale
    directions, roots, values, left = project(z[inner], dense, codes[inner])

    groups, size = [], 0
    for g, own in enumerate(codes):
        each = np.empty(own.max() + 1)
        each[own] = copies
        grams = roots.mT @ roots if g == inner else _products(z[g], z[g], own, len(each))
        width = 0 if g == inner else len(each) * len(z[g])
        groups.append(Groups(own, each, each.sum(), grams, slice(size, size := size + width)))

    (count, c, q), within = values.shape, (left * copies) @ left.T
    columns = np.arange(count * c) % c + size
    equations = Equations(roots, np.arange(count + 1) * c, columns, values.reshape(-1, q))
    if size:
        others = [(z[g], own) for g, own in enumerate(groups) if g != inner]
        places = np.concatenate(
            [
                own.columns.start + own.codes * len(z) + np.arange(len(z))[:, None]
                for z, own in others
            ]
        )
        entries = np.concatenate([z for z, _ in others])
        equations = _widened(equations, directions, codes[inner], places, entries)
        own, across = _gram(places, entries, copies, left, size)
        # With L = 0, elimination gives the Gram matrix of the rows that involve the inner effects.
        taken = eliminate(equations, groups[inner].copies, np.zeros((1, q, q)), size + c).gram
        within = np.block([[own - taken[0, :size, :size], across], [across.T, within]])
    return Reduced(equations, within, groups, float(copies @ rows.repeats))


def _products(left: Array, right: Array, codes: Array, count: int) -> Array:
    """(count, a, b) Σ left rightᵀ over the rows of each code, from (a, rows) and (b, rows)."""
    sums = [[np.bincount(codes, one * other, count) for other in right] for one in left]
    return np.array(sums).transpose(2, 0, 1)


def _widened(
    equations: Equations, directions: Array, codes: Array, places: Array, entries: Array
) -> Equations:
    """With columns for the other groupings' effects, on which rows have `entries` at `places`."""
    roots, pointer, columns, values = equations
    width, groups = columns[-1] + 1, np.arange(len(roots)).repeat(np.diff(pointer))
    cells, slots = np.unique(codes * width + places, return_inverse=True)
    shares = sum(
        _products(directions, entry[None], slot, len(cells))[:, :, 0]
        for entry, slot in zip(entries, slots, strict=True)
    )
    cells = np.append(cells, groups * width + columns)
    cells = cells[order := np.argsort(cells, kind="stable")]
    pointer = np.searchsorted(cells, np.arange(len(pointer)) * width)
    return Equations(roots, pointer, cells % width, np.vstack([shares, values])[order])


def _gram(
    places: Array, entries: Array, copies: Array, dense: Array, size: int
) -> tuple[Array, Array]:
    """Zᵀ Z and Zᵀ denseᵀ, for a Z (rows, size) that has `entries` at `places`, both (m, rows)."""
    own, across = np.zeros(size**2), np.zeros((size, len(dense)))
    for place, entry in zip(places, entries * copies, strict=True):
        own += np.bincount((place * size + places).ravel(), (entry * entries).ravel(), size**2)
        across += _products(entry[None], dense, place, size)[:, 0]
    return own.reshape(size, size), across
