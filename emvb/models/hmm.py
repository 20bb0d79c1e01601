"""Hidden Markov models: each row's label depends on the one before it."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.errors import InputError
from emvb.kernels import chain
from emvb.models.base import Model
from emvb.models.structure import NO_ROWS, Inferred, Structure, priority_sample, with_favoured
from emvb.priors import Block
from emvb.priors.part import Setting
from emvb.protocols import Fold, Shard, Span

#: Starts are searched on stretches of this many rows, and this share of time is ever held out.
_STRETCH = 500
_HELD_OUT = 0.5


def edges_of(data: Data) -> Array:
    """Where each sequence starts, and where the last one ends."""
    return np.cumsum([0, *([len(data)] if data.lengths is None else data.lengths)])


def _cut(data: Data, starts: Array, lengths: Array) -> Data:
    """Stretches of rows as sequences."""
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    offsets = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return data.take(offsets + np.arange(len(offsets)), lengths)


@dataclass(frozen=True)
class Markov(Structure):
    """z_1 ~ Categorical(initial) and z_t ~ Categorical(transitions[z_(t−1)]), in each sequence."""

    def declare(self, setting: Setting) -> dict[str, Block]:
        k, key = setting.k, "concentration"
        initial = setting.probabilities("initial", key, (k,), ("component",))
        dims = ("component", "next_component")
        return initial | setting.probabilities("transitions", key, (k, k), dims)

    @property
    def lags(self) -> dict[str, tuple[int, ...]]:
        return {"initial": (), "transitions": (0, 1)}

    def edges(self, data: Data) -> Array:
        return edges_of(data)

    def prepare(self, data: Data) -> Data:
        if data.weights is None:
            return data
        edges = edges_of(data)
        each, lengths = data.weights[edges[:-1]], np.diff(edges)
        if (np.repeat(each, lengths) != data.weights).any():
            raise InputError(
                "in an HMM a weight is the frequency of a whole sequence, so it must be the same "
                "in every row of that sequence"
            )
        return data if each.all() else _cut(data, edges[:-1], lengths * (each > 0))

    def spans(self, data: Data, rows: int) -> list[Span]:
        edges = edges_of(data)
        cuts = np.unique(np.searchsorted(edges, [*range(0, len(data), rows), len(data)]))
        return [
            Span(slice(int(edges[a]), int(edges[b])), edges[a : b + 1] - edges[a])
            for a, b in pairwise(cuts)
        ]

    def infer(self, potential: Parameters, table: Array, shard: Shard, hard: bool) -> Inferred:
        edges = shard.span.edges
        assert edges is not None
        table[:, :, edges[:-1]] += potential["initial"][:, :, None]
        solve = chain.decode if hard else chain.smooth
        normalisers, pairs = solve(table, potential["transitions"], edges, shard.frequencies)
        initial = table[:, :, edges[:-1]].sum(axis=2)
        bound = (normalisers * shard.frequencies).sum(axis=1)
        statistics = {"initial": initial, "transitions": pairs}
        return Inferred(bound, normalisers, initial + pairs.sum(axis=1), statistics)

    def count(self, marginals: Array, shard: Shard) -> Parameters:
        assert shard.span.edges is not None
        firsts, arrivals = shard.span.edges[:-1], marginals * shard.frequencies
        initial = arrivals[:, :, firsts].sum(axis=2)
        arrivals[:, :, firsts] = 0
        return {"initial": initial, "transitions": marginals[:, :, :-1] @ arrivals[:, :, 1:].mT}

    def subsample(self, data: Data, rows: int, rng: Rng, favoured: Array = NO_ROWS) -> Data:
        cuts = np.union1d(edges_of(data), np.arange(0, len(data), _STRETCH))
        lengths, count = np.diff(cuts), -(-rows * (len(cuts) - 1) // len(data))
        holding = np.unique(np.searchsorted(cuts, favoured, side="right") - 1)[:count]
        sample = priority_sample(data.frequencies(cuts[:-1]), count, rng)
        chosen, weights = with_favoured(*sample, holding)
        part = _cut(data, cuts[chosen], lengths[chosen])
        return (
            part if data.weights is None else replace(part, weights=weights.repeat(lengths[chosen]))
        )

    def folds(self, data: Data, count: int, rng: Rng) -> list[Fold]:
        """Later blocks of each sequence, each forecast one step ahead from all that precedes it."""
        edges = edges_of(data)
        shares = np.linspace(1 - _HELD_OUT, 1, count + 1)
        folds = []
        for past, end in pairwise(np.ceil(shares[:, None] * np.diff(edges)).astype(int)):
            scored = _cut(data, edges[:-1], end)
            later = np.arange(len(scored)) >= np.repeat(np.cumsum(end) - end + past, end)
            if later.any():
                train = _cut(data, edges[:-1], past)
                folds.append(Fold(train, scored, later * scored.frequencies()))
        return folds

    def sample(self, values: Parameters, lengths: Array, rng: Rng) -> Array:
        initial, transitions = (values[name].cumsum(axis=-1) for name in self.blocks)
        edges = np.cumsum([0, *lengths])
        return chain.walk(initial, transitions, edges, rng.random(edges[-1]))


@dataclass(frozen=True)
class HMM(Model):
    """A hidden Markov model with k states that emit from one family. See `Model` for arguments."""

    name: ClassVar[str] = "hmm"
    structure: ClassVar[Structure] = Markov()
    sequential: ClassVar[bool] = True
