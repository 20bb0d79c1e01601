"""Scores and labels for any rows, under a point estimate, VB's posterior or a set of draws."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.inference.sweep import Sweep
from emvb.kernels.simd import padded
from emvb.models.joint import Joint
from emvb.priors import Beliefs, Point
from emvb.priors.block import batch_size, draw, take
from emvb.priors.distribution import reveal
from emvb.protocols import Shard

#: A predictive density with no closed form is an average over this many draws of θ.
DRAWS = 500


@dataclass(frozen=True, eq=False)
class Predictor:
    """p(x, z | training data) = E p(x, z | θ), over the beliefs that a fit ended with."""

    joint: Joint
    beliefs: Beliefs
    sequential: bool
    threads: int | None = None

    @property
    def _is_points(self) -> bool:
        return all(isinstance(belief, Point) for belief in self.beliefs.values())

    def draws(self, count: int, rng: Rng) -> Beliefs:
        """Up to `count` values of θ. A point estimate has only one."""
        if not self._is_points:
            return draw(self.joint.blocks, self.beliefs, count, rng)
        size = batch_size(self.beliefs)
        return take(self.beliefs, np.linspace(0, size - 1, min(count, size)).astype(int))

    @cached_property
    def _draws(self) -> Beliefs:
        return self.draws(DRAWS, np.random.default_rng(0))

    @cached_property
    def centre(self) -> Beliefs:
        """One θ in the middle of the beliefs."""
        return {name: Point(b.typical.mean(axis=0)[None]) for name, b in self.beliefs.items()}

    def scores(self, data: Data, marginals: bool = False) -> tuple[Array, Array]:
        """Each row's log density, given the rows before it in a sequence; and p(z) (rows, k).

        The second is left empty unless asked for.
        """
        sweep = Sweep(self.joint, data.unweighted(), self.threads, keep=False)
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
        table = self.joint.family.predictive(
            self.beliefs, padded(sweep.data.cells(shard.span.rows))
        )
        if table is None:
            return None
        self.joint.rule_out(table := np.ascontiguousarray(table), shard)
        structure = self.joint.structure
        inferred = structure.infer(structure.potential(self.centre), table, shard, hard=False)
        return inferred.normalisers[0], table[0]

    def _average(self, sweep: Sweep, shard: Shard) -> tuple[Array, Array]:
        size = batch_size(self._draws)
        if size == 1:
            local = self.joint.local_step(self._draws)(shard)
            return local.normalisers[0], local.marginals[0]
        top = np.full(len(shard.frequencies), -np.inf)
        mass, claims = np.zeros_like(top), np.zeros((self.joint.k, len(top)))
        for start in range(0, size, sweep.piece):
            local = self.joint.local_step(take(self._draws, slice(start, start + sweep.piece)))(
                shard
            )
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
        if not self.sequential and not (self._is_points and batch_size(self.beliefs) == 1):
            return self.scores(data, marginals=True)[1].argmax(axis=1)
        sweep = Sweep(self.joint, data.unweighted(), self.threads, keep=False)
        infer, codes = self.joint.local_step(self.centre, hard=True), np.arange(self.joint.k)
        paths = sweep.map(lambda shard: codes @ infer(shard).marginals[0, :, : shard.size])
        return np.concatenate(list(paths)).astype(np.intp)

    def sample(self, lengths: Array, rng: Rng) -> tuple[Array, Array]:
        """Labels and rows. Sequences, or independent rows, are shared out among draws of θ."""
        units = lengths if self.sequential else np.ones(lengths.sum(), dtype=int)
        draws = self.draws(DRAWS, rng)
        size = batch_size(draws)
        groups = np.array_split(units, min(size, len(units)))
        members = rng.permutation(size)[: len(groups)]
        parts = [
            self.joint.sample(take(draws, np.array([member])), group, rng)
            for member, group in zip(members, groups, strict=True)
        ]
        labels, rows = map(np.concatenate, zip(*parts, strict=True))
        return labels, rows
