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
from emvb.models.mixed.within import project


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


def reduce_rows(rows: Matrices, copies: Array, inner: int) -> Reduced:
    """Reduce rows whose units have the frequencies `copies` (rows,)."""
    scale = np.sqrt(rows.repeats)
    z, codes = [each.T * scale for each in rows.z], list(map(numbered, rows.groups))
    dense = np.concatenate([rows.x.T, [rows.y - rows.offset]]) * scale
    directions, equations, left = project(z[inner], dense, codes[inner])
    roots, q = equations.roots, len(directions)

    groups, size = [], 0
    for g, own in enumerate(codes):
        each = np.empty(own.max() + 1)
        each[own] = copies
        grams = roots.mT @ roots if g == inner else _products(z[g], z[g], own, len(each))
        width = 0 if g == inner else len(each) * len(z[g])
        groups.append(Groups(own, each, each.sum(), grams, slice(size, size := size + width)))

    within = (left * copies) @ left.T
    if size:
        equations = equations._replace(columns=equations.columns + size)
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
        taken = eliminate(
            equations, groups[inner].copies, np.zeros((1, q, q)), size + len(left)
        ).gram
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
