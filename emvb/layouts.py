"""How rows make up the units that are independent given θ: rows, groups or sequences.

A weight is always the frequency of a whole unit.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.errors import InputError
from emvb.protocols import Fold, Span

NO_ROWS = np.empty(0, dtype=np.intp)
#: Rows are tallied when the table of all possible rows has at most this many cells.
_MOST_TALLIED = 2**18
#: Starts are searched on stretches of this many rows, and this share of time is ever held out.
_STRETCH = 500
_HELD_OUT = 0.5


def priority_sample(weights: Array, count: int, rng: Rng) -> tuple[Array, Array]:
    """`count` units, a heavy one surely and light ones by chance, and the weight of each.

    Priority sampling (Duffield, Lund and Thorup, 2007), scaled so that a light unit counts as at
    most one observation. The units come in order.
    """
    if count >= len(weights):
        return np.arange(len(weights)), weights
    uniforms = rng.uniform(1e-300, 1, len(weights))
    priorities = np.divide(weights, uniforms, out=uniforms)
    order = np.argpartition(priorities, -count - 1)
    chosen, bar = np.sort(order[-count:]), priorities[order[-count - 1]]
    return chosen, np.maximum(weights[chosen], bar) / max(bar, 1)


def with_favoured(units: Array, weights: Array, favoured: Array) -> tuple[Array, Array]:
    """A sample's units and weights, with more units that count once each."""
    extra = np.setdiff1d(favoured, units)
    order = np.argsort(joined := np.append(units, extra))
    return joined[order], np.append(weights, np.ones(len(extra)))[order]


def edges_of(data: Data) -> Array:
    """Where each sequence starts, and where the last one ends."""
    return np.cumsum([0, *([len(data)] if data.lengths is None else data.lengths)])


def cut(data: Data, starts: Array, lengths: Array) -> Data:
    """Stretches of rows as sequences."""
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    offsets = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return data.take(offsets + np.arange(len(offsets)), lengths)


@dataclass(frozen=True)
class Layout:
    """Ways to cut, sample and hold out the data that keep dependent rows together."""

    unit: ClassVar[str]
    #: Whether the rows are in order of time, and whether a unit's rows have only a joint score.
    sequential: ClassVar[bool] = False
    together: ClassVar[bool] = False
    #: Whether any rows can be sampled or held out.
    splits: ClassVar[bool] = True

    def edges(self, data: Data) -> Array:
        """Where each unit that is independent of the others starts, and where the last ends."""
        raise NotImplementedError

    def prepare(self, data: Data) -> Data:
        """Training data without whatever carries no information."""
        raise NotImplementedError

    def condense(self, data: Data) -> Data:
        """Discrete data with the same likelihood and, if possible, fewer rows."""
        return data

    def spans(self, data: Data, rows: int) -> list[Span]:
        raise NotImplementedError

    def subsample(self, data: Data, rows: int, rng: Rng, favoured: Array | None = None) -> Data:
        raise NotImplementedError

    def folds(self, data: Data, count: int, rng: Rng) -> list[Fold]:
        """Splits for held-out scoring that respect the dependence between rows."""
        raise NotImplementedError

    def scheme(self, count: int) -> str:
        """So many `folds`, in words."""
        return f"{count}-fold cross-validation"

    def batches(self, data: Data, folds: list[Fold]) -> Array:
        """For each held-out row, a code that it shares with those whose scores depend on it."""
        return np.arange(sum(np.count_nonzero(fold.weights) for fold in folds))

    def arrange(self, data: Data, results: Array) -> Array:
        """Predictions or scores, in the order that users expect."""
        return data.in_source_order(results)


@dataclass(frozen=True)
class Rows(Layout):
    """Every row stands alone."""

    unit: ClassVar[str] = "row"

    def edges(self, data: Data) -> Array:
        return np.arange(len(data) + 1)

    def prepare(self, data: Data) -> Data:
        if data.lengths is not None:
            raise InputError("this model ignores the order of rows: drop `sequence`, or use an HMM")
        if not data.missing and (data.weights is None or data.weights.all()):
            return data
        seen = np.concatenate([~np.isnan(cells).all(axis=0) for _, cells, _ in data.chunks()])
        keep = seen if data.weights is None else seen & (data.weights > 0)
        if empty := len(data) - int(seen.sum()):
            note = f"{empty} row(s) with no value at all say nothing, and are not counted in n"
            cells = empty * len(data.columns)
            data = replace(data, notes=(*data.notes, note), dropped_cells=cells)
        return data if keep.all() else data.take(keep)

    def condense(self, data: Data) -> Data:
        if data.labels is not None:
            return data
        tops = np.fmax.reduce([np.fmax.reduce(cells, axis=1) for _, cells, _ in data.chunks()])
        # One more code than there are values, for a missing cell.
        sizes = np.nan_to_num(tops) + 2
        if np.log(sizes).sum() > np.log(min(_MOST_TALLIED, 100 * len(data))):
            return data
        shape = tuple(map(int, sizes))
        tally = np.zeros(np.prod(shape))
        for _, cells, weights in data.chunks():
            codes = np.fmin(cells, sizes[:, None] - 1).astype(np.intp)
            tally += np.bincount(np.ravel_multi_index(tuple(codes), shape), weights, len(tally))
        rows = np.column_stack(np.unravel_index(seen := np.flatnonzero(tally), shape))
        values = np.where(rows == sizes - 1, np.nan, rows)
        return replace(data, values=values, weights=tally[seen], source_rows=None)

    def spans(self, data: Data, rows: int) -> list[Span]:
        return [Span(slice(i, min(i + rows, len(data)))) for i in range(0, len(data), rows)]

    def subsample(self, data: Data, rows: int, rng: Rng, favoured: Array | None = None) -> Data:
        favoured = NO_ROWS if favoured is None else favoured
        if data.weights is None:
            chosen = rng.choice(len(data), rows, replace=False, shuffle=False)
            return data.take(np.union1d(chosen, favoured))
        chosen, weights = with_favoured(*priority_sample(data.weights, rows, rng), favoured)
        return replace(data.take(chosen), weights=weights)

    def folds(self, data: Data, count: int, rng: Rng) -> list[Fold]:
        """Each observation is held out once. A row that stands for several is shared out."""
        weights = data.frequencies()
        if data.weights is not None and (weights == np.round(weights)).all():
            held = rng.multinomial(weights.astype(np.int64), np.full(count, 1 / count)).T
        else:
            fold = rng.permutation(len(data)) % count
            held = weights * (fold == np.arange(count)[:, None])
        folds = []
        for out in held:
            rest = data if data.weights is None else replace(data, weights=weights - out)
            if out.any() and (weights > out).any():
                folds.append(Fold(rest.take(weights > out), data.take(out > 0), out[out > 0]))
        return folds


@dataclass(frozen=True)
class Groups(Layout):
    """Consecutive rows that share latent variables, with sizes in `Data.lengths`."""

    unit: ClassVar[str] = "group"
    together: ClassVar[bool] = True

    def edges(self, data: Data) -> Array:
        return edges_of(data)

    def prepare(self, data: Data) -> Data:
        if data.weights is None:
            return data
        edges = edges_of(data)
        each, lengths = data.weights[edges[:-1]], np.diff(edges)
        if (np.repeat(each, lengths) != data.weights).any():
            raise InputError(
                f"a weight is the frequency of a whole {self.unit}, so it must be the same in "
                f"every row of that {self.unit}"
            )
        return data if each.all() else cut(data, edges[:-1], lengths * (each > 0))

    def spans(self, data: Data, rows: int) -> list[Span]:
        edges = edges_of(data)
        cuts = np.unique(np.searchsorted(edges, [*range(0, len(data), rows), len(data)]))
        return [
            Span(slice(int(edges[a]), int(edges[b])), edges[a : b + 1] - edges[a])
            for a, b in pairwise(cuts)
        ]

    def pieces(self, data: Data) -> Array:
        """The edges of the parts that a subsample takes or leaves."""
        return edges_of(data)

    def subsample(self, data: Data, rows: int, rng: Rng, favoured: Array | None = None) -> Data:
        cuts, favoured = self.pieces(data), NO_ROWS if favoured is None else favoured
        lengths, count = np.diff(cuts), -(-rows * (len(cuts) - 1) // len(data))
        holding = np.unique(np.searchsorted(cuts, favoured, side="right") - 1)[:count]
        sample = priority_sample(data.frequencies(cuts[:-1]), count, rng)
        chosen, weights = with_favoured(*sample, holding)
        part = cut(data, cuts[chosen], lengths[chosen])
        return (
            part if data.weights is None else replace(part, weights=weights.repeat(lengths[chosen]))
        )

    def folds(self, data: Data, count: int, rng: Rng) -> list[Fold]:
        """Whole groups. One that stands for several is shared out, as a row would be."""
        edges = edges_of(data)
        starts, lengths = edges[:-1], np.diff(edges)
        weights = None if data.weights is None else data.weights[starts]
        groups = Data(np.arange(len(starts))[:, None], ("group",), weights=weights)

        def gather(chosen: Data) -> Data:
            index = chosen.values[:, 0]
            part = cut(data, starts[index], lengths[index])
            if chosen.weights is None:
                return part
            return replace(part, weights=chosen.weights.repeat(lengths[index]))

        return [
            Fold(gather(train), gather(scored), counts.repeat(lengths[scored.values[:, 0]]))
            for train, scored, counts in Rows().folds(groups, count, rng)
        ]

    def scheme(self, count: int) -> str:
        return f"{count}-fold cross-validation of whole {self.unit}s"

    def batches(self, data: Data, folds: list[Fold]) -> Array:
        lengths = np.concatenate([np.diff(edges_of(fold.scored)) for fold in folds])
        held = np.concatenate([fold.weights > 0 for fold in folds])
        return np.arange(len(lengths)).repeat(lengths)[held]


@dataclass(frozen=True)
class Sequences(Groups):
    """Groups whose rows are in order of time."""

    unit: ClassVar[str] = "sequence"
    sequential: ClassVar[bool] = True
    together: ClassVar[bool] = False

    def pieces(self, data: Data) -> Array:
        return np.union1d(edges_of(data), np.arange(0, len(data), _STRETCH))

    def folds(self, data: Data, count: int, rng: Rng) -> list[Fold]:
        """Later blocks of each sequence, each forecast one step ahead from all that precedes it."""
        edges = edges_of(data)
        shares = np.linspace(1 - _HELD_OUT, 1, count + 1)
        folds = []
        for past, end in pairwise(np.ceil(shares[:, None] * np.diff(edges)).astype(int)):
            scored = cut(data, edges[:-1], end)
            later = np.arange(len(scored)) >= np.repeat(np.cumsum(end) - end + past, end)
            if later.any():
                train = cut(data, edges[:-1], past)
                folds.append(Fold(train, scored, later * scored.frequencies()))
        return folds

    def scheme(self, count: int) -> str:
        return (
            f"the later half of each sequence, in {count} blocks, each forecast one step ahead "
            "by a fit to the rows before it"
        )

    def batches(self, data: Data, folds: list[Fold]) -> Array:
        """Stretches of about √(held-out rows) steps, none of which spans two sequences."""
        rows = np.concatenate([np.asarray(f.scored.source_rows)[f.weights > 0] for f in folds])
        edges, length = edges_of(data), math.isqrt(len(rows))
        ends = edges[np.searchsorted(edges, rows, side="right")]
        return ends - 1 - (ends - 1 - rows) // length * length
