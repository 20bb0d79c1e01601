"""Hidden Markov models: each row's label depends on the one before it."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.kernels import approximate_chain, chain
from emvb.layouts import Layout, Sequences
from emvb.models.labels import LabelModel
from emvb.models.structure import Inferred, Structure, draws_for
from emvb.priors import Block
from emvb.priors.part import Setting
from emvb.protocols import DRAWS, EXACT, MODE, Q, Shard

MEAN_FIELD = "mean-field"
#: The most sweeps along a sequence in one mean-field E-step.
_SWEEPS = 200


@dataclass(frozen=True)
class Markov(Structure):
    """z_1 ~ Categorical(initial) and z_t ~ Categorical(transitions[z_(t−1)]), in each sequence."""

    families: ClassVar[tuple[str, ...]] = (EXACT, MODE, DRAWS, MEAN_FIELD)

    def declare(self, setting: Setting) -> dict[str, Block]:
        k, key = setting.k, "concentration"
        initial = setting.probabilities("initial", key, (k,), ("component",))
        dims = ("component", "next_component")
        return initial | setting.probabilities("transitions", key, (k, k), dims)

    @property
    def lags(self) -> dict[str, tuple[int, ...]]:
        return {"initial": (), "transitions": (0, 1)}

    def memory(self, k: int, shard: Shard, q: Q) -> int:
        return k * len(shard.frequencies) if q.family == MEAN_FIELD else 0

    def work(self, k: int, q: Q) -> float:
        return {MEAN_FIELD: 300 * k, DRAWS: 30 * k}.get(q.family, 0) + 2 * super().work(k, q)

    def infer(self, potential: Parameters, table: Array, shard: Shard, q: Q) -> Inferred:
        edges = shard.span.edges
        assert edges is not None
        table[:, :, edges[:-1]] += potential["initial"][:, :, None]
        given = table, potential["transitions"], edges, shard.frequencies
        if q.family == DRAWS:
            paths = draws_for(shard.frequencies[edges[:-1]], q)
            normalisers, pairs = approximate_chain.draw(*given, paths, q.rng(shard))
        elif q.family == MEAN_FIELD:
            last = shard.memory.reshape(table.shape)
            normalisers, pairs = approximate_chain.factorise(*given, last, _SWEEPS, afresh=True)
        else:
            normalisers, pairs = (chain.decode if q.family == MODE else chain.smooth)(*given)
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

    def sample(self, values: Parameters, lengths: Array, rng: Rng) -> Array:
        initial, transitions = (values[name].cumsum(axis=-1) for name in self.blocks)
        edges = np.cumsum([0, *lengths])
        return chain.walk(initial, transitions, edges, rng.random(edges[-1]))


@dataclass(frozen=True)
class HMM(LabelModel):
    """A hidden Markov model with k states that emit from one family. See `LabelModel`."""

    name: ClassVar[str] = "hmm"
    structure: ClassVar[Structure] = Markov()
    layout: ClassVar[Layout] = Sequences()
