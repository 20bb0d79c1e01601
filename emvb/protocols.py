"""The values that pass between a model and the inference that runs it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.priors import Beliefs, Moments

#: A component with fewer effective rows than this is not in use.
UNUSED = 0.5

#: The families of q(z) that mean the same in every model. Any other name is a restricted family.
EXACT, MODE, DRAWS = "exact", "mode", "draws"


class Span(NamedTuple):
    """Consecutive rows that are independent of all others given θ, and where their units start."""

    rows: slice
    edges: Array | None = None


class Shard(NamedTuple):
    """A span's rows, in the form that a local step reads.

    Attributes:
        frequencies: Each row's weight. Rows of no weight may pad it to a whole number of lanes.
        memory: (batch, `Joint.memory`) what the last local step on these rows left for the next,
            which overwrites it. It is all NaN for a member of the batch that has had no such step.
        origin: How many rows come before the part of the data that the span counts from.
    """

    span: Span
    encoded: Any
    frequencies: Array
    labels: Array | None = None
    memory: Any = None
    origin: int = 0

    @property
    def size(self) -> int:
        """The number of rows before padding."""
        return self.span.rows.stop - self.span.rows.start


class Q(NamedTuple):
    """A family of q(z). Under `DRAWS`, each member of a batch averages its own `draws` draws."""

    family: str = EXACT
    draws: int = 0
    seed: int = 0

    def rng(self, shard: Shard) -> Rng:
        """A stream for one shard, which no thread shares."""
        return np.random.default_rng([self.seed, shard.origin + shard.span.rows.start])


EXACT_Q, MODE_Q = Q(EXACT), Q(MODE)


class Local(NamedTuple):
    """q(z) for one shard, under each member of a batch of beliefs.

    Attributes:
        bound: (batch,) E_q ln p(x, z | θ) + H[q], which is ln p(x; θ) for an exact q and a point θ.
            Draws have no entropy, so under them it is the average of ln p(x, z | θ).
        statistics: Computes what the M-step needs: arrays, or plain tuples or dicts of them, that
            add across shards.
        normalisers: (batch, rows) each row's share of the bound, before its frequency; or a
            function that computes them.
        marginals: q(z) in any form that the model's own predictions read. For labels, it is
            frequency × q(z = j) as (batch, k, rows).
        counts: (batch, k) the components' effective rows, in a model that has components.
        latents: Computes the moments (batch, units, b) of the latent variables that a fit keeps.
    """

    bound: Array
    statistics: Callable[[], Any]
    normalisers: Any = None
    marginals: Any = None
    counts: Any = None
    latents: Callable[[], dict[str, Moments]] = dict


class Fold(NamedTuple):
    """Fit to `train`, score `scored`, and count each of its rows `weights` times."""

    train: Data
    scored: Data
    weights: Array


class Fitted(Protocol):
    """What a model's predictions may ask of a fit.

    Attributes:
        beliefs: A point, VB's posterior (each a batch of one) or a batch of draws.
        latents: The moments of the latent variables that were kept from training.
    """

    @property
    def beliefs(self) -> Beliefs: ...

    @property
    def latents(self) -> Beliefs: ...

    @property
    def centre(self) -> Beliefs:
        """One θ in the middle of the beliefs."""

    def draws(self, count: int, rng: Rng) -> Beliefs:
        """Up to `count` values of θ. A point estimate has only one."""

    def infer(self, data: Data, beliefs: Beliefs, q: Q = EXACT_Q) -> Iterator[tuple[Shard, Local]]:
        """The local step on each shard of some rows, with each row counted once."""

    def average(self, data: Data, scores: Callable[[Beliefs, Shard], Array] | None = None) -> Array:
        """(rows,) ln E exp(scores) over θ. By default the scores are the exact `normalisers`."""
