"""A user's model as the `Joint` that every method runs on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.elimination import Route
from emvb.errors import InputError
from emvb.graph import Graph
from emvb.inference.sweep import PIECE_CELLS
from emvb.ppl.user import mirrors, remarks, routing, search
from emvb.ppl.user.blocks import Blocks
from emvb.ppl.user.chains import CHAINS
from emvb.ppl.user.coordinates import Function
from emvb.ppl.user.fields import SAMPLED, NodeField
from emvb.ppl.user.integrating import Integration
from emvb.ppl.user.newton import Newton
from emvb.ppl.user.pilot import FEW
from emvb.ppl.user.scores import Expected, Theta
from emvb.ppl.user.summing import Summation
from emvb.priors import Beliefs, Role
from emvb.priors.block import batch_size, permuted
from emvb.priors.distribution import reveal
from emvb.protocols import DRAWS, EXACT, EXACT_Q, Fitted, Local, Q, Shard

#: An approximate E-step is offered if it takes no more than this many nanoseconds.
_SLOWEST = 1e10
#: Newton's steps in a leap, and the most in an M-step.
_FIRST_STEPS, _ALL_STEPS = 4, 30


@dataclass(eq=False)
class Statistics:
    """q(z) itself, since Q has no sufficient statistics that can be known.

    Attributes:
        beliefs, power: Where the E-step was taken, and the weight of the data.
        slopes: The last points at which the gradient was wanted, and that gradient.
    """

    q: Expected
    beliefs: Beliefs
    power: float
    slopes: tuple[Beliefs | None, Parameters] = field(default=(None, {}))

    def __call__(self, theta: Theta, runs: Array | None = None) -> tuple[Array, list[Array]]:
        value, slopes = self.q(theta, runs)
        return self.power * value, [self.power * slope for slope in slopes]


@dataclass(frozen=True, eq=False, kw_only=True)
class UserJoint(Blocks):
    many_rows: ClassVar[int] = 500
    remedy: ClassVar[str] = (
        "Try a posterior (advi, nuts), priors that keep θ off its edges, or another `initval`"
    )

    # The E-step.

    @cached_property
    def families(self) -> tuple[str, ...]:
        offered = [self.analysis.field.name, DRAWS] if self.analysis.is_colourable else []
        return EXACT, *(name for name in offered if self._approximate_work(Q(name, 1)) < _SLOWEST)

    def graph(self, data: Data) -> Graph:
        return self.analysis.structure.graph

    def route(self, data: Data) -> Route:
        return self.analysis.route

    def _simplest(self, q: Q) -> Q:
        """A mean field over labels that no term links is their posterior, which is quicker."""
        is_unlinked = (
            isinstance(self.analysis.exact, Summation) and self.analysis.structure.widest <= 1
        )
        return EXACT_Q if is_unlinked and q.family != DRAWS else q

    def _approximate_work(self, q: Q) -> float:
        analysis = self.analysis
        passes = analysis.chains.passes(q.draws) if q.family == DRAWS else analysis.field.passes
        return passes * (analysis.one_pass + 10 * analysis.sites.count)

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        if self._simplest(q).family == EXACT:
            return self.analysis.route.operations
        return self._approximate_work(q) + (self._refit_work(q.draws) if q.family == DRAWS else 0)

    def _refit_work(self, draws: int) -> float:
        """The M-step's, which mcem's budget must count: every gradient goes over all the draws."""
        gradients = 2 * (int(self.analysis.pilot.newton.cells[1].max(initial=0)) + 3)
        return gradients * 3 * max(draws, CHAINS) * self.analysis.one_pass

    @property
    def scratch(self) -> int:
        """So that the members of a batch come as many at a time as the E-step takes."""
        exact, scores = self.analysis.exact, self.analysis.structure.scores
        scores, settings = (exact.scores, exact.settings) if exact else (scores, CHAINS)
        return PIECE_CELLS // scores.members_at_once(settings) + 1

    def memory(self, shard: Shard, q: Q) -> int:
        if self._simplest(q).family == EXACT:
            return 0
        return self.analysis.chains.memory if q.family == DRAWS else self.analysis.field.memory

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        return partial(self._step, beliefs, self._simplest(q))

    def _step(self, beliefs: Beliefs, q: Q, shard: Shard) -> Local:
        analysis, theta, exact = self.analysis, self.theta(beliefs), self.analysis.exact
        qs: Callable[[], Iterable[Expected]]
        if q.family == EXACT and exact and len(routing.in_pieces(exact, theta)) > 1:
            # Too many posteriors to hold at once, so they are found again if they are wanted.
            bound, qs = (
                routing.log_likelihood(exact, theta),
                partial(routing.posteriors, exact, theta),
            )
            whole = partial(routing.posterior, exact, theta)
        else:
            bound, found = self._infer(theta, q, shard)
            qs, whole = (lambda: [found]), (lambda: found)  # type: ignore[assignment]
        # A few draws are enough for an M-step, but would be a rough answer for each z.
        kept = partial(routing.posteriors, exact, theta) if exact and q.family == DRAWS else qs
        power, counts = float(shard.frequencies[0]), None
        if self.k > 1:
            counts = np.concatenate(list(map(analysis.labels[0].counts, qs())))
        return Local(
            power * reveal(bound),
            lambda: Statistics(whole(), beliefs, power),
            counts=counts,
            latents=lambda: analysis.summaries.pooled(kept()),
        )

    def _infer(self, theta: Theta, q: Q, shard: Shard) -> tuple[Array, Expected]:
        analysis = self.analysis
        if q.family == DRAWS:
            return analysis.chains.infer(theta, shard.memory, q.draws, q.rng(shard))
        if q.family != EXACT:
            return analysis.field.infer(theta, shard.memory)
        if analysis.exact is None:
            raise InputError(f"this needs p(z | x; θ), but {analysis.route.reason}")
        return analysis.exact.infer(theta)

    def bound_error(self, beliefs: Beliefs, q: Q, memory: Array | None, data: Data) -> float:
        if q.family != SAMPLED or not isinstance(own := self.analysis.field, NodeField):
            return 0.0
        state = np.full((1, own.memory), np.nan) if memory is None else memory.copy()
        return own.error(self.theta(beliefs), state)

    # The M-step.

    def expected(self, statistics: Statistics, points: Beliefs) -> Array:
        return statistics(self.theta(points))[0]

    def gradient(self, name: str, statistics: Statistics, points: Beliefs) -> Array:
        if statistics.slopes[0] is not points:
            theta, q = self.theta(points), statistics.q
            slopes = q.own_slopes(theta) if points is statistics.beliefs else q(theta)[1]
            slopes = [statistics.power * slope for slope in slopes]
            for prior in self.priors:
                slopes = list(map(np.add, slopes, prior(theta, np.arange(len(theta[0])))[1]))
            statistics.slopes = points, {n: own.mean for n, own in self.points(slopes).items()}
        return statistics.slopes[1][name]

    def _climb(self, newton: Newton, function: Function, beliefs: Beliefs, limit: int) -> Beliefs:
        if not self.free:
            return beliefs
        objective = self.coordinates.objective(function, *self.priors)
        start = self.coordinates.of(self.theta(beliefs))
        u = newton.climb(objective, start, limit, roughly=limit < _ALL_STEPS)
        return self.points(self.coordinates.theta(u))

    def update(self, statistics: Statistics, beliefs: Beliefs, limit: int = _ALL_STEPS) -> Beliefs:
        newton = self.analysis.newton if self.named(Role.MODE) else self.analysis.pilot.newton
        return self._climb(newton, statistics, beliefs, limit)

    def leap(self, statistics: Statistics, beliefs: Beliefs) -> Beliefs:
        """Only the first steps to Q's maximum. With continuous latent variables EM can crawl, so
        some steps up ln p(x; θ) itself follow."""
        exact, beliefs = self.analysis.exact, self.update(statistics, beliefs, _FIRST_STEPS)
        is_exact = isinstance(exact, Integration) and statistics.q.buckets is exact.buckets
        if not (exact and is_exact and self.size <= FEW and statistics.power == 1):
            return beliefs
        likelihood = partial(routing.likelihood, exact)
        return self._climb(self.analysis.pilot.dense, likelihood, beliefs, _FIRST_STEPS)

    # The search.

    @property
    def restarts(self) -> int:
        analysis = self.analysis
        if not self.free:
            return 1
        if analysis.sites.radices.any():
            # An M-step costs ten E-steps, so the core's allowance for cost comes too late.
            return 4 if not analysis.exact else 24 if analysis.route.operations < 3e5 else 10
        if not analysis.sites.count:
            return 8 if self.size <= FEW and not analysis.is_lifted else 1
        return 2 if analysis.exact else 1

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        theta = self.coordinates.theta(search.starts(self.analysis, self.coordinates, count, rng))
        if not self.is_ranked:
            return self.points(theta)
        return permuted(self.blocks, self.points(theta), self.symmetry.likeliest_orders(theta))

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        if not self.free:
            return [""] * batch_size(beliefs)
        prior = self.analysis.prior.density(self.named(Role.MODE))
        return search.degeneracies(self.analysis, self.coordinates, prior, self.theta(beliefs))

    def mirrors(self, best: Beliefs, data: Data, rng: Rng) -> list[Beliefs] | None:
        return mirrors.find(self, best, data, rng)

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        return remarks.on(self, fitted)
