"""Predictions from a model with a label for each row."""

from dataclasses import dataclass

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.data import Data
from emvb.inference.sweep import Sweep
from emvb.kernels.simd import padded
from emvb.models.labels import LabelJoint
from emvb.priors.block import batch_size, take
from emvb.priors.distribution import reveal
from emvb.protocols import EXACT_Q, MODE_Q, Shard
from emvb.results.prediction import Predictor


@dataclass(frozen=True, eq=False)
class Labeller(Predictor):
    joint: LabelJoint

    @property
    def sequential(self) -> bool:
        return self.joint.layout.sequential

    def columns(self, data: Data) -> Parameters:
        densities, chances = self.scores(data, marginals=True)
        # Where labels are independent, the likeliest ones can be read off their probabilities.
        plain = not (self.sequential or np.isnan(chances[:, 0]).any())
        labels = chances.argmax(axis=1) if plain else self.labels(data)
        return {"component": labels, "probability": chances, "log_density": densities}

    def predict(self, data: Data) -> Array:
        return self.labels(data)

    def probabilities(self, data: Data) -> Array:
        return self.scores(data, marginals=True)[1]

    def score(self, data: Data) -> Array:
        return self.scores(data)[0]

    def scores(self, data: Data, marginals: bool = False) -> tuple[Array, Array]:
        """Each row's log density, given the rows before it in a sequence; and p(z) (rows, k).

        The second is left empty unless asked for.
        """
        sweep = self._sweep(data)
        densities, claims = np.empty(len(data)), np.empty((len(data), self.joint.k * marginals))

        def fill(shard: Shard) -> None:
            density, claim = self._closed_form(sweep, shard) or self._average(sweep, shard)
            densities[shard.span.rows] = reveal(density[: shard.size])
            if marginals:
                claims[shard.span.rows] = claim[:, : shard.size].T

        for _ in sweep.map(fill):
            pass
        # Nothing can be inferred from a row that no component could have produced.
        claims[np.isneginf(densities)] = np.nan
        return densities, np.minimum(claims, 1, out=claims)

    def _closed_form(self, sweep: Sweep, shard: Shard) -> tuple[Array, Array] | None:
        if self._is_points or self.sequential:
            return None
        cells = padded(sweep.data.cells(shard.span.rows))
        if (table := self.joint.family.predictive(self.beliefs, cells)) is None:
            return None
        self.joint.rule_out(table := np.ascontiguousarray(table), shard)
        structure = self.joint.structure
        inferred = structure.infer(structure.potential(self.centre), table, shard, q=EXACT_Q)
        return inferred.normalisers[0], table[0]

    def _average(self, sweep: Sweep, shard: Shard) -> tuple[Array, Array]:
        size = batch_size(self._draws)
        if size == 1:
            local = self.joint.local_step(self._draws)(shard)
            return local.normalisers[0], local.marginals[0]
        top = np.full(len(shard.frequencies), -np.inf)
        mass, claims = np.zeros_like(top), np.zeros((self.joint.k, len(top)))
        for start in range(0, size, sweep.piece):
            some = take(self._draws, slice(start, start + sweep.piece))
            local = self.joint.local_step(some)(shard)
            scores = np.nan_to_num(local.normalisers, nan=-np.inf)
            top, previous = np.maximum(top, scores.max(axis=0)), top
            odds, fade = np.exp(scores - top), np.exp(previous - top)
            mass = mass * fade + odds.sum(axis=0)
            marginals = np.nan_to_num(local.marginals)
            # A row on its own says which draws to believe. Within a sequence they count equally.
            if self.sequential:
                claims += marginals.sum(axis=0)
            else:
                claims = claims * fade + np.einsum("st,sjt->jt", odds, marginals)
        return top + np.log(mass / size), claims / claims.sum(axis=0)

    def labels(self, data: Data) -> Array:
        """The likeliest label of each row or, in a sequence, the likeliest path at the centre."""
        if not (self.sequential or self.is_one_point):
            return self.scores(data, marginals=True)[1].argmax(axis=1)
        sweep = self._sweep(data)
        infer, codes = self.joint.local_step(self.centre, MODE_Q), np.arange(self.joint.k)
        paths = sweep.map(lambda shard: codes @ infer(shard).marginals[0, :, : shard.size])
        return np.concatenate(list(paths)).astype(np.intp)
