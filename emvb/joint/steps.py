"""A joint's E-step: its families of q(z), how it reads the rows, and what that costs."""

from collections.abc import Callable
from typing import Any, ClassVar

from emvb import elimination
from emvb.arrays import Array
from emvb.data import Data
from emvb.graph import Graph
from emvb.joint.blocks import Parameterised
from emvb.priors import Beliefs
from emvb.protocols import DRAWS, EXACT, EXACT_Q, MODE, Local, Q, Shard, Span


class Steps(Parameterised):
    #: Whether `update` is a Newton step, which may lower F. If it does, the loop shortens it.
    overshoots: ClassVar[bool] = False
    #: Whether all the rows share z, so that `shard` reduces the whole data, even in parts, to one.
    pools_rows: ClassVar[bool] = False
    #: A restricted family whose bound gives standard errors where z cannot be summed out.
    curved_by: ClassVar[str | None] = None

    @property
    def families(self) -> tuple[str, ...]:
        """The families of q(z) on offer. `vb` takes the first that is affordable, and `vem` the
        first that is restricted."""
        return (EXACT,)

    @property
    def restricted(self) -> list[str]:
        return [name for name in self.families if name not in (EXACT, MODE, DRAWS)]

    def graph(self, data: Data) -> Graph:
        """The latent variables, and the factors of p(x, z | θ) that touch them."""
        raise NotImplementedError

    def route(self, data: Data) -> elimination.Route:
        """The exact route to p(z | x; θ)."""
        return elimination.route(self.graph(data))

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        """Roughly the nanoseconds that one E-step takes, for one member of a batch."""
        if q.family == EXACT:
            return self.route(data).operations
        return len(data) * max(q.draws, 5) * (20 + 4 * self.width)

    def beyond_glimpse(self, data: Data) -> float:
        """How many times the work on the data's `glimpse` it takes to do them all."""
        return 1.0 if self.pools_rows else len(data) / len(data.glimpse)

    @property
    def width(self) -> int:
        """How many numbers a shard keeps for each row."""
        return len(self.profile.columns)

    @property
    def scratch(self) -> int:
        """How many numbers a local step needs for each row and each member of a batch."""
        return self.k

    def spans(self, data: Data, rows: int) -> list[Span]:
        """Cut the data into independent spans of about `rows` rows."""
        return self.layout.spans(data, rows)

    def shard(self, data: Data, span: Span) -> Shard:
        """Done once, if the results fit in the cache. So it may well reduce rows to their sums."""
        return Shard(span, data.cells(span.rows), data.frequencies(span.rows))

    def memory(self, shard: Shard, q: Q) -> int:
        """How many numbers an inexact local step leaves for the next, such as a q to start from."""
        return 0

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        """The E-step: the q(z) in a family that maximises F, or at least does not lower it."""
        raise NotImplementedError

    def bound_error(self, beliefs: Beliefs, q: Q, memory: Array | None, data: Data) -> float:
        """The standard error of a family's bound, if that is itself a Monte Carlo estimate."""
        return 0.0

    def leap(self, statistics: Any, beliefs: Beliefs) -> Beliefs:
        """A bolder M-step with the same fixed points, such as one with parameter expansion.

        It is taken only under `accelerate`, and gives way to `update` whenever F falls.
        """
        return self.update(statistics, beliefs)

    @property
    def leaps(self) -> bool:
        """Whether the model has a `leap` of its own."""
        return type(self).leap is not Steps.leap

    def expected(self, statistics: Any, points: Beliefs) -> Array | None:
        """Q(θ, θ_old) itself, given the statistics from θ_old, if the model can say."""
        return None
