"""Scores and predictions for any rows, under a point estimate, VB's posterior or a set of draws."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.errors import InputError
from emvb.inference.sweep import Sweep
from emvb.joint import Joint
from emvb.priors import Beliefs, Point
from emvb.priors.block import batch_size, draw, take
from emvb.priors.distribution import reveal
from emvb.protocols import EXACT_Q, Local, Q, Shard

#: A predictive density with no closed form is an average over this many draws of θ.
DRAWS = 500
#: There are fewer, down to `_FEWEST`, if they would take more than this many nanoseconds.
_WORK, _FEWEST = 2e9, 50


@dataclass(frozen=True, eq=False)
class Predictor:
    """p(x, z | training data) = E p(x, z | θ), over the beliefs that a fit ended with.

    Implements `protocols.Fitted`.
    """

    joint: Joint
    beliefs: Beliefs
    latents: Beliefs
    threads: int | None = None

    @property
    def _is_points(self) -> bool:
        return all(isinstance(belief, Point) for belief in self.beliefs.values())

    @cached_property
    def is_one_point(self) -> bool:
        return self._is_points and batch_size(self.beliefs) == 1

    def draws(self, count: int, rng: Rng) -> Beliefs:
        """Up to `count` values of θ. A point estimate has only one."""
        if self.is_one_point:
            return self.beliefs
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
        if self.is_one_point:
            return self.beliefs
        return {name: Point(b.typical.mean(axis=0)[None]) for name, b in self.beliefs.items()}

    def _sweep(self, data: Data) -> Sweep:
        """Over rows that each count once, and are read once."""
        return Sweep(self.joint, data.unweighted(), self.threads, keep=False)

    def infer(self, data: Data, beliefs: Beliefs, q: Q = EXACT_Q) -> Iterator[tuple[Shard, Local]]:
        sweep = self._sweep(data)
        step = sweep.local(beliefs, q)
        return sweep.map(lambda shard: (shard, step(shard)))

    def average(self, data: Data, scores: Callable[[Beliefs, Shard], Array] | None = None) -> Array:
        """Rows that have only a joint score are averaged together, and share it equally."""
        sweep = self._sweep(data)
        if scores is None and not (route := self.joint.route(data)).affordable:
            raise InputError(f"scoring these rows would take {route.cost}: {route.reason}")
        each = self.joint.work(data) if scores is None else 0
        draws = self._draws
        if each * batch_size(draws) > _WORK:
            draws = self.draws(max(int(_WORK / each), _FEWEST), np.random.default_rng(0))
        size, together = batch_size(draws), self.joint.layout.together

        def one(shard: Shard) -> Array:
            edges = shard.span.edges if together else None
            total: Any = -np.inf
            for start in range(0, size, sweep.piece):
                some = take(draws, slice(start, start + sweep.piece))
                logs = scores(some, shard) if scores else sweep.local(some)(shard).normalisers
                logs = (logs() if callable(logs) else logs)[:, : shard.size]
                logs = logs if edges is None else np.add.reduceat(logs, edges[:-1], axis=1)
                total = np.logaddexp(total, np.logaddexp.reduce(np.fmax(logs, -np.inf), axis=0))
            total = reveal(total - np.log(size))
            return total if edges is None else np.repeat(total / np.diff(edges), np.diff(edges))

        return np.concatenate(list(sweep.map(one)))

    def columns(self, data: Data) -> Parameters:
        """Everything that the model predicts."""
        return self.joint.predict(self, data)

    def predict(self, data: Data) -> Array:
        return next(iter(self.columns(data).values()))

    def probabilities(self, data: Data) -> Array:
        if (chances := self.columns(data).get("probability")) is None:
            raise InputError("this model predicts no probabilities; use predict")
        return chances

    def score(self, data: Data) -> Array:
        """Each row's log predictive density."""
        return self.joint.score(self, data)

    def sample(self, lengths: Array, rng: Rng) -> tuple[Array, Array]:
        """Latent variables and rows. The independent units are shared out among draws of θ."""
        units = lengths if self.joint.layout.unit != "row" else np.ones(lengths.sum(), dtype=int)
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
