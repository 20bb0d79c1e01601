"""`Joint`: p(x, z, θ) with its priors resolved and a role for each block. It holds no data.

This is all that inference sees of a model. A subclass declares its blocks and writes their
`conditional`s, as any `Part` does, and adds `graph`, `shard`, `local_step` and `start`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from emvb import elimination
from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.errors import InputError
from emvb.graph import Graph
from emvb.layouts import Layout, Rows
from emvb.priors import Beliefs, Block, Role
from emvb.priors.block import (
    batch_size,
    permute,
    prior_beliefs,
    public_values,
    sample_blocks,
    total_penalty,
)
from emvb.priors.part import Part
from emvb.priors.supports import Support
from emvb.protocols import DRAWS, EXACT, EXACT_Q, MODE, Fitted, Local, Q, Shard, Span

SEARCH_ROWS = 10_000


class Quantity(NamedTuple):
    """The shape and range of something that a fit reports, and names for its axes."""

    support: Support
    dims: tuple[str, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Joint(Part):
    """
    Attributes:
        k: The number of exchangeable components, which run along the dimension "component".
        prior: Every hyperparameter, stated or default.
    """

    k: int = 1
    prior: Parameters = field(default_factory=dict)
    layout: Layout = field(default_factory=Rows)

    #: Whether `update` is a Newton step, which may lower F. If it does, the loop shortens it.
    overshoots: ClassVar[bool] = False
    #: Whether z is one label for each row, so that starts and moves can partition the rows.
    has_labels: ClassVar[bool] = False
    #: Whether all the rows share z, so that `shard` reduces the whole data, even in parts, to one.
    pools_rows: ClassVar[bool] = False
    #: A restricted family whose bound gives standard errors where z cannot be summed out.
    curved_by: ClassVar[str | None] = None
    #: The iterations after which a run first tries the `shortcut`.
    patience: ClassVar[int] = 45
    #: What to try when a fit is degenerate.
    remedy: ClassVar[str] = (
        "Try a smaller k, or a method with a prior (map, vb), and look for outliers or repeats"
    )
    #: Whether a loaded fit can still `derive`. If not, what it derived is saved with it.
    derives_when_loaded: ClassVar[bool] = True

    # The blocks of θ.

    @property
    def free(self) -> list[str]:
        """The blocks that have anything to learn."""
        return [n for n, b in self.blocks.items() if b.role is not Role.FIXED and b.support.size]

    @property
    def size(self) -> int:
        """The number of free coordinates."""
        return sum(self.blocks[name].support.size for name in self.free)

    def named(self, role: Role) -> list[str]:
        """The free blocks that have a role."""
        return [name for name in self.free if self.blocks[name].role is role]

    @property
    def has_vb(self) -> bool:
        """Whether enough of the blocks keep a posterior for the fit to be called VB."""
        return bool(self.named(Role.POSTERIOR))

    def penalty(self, beliefs: Beliefs) -> Any:
        """(batch,) what the priors take off F."""
        return total_penalty(self.blocks, beliefs)

    def prior_points(self, count: int, rng: Rng) -> Beliefs:
        """Draws of θ from its prior."""
        return sample_blocks(self.blocks, prior_beliefs(self.blocks, count), rng)

    @property
    def without_evidence(self) -> str | None:
        """Why ln p(x) is not defined, such as an improper prior; or None if it is."""
        return None

    def units(self, points: Beliefs) -> Mapping[str, Array]:
        """The size of a typical change near one point, for blocks whose `unit` depends on θ."""
        return {}

    # The E-step.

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

    def leap(self, statistics: Any, beliefs: Beliefs) -> Beliefs:
        """A bolder M-step with the same fixed points, such as one with parameter expansion.

        It is taken only under `accelerate`, and gives way to `update` whenever F falls.
        """
        return self.update(statistics, beliefs)

    def expected(self, statistics: Any, points: Beliefs) -> Array | None:
        """Q(θ, θ_old) itself, given the statistics from θ_old, if the model can say."""
        return None

    # The search.

    def check_estimable(self, data: Data) -> None:
        """Refuse training data from which these blocks cannot be learned."""

    @property
    def restarts(self) -> int:
        """How many starts race by default."""
        return 1

    @property
    def search_rows(self) -> int:
        """Starts are searched on a subsample of this many rows when the data have many more."""
        return max(SEARCH_ROWS, self.k * max(200, 20 * len(self.profile.columns)))

    def least_tol(self, q: Q) -> float:
        """A gain, in nats, that is not worth waiting for even if the default `tol` is smaller."""
        return 0.0

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        """A batch of points to start from, the most promising first."""
        raise NotImplementedError

    def rivals(self, best: Beliefs, data: Data, count: int, rng: Rng) -> Beliefs | None:
        """Points to start from that each change part of an optimum, if there are such moves."""
        return None

    def shortcut(
        self, points: Beliefs, e_step: Callable[[Beliefs], Any], most: int
    ) -> tuple[Beliefs, int]:
        """For a run that crawls: a point found by other means in at most about `most` exact
        E-steps, and how many it took. It is tried only under `accelerate`, and kept if F rises."""
        return points, 0

    def subsample(self, data: Data, rows: int, rng: Rng, favoured: Array | None = None) -> Data:
        """About `rows` rows that stand for them all, and the `favoured` ones besides."""
        return self.layout.subsample(data, rows, rng, favoured)

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        """For each member of the batch, why it is degenerate, or an empty string."""
        return [""] * batch_size(beliefs)

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        """Warnings about a finished fit that its status does not show."""
        return []

    # Symmetries of the prior and the likelihood together.

    @cached_property
    def classes(self) -> list[Array]:
        """Sets of components that can swap labels."""
        return self.swappable(())

    def swappable(self, pinned: Sequence[int]) -> list[Array]:
        """The classes of components that neither a fixed block nor being `pinned` tells apart."""
        fixed = [block for block in self.blocks.values() if block.role is Role.FIXED]

        def alike(i: int, j: int) -> bool:
            order = np.arange(self.k)
            order[[i, j]] = j, i
            same = (np.array_equal(b.permute(b.guess, order[None]), b.guess) for b in fixed)
            return i not in pinned and j not in pinned and all(same)

        classes: list[list[int]] = []
        for j in range(self.k):
            if (own := next((c for c in classes if alike(c[0], j)), None)) is None:
                classes.append([j])
            else:
                own.append(j)
        return [np.array(members) for members in classes]

    def order(self, beliefs: Beliefs) -> Array:
        """(batch, k) the components in their standard order."""
        return np.tile(np.arange(self.k), (batch_size(beliefs), 1))

    def canonical(self, beliefs: Beliefs) -> Beliefs:
        """The standard one of the copies that any other symmetry makes, such as changes of sign."""
        return beliefs

    def nearest(self, beliefs: Beliefs, pivot: Beliefs) -> Beliefs:
        """The copy that is nearest to a batch of one. Unlike a rule, this cuts through no mode."""
        return self.canonical(beliefs)

    def mirrors(self, best: Beliefs, data: Data, rng: Rng) -> list[Beliefs] | None:
        """Copies of an optimum by a symmetry that is not declared; None if there are too many."""
        return []

    @property
    def log_copies(self) -> float:
        """ln of the number of those copies, not counting any continuous symmetry."""
        return 0.0

    @property
    def redundant(self) -> int:
        """The directions, such as rotations, along which the likelihood is flat by construction."""
        return 0

    # What a fit reports.

    @property
    def coords(self) -> dict[str, Any]:
        """Labels along each dimension that a block or a quantity uses."""
        raise NotImplementedError

    @property
    def derived(self) -> Mapping[str, Quantity]:
        """Functions of θ to report. One named like a block is an equivalent value of that block."""
        return {}

    def derive(self, values: Parameters) -> Parameters:
        """Those functions, from the blocks' stored values, with a batch axis throughout."""
        return {}

    @property
    def kept(self) -> Mapping[str, Quantity]:
        """The latent variables whose moments a fit keeps: see `Local.latents`."""
        return {}

    @cached_property
    def quantities(self) -> Mapping[str, Block | Quantity]:
        return {**self.kept, **self.blocks, **self.derived}

    @property
    def shown(self) -> list[str]:
        """The quantities that go in tables, and by which methods are compared."""
        return list({**self.blocks, **self.derived})

    def report(self, points: Beliefs) -> Parameters:
        """The blocks and derived quantities at a batch of points, as users see them."""
        values = {name: points[name].mean for name in self.blocks}
        return public_values(self.blocks, points) | self.derive(values)

    def headlines(self, parameters: Parameters) -> list[str]:
        """Lines that sum up a fit whose table would be too long to read."""
        return []

    def reordered(self, values: Parameters, order: Array) -> Parameters:
        """Arrays shaped like `Fit.parameters`, with the components in a new order (k,)."""
        dims = {name: self.quantities[name].dims for name in values}
        return {n: permute(dims[n], value[None], order[None])[0] for n, value in values.items()}

    def predict(self, fitted: Fitted, data: Data) -> Parameters:
        """Named results (rows,) or (rows, m) for any rows. `Fit.predict` returns the first."""
        raise NotImplementedError

    def score(self, fitted: Fitted, data: Data) -> Array:
        """(rows,) each row's log predictive density; in a series, given the rows before it."""
        return fitted.average(data)

    def scoring_note(self, data: Data) -> str | None:
        """What stands in for the exact score of these rows, if anything does."""
        return None

    def adopt(self, centres: Parameters) -> Parameters:
        """A lifted joint's blocks, from the blocks and kept latents of an ordinary fit."""
        return {n: centres[n].reshape(-1, *b.support.shape) for n, b in self.blocks.items()}

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        """Latent variables and rows (rows, columns) from the first of a batch of points.

        Units have the given lengths. The rows stand in for `like`, if given, and keep whatever the
        model conditions on in it, such as predictors.
        """
        raise InputError("this model cannot simulate rows")
