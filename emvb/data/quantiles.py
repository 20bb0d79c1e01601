"""Exact quantiles of each column, whether or not the rows are all in memory.

They are values that occur in the data, so that a weight and a repeated row give the same ones.
"""

from functools import reduce

import numpy as np

from emvb.arrays import Array
from emvb.data.observed import CHUNK_CELLS, Data


def quantiles(data: Data, levels: Array) -> Array:
    """(columns, levels), or NaN for a column with no values."""
    if data.streamed:
        return _in_two_passes(data, levels)
    if data.weights is None:
        step = max(1, CHUNK_CELLS // len(data))
        blocks = (data.values[:, j : j + step] for j in range(0, len(data.columns), step))
        return np.concatenate([_by_rank(block, levels) for block in blocks])
    found = np.full((len(data.columns), len(levels)), np.nan)
    for own, column in zip(found, data.values.T, strict=True):
        values, totals = _sorted(column, data.weights)
        if len(values) and totals is not None:
            own[:] = values[np.searchsorted(totals, totals[-1] * levels)]
    return found


def _by_rank(block: Array, levels: Array) -> Array:
    """The quantiles of (rows, columns) whose rows count once each. Missing cells sort last."""
    ordered = np.array(block.T, dtype=float, order="C")
    ordered.sort()
    seen = len(block) - np.isnan(ordered).sum(axis=1, keepdims=True)
    ranks = np.maximum(np.ceil(seen * levels).astype(np.intp) - 1, 0)
    return ordered[np.arange(len(ordered))[:, None], ranks]


def _sorted(column: Array, weights: Array | None) -> tuple[Array, Array | None]:
    """The observed values in order, and their running total of weight unless that just counts."""
    if weights is None:
        ordered = np.array(column, dtype=float)
        ordered.sort()
        return ordered[: np.searchsorted(ordered, np.inf, side="right")], None
    order = np.argsort(column)[: len(column) - np.count_nonzero(np.isnan(column))]
    totals = weights[order]
    return column[order], np.cumsum(totals, out=totals)


def _in_two_passes(data: Data, levels: Array) -> Array:
    """Count between the values of a sample, and then fetch only the bins that hold a quantile."""
    edges = [np.append(np.unique(c[~np.isnan(c)]), np.inf) for c in data.glimpse.cells()]

    def count(part: Data) -> list[Array]:
        """For each column, the weight up to and including each edge."""
        masses = []
        for column, own in zip(part.values.T, edges, strict=True):
            values, totals = _sorted(column, part.weights)
            ranks = np.searchsorted(values, own, side="right")
            masses.append(ranks if totals is None else np.append(0, totals)[ranks])
        return masses

    masses = reduce(lambda a, b: list(map(np.add, a, b)), data.map(count))
    targets = [np.maximum(mass[-1] * levels, 1e-300) for mass in masses]
    bins = [
        np.searchsorted(m, t).clip(max=len(m) - 1) for m, t in zip(masses, targets, strict=True)
    ]
    wanted = [np.unique(each) for each in bins]

    def fetch(part: Data) -> list[Array]:
        """For each column, (2, distinct) the values in those bins, and their weights."""
        found = []
        for column, own, chosen in zip(part.values.T, edges, wanted, strict=True):
            values, totals = _sorted(column, part.weights)
            ends = np.searchsorted(values, np.append(-np.inf, own)[[chosen, chosen + 1]], "right")
            rows = np.concatenate([np.arange(*pair) for pair in ends.T])
            weights = None if totals is None else np.diff(totals, prepend=0)[rows]
            distinct, codes = np.unique(values[rows], return_inverse=True)
            found.append(np.array([distinct, np.bincount(codes, weights)]))
        return found

    # The bins below a quantile's fall short of its weight, which a value in its own makes up.
    found = np.full((len(edges), len(levels)), np.nan)
    for j, pieces in enumerate(zip(*data.map(fetch), strict=True)):
        values, weights = np.concatenate(pieces, axis=1)
        if len(order := np.argsort(values)):
            values, totals = values[order], np.append(0, np.cumsum(weights[order]))
            first = np.searchsorted(values, np.append(-np.inf, edges[j])[bins[j]], side="right")
            short = targets[j] - np.append(0, masses[j])[bins[j]]
            at = np.searchsorted(totals[1:], totals[first] + short)
            found[j] = values[np.clip(at, first, len(values) - 1)]
    return found
