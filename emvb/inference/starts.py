"""Where runs start: where the model says or, with labels, at an M-step from a guess at them."""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np

from emvb.arrays import Array, Rng
from emvb.inference.states import States
from emvb.kernels.clustering import partition
from emvb.kernels.simd import padded
from emvb.priors import Beliefs, Role
from emvb.priors.block import batch_size, guesses
from emvb.protocols import Shard

#: Makes q(z) as (k, rows). Guesses are made on demand, so that only a few exist at once.
type Guess = Callable[[], Array]


class Kind(Enum):
    """Ways to partition the rows."""

    CAREFUL = auto()  # greedy k-means++, and three of Lloyd's steps
    RANDOM = auto()  # the nearest of k rows
    STRESSED = auto()  # careful, with a few columns enlarged above the noise in the others
    WHITENED = auto()  # careful, with no correlations, which parts parallel, elongated clusters
    SPREAD = auto()  # plain k-means++


class Starts:
    """Starting states for the data of one sweep."""

    def __init__(self, states: States, rng: Rng) -> None:
        self.states, self.rng = states, rng
        self.data, self.k = states.sweep.data, states.joint.k

    @staticmethod
    def of(states: States, rng: Rng) -> "Starts":
        return (Partitions if states.joint.has_labels else Starts)(states, rng)

    def fresh(self, count: int) -> Array:
        return self.from_points(self.states.joint.start(self.data, count, self.rng))

    def from_points(self, points: Beliefs) -> Array:
        fixed = [n for n, block in self.states.joint.blocks.items() if block.role is Role.FIXED]
        neutral = guesses(self.states.joint.blocks, batch_size(points))
        return self.states.start(neutral | points | {name: neutral[name] for name in fixed})


class Partitions(Starts):
    """Starts for a joint with a label for each row. No guess depends on the data's units."""

    def __init__(self, states: States, rng: Rng) -> None:
        super().__init__(states, rng)
        self.joint: Any = states.joint
        self.weights = self.data.frequencies()

    @cached_property
    def points(self) -> Array:
        """The rows as standardised points (dimensions, rows)."""
        return self.joint.embed(self.data)

    @cached_property
    def _whitened(self) -> Array:
        """The points with their correlations removed."""
        centred = self.points - (self.points @ self.weights / self.data.n)[:, None]
        variances, axes = np.linalg.eigh(centred * self.weights @ centred.T)
        scales = np.sqrt(np.maximum(variances, 1e-6 * variances[-1] + 1e-300))
        return padded((axes / scales).T @ centred)

    def fresh(self, count: int) -> Array:
        """States from partitions of five kinds in turn, since no one kind suits all data."""
        kinds = cycle([Kind.CAREFUL] if self.joint.is_k_means else Kind)
        return self.from_guesses([self._partition(kind) for kind in islice(kinds, count)])

    def _partition(self, kind: Kind) -> Guess:
        careful, size = kind not in (Kind.RANDOM, Kind.SPREAD), len(self.data)
        uniforms = self.rng.random((self.k, 2 + int(math.log(self.k)) if careful else 1))
        points, weights, codes = self._padded
        stress = self.rng.exponential(size=(len(points), 1)) ** 2 if kind is Kind.STRESSED else None

        def guess() -> Array:
            view = self._whitened if kind is Kind.WHITENED else points
            view = view if stress is None else view * stress
            found = partition(view, weights, uniforms, kind is not Kind.RANDOM, 3 * careful)
            return self._agreeing_with_labels(found[:size] == codes)

        return guess

    @cached_property
    def _padded(self) -> tuple[Array, ...]:
        """What every partition reads, made once."""
        return padded(self.points), padded(self.weights, 0), np.arange(self.k, dtype=float)[:, None]

    def _agreeing_with_labels(self, q: Array) -> Array:
        """A partition renumbered to match the known labels best, and overruled by them."""
        if self.data.labels is None:
            return q
        from scipy.optimize import linear_sum_assignment

        known = self.data.labels == np.arange(self.k)[:, None]
        _, order = linear_sum_assignment(known * self.weights @ q.T, maximize=True)
        return np.where(self.data.labels >= 0, known, q[order])

    def from_guesses(self, made: Sequence[Guess]) -> Array:
        """One M-step from each guess, blurred so that every component sees every row a little."""
        sweep, joint = self.states.sweep, self.joint
        blur = 0.1 / max(self.data.n, len(self.data), self.k)

        def maximise(indices: Array) -> tuple[Array]:
            q = np.stack([made[index]() for index in indices]) * (1 - self.k * blur) + blur
            beliefs = guesses(joint.blocks, len(q))

            def summarise(shard: Shard) -> object:
                return joint.assume(beliefs, shard, padded(q[:, :, shard.span.rows]))[1]

            statistics = joint.soften(sweep.total(summarise))
            return (self.states.pack(joint.update(statistics, beliefs)),)

        return sweep.in_pieces(maximise, np.arange(len(made)))[0]
