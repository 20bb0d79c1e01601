"""Where models and inference meet. Neither package imports the other."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.priors import Beliefs, Block

#: A component with fewer effective rows than this is not in use.
UNUSED = 0.5


class Span(NamedTuple):
    """Consecutive rows that are independent of all others given θ, and where sequences start."""

    rows: slice
    edges: Array | None = None


class Shard(NamedTuple):
    """A span's rows, encoded, and padded to a whole number of SIMD lanes with rows of no weight."""

    span: Span
    encoded: Any
    frequencies: Array
    labels: Array | None

    @property
    def size(self) -> int:
        """The number of rows before padding."""
        return self.span.rows.stop - self.span.rows.start


class Local(NamedTuple):
    """q(z) for one shard, under each member of a batch of beliefs.

    Attributes:
        bound: (batch,) E_q ln p(x, z | θ) + H[q], which is ln p(x; θ) for an exact q and a point θ.
        normalisers: (batch, rows) each row's share of the bound, before its frequency.
        marginals: (batch, k, rows) frequency × q(z = j).
        counts: (batch, k) the marginals, summed over rows.
        statistics: Computes what the M-step needs. The results add across shards.
    """

    bound: Array
    normalisers: Array
    marginals: Array
    counts: Array
    statistics: Callable[[], Any]


class Fold(NamedTuple):
    """Fit to `train`, score `scored`, and count each of its rows `weights` times."""

    train: Data
    scored: Data
    weights: Array


class Joint(Protocol):
    """p(x, z, θ) with its priors resolved and a role for each block. It holds no data."""

    @property
    def k(self) -> int: ...

    @property
    def blocks(self) -> Mapping[str, Block]: ...

    @property
    def free(self) -> list[str]:
        """The blocks that have anything to learn."""

    @property
    def classes(self) -> list[Array]:
        """Sets of components that can swap labels without changing the prior or the likelihood."""

    @property
    def width(self) -> int:
        """How many numbers a shard keeps for each row."""

    def spans(self, data: Data, rows: int) -> list[Span]:
        """Cut the data into independent spans of about `rows` rows."""

    def shard(self, data: Data, span: Span) -> Shard: ...

    def local_step(self, beliefs: Beliefs, hard: bool = False) -> Callable[[Shard], Local]:
        """The E-step: the exact q(z), or a point mass on its mode."""

    def assume(self, beliefs: Beliefs, shard: Shard, marginals: Array) -> tuple[Array, Any]:
        """For a factorised q (batch, k, rows): Σ q E ln p(x | z, θ), and q's statistics."""

    def update(self, statistics: Any, beliefs: Beliefs) -> Beliefs:
        """The M-step."""

    def soften(self, statistics: Any) -> Any:
        """Statistics for a start: every probability is kept well away from 0."""

    def gradient(self, name: str, statistics: Any, points: Beliefs) -> Array:
        """The slope of Q + ln prior in one block."""

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        """For each member of the batch, why it is degenerate, or an empty string."""

    def order(self, beliefs: Beliefs) -> Array:
        """(batch, k) the components in their standard order."""

    def embed(self, data: Data) -> Array:
        """Rows as unit-free points (dimensions, rows)."""

    def subsample(self, data: Data, rows: int, rng: Rng, favoured: Array | None = None) -> Data:
        """About `rows` rows that stand for them all, and the `favoured` ones besides."""
