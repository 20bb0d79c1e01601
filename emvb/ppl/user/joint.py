"""A user's model as the `Joint` that every method runs on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.elimination import Route
from emvb.errors import InputError
from emvb.graph import Graph
from emvb.inference.sweep import PIECE_CELLS
from emvb.models.described import DescribedJoint
from emvb.ppl.user import mirrors, routing, search
from emvb.ppl.user.analysis import Analysis
from emvb.ppl.user.coordinates import Coordinates, Function
from emvb.ppl.user.fields import SAMPLED, NodeField
from emvb.ppl.user.integrating import Integration
from emvb.ppl.user.pilot import FEW
from emvb.ppl.user.prior import Density
from emvb.ppl.user.scores import Expected, Theta
from emvb.ppl.user.supports import Transformed
from emvb.ppl.user.symmetry import Symmetry
from emvb.ppl.user.tape.program import expand
from emvb.priors import Beliefs, Block, Point, Role
from emvb.priors.block import COMPONENT_DIMS, batch_size, permuted
from emvb.priors.distribution import reveal
from emvb.priors.part import Setting
from emvb.priors.supports import Positive, Real
from emvb.protocols import DRAWS, EXACT, EXACT_Q, Fitted, Local, Q, Shard

#: An approximate E-step is offered if it takes no more than this many nanoseconds.
_SLOWEST = 1e10
#: The prior chooses among the orders of up to this many components.
_RANKED = 6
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
class UserJoint(DescribedJoint):
    symmetry: Symmetry

    many_rows: ClassVar[int] = 500

    @property
    def analysis(self) -> Analysis:
        return self.symmetry.analysis

    # The blocks of θ.

    def declare(self, setting: Setting) -> dict[str, Block]:
        analysis, blocks = self.analysis, dict[str, Block]()
        for index, variable in enumerate(analysis.reading.parameters):
            support, value = analysis.coordinates.supports[index], analysis.centre[index][0, 0]
            own = analysis.pilot.newton.units[analysis.coordinates.slots[index]]
            unit = np.ones(value.shape)
            if isinstance(support, Real):
                unit = own.reshape(value.shape)
            elif isinstance(support, Positive):
                unit = value
            elif isinstance(support, Transformed):
                unit *= np.median(
                    own[support.straight] if support.straight.any() else np.abs(value) + 1e-300
                )
            elif math.isfinite(width := support.limits[1] - support.limits[0]):
                unit *= min(width, max(np.max(value) - support.limits[0], 1.0))
            dims, axes = list(variable.dims), self.symmetry.axes[index]
            dims = [f"{dim} " if dim in COMPONENT_DIMS else dim for dim in dims]
            for axis, dim in zip(axes, COMPONENT_DIMS, strict=False):
                dims[axis] = dim
            # Relabelling must leave these as they are.
            guess, unit = (each.mean(axis=axes, keepdims=True) for each in (value, unit))
            blocks |= setting.block(
                variable.name, None, support, tuple(dims), guess=guess, unit=unit, conjugate=False
            )
        return blocks

    def theta(self, beliefs: Beliefs) -> list[Array]:
        count, values = batch_size(beliefs), [beliefs[name].mean for name in self.blocks]
        return [(x if len(x) == count else x.repeat(count, axis=0))[:, None] for x in values]

    def points(self, theta: Theta) -> Beliefs:
        return {name: Point(values[:, 0]) for name, values in zip(self.blocks, theta, strict=True)}

    @cached_property
    def coordinates(self) -> Coordinates:
        held = {i: b.guess for i, b in enumerate(self.blocks.values()) if b.role is Role.FIXED}
        return replace(self.analysis.coordinates, held=held)

    @cached_property
    def _prior(self) -> Density:
        return self.analysis.prior.density(self.named(Role.MODE))

    @cached_property
    def _priors(self) -> list[Function]:
        return self.analysis.prior.functions(self.named(Role.MODE))

    def penalty(self, beliefs: Beliefs) -> Any:
        return (
            -self._prior.value(self.theta(beliefs))
            if self._priors
            else np.zeros(batch_size(beliefs))
        )

    @property
    def without_evidence(self) -> str | None:
        prior, names = self.analysis.prior, self.named(Role.MODE)
        undrawable = names and not prior.without_evidence(names) and prior.undrawable
        return (
            f"{undrawable}, so there is no evidence"
            if undrawable
            else prior.without_evidence(names)
        )

    def prior_points(self, count: int, rng: Rng) -> Beliefs:
        if self.without_evidence:
            raise InputError(self.without_evidence)
        draws = self.analysis.prior.draws(count, rng)
        return {
            n: Point(draws[n] if n in self.named(Role.MODE) else b.guess.repeat(count, axis=0))
            for n, b in self.blocks.items()
        }

    # The E-step.

    @cached_property
    def families(self) -> tuple[str, ...]:
        analysis = self.analysis
        offered = [analysis.field.name, DRAWS] if analysis.is_colourable else []
        return EXACT, *(name for name in offered if self._approximate_work(Q(name, 1)) < _SLOWEST)

    def graph(self, data: Data) -> Graph:
        return self.analysis.structure.graph

    def route(self, data: Data) -> Route:
        return self.analysis.route

    def _approximate_work(self, q: Q) -> float:
        analysis = self.analysis
        passes = analysis.chains.passes(q.draws) if q.family == DRAWS else analysis.field.passes
        return passes * (analysis.one_pass + 10 * analysis.sites.count)

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        return self.analysis.route.operations if q.family == EXACT else self._approximate_work(q)

    @property
    def scratch(self) -> int:
        """So that the members of a batch come as many at a time as the E-step takes."""
        exact, structure = self.analysis.exact, self.analysis.structure
        members = (
            exact.scores.members_at_once(exact.settings)
            if exact
            else structure.scores.members_at_once(16)
        )
        return PIECE_CELLS // members + 1

    def memory(self, shard: Shard, q: Q) -> int:
        return self.analysis.chains.memory if q.family == DRAWS else self.analysis.field.memory

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        analysis, theta, exact = self.analysis, self.theta(beliefs), self.analysis.exact
        pieces = routing.in_pieces(exact, theta) if exact and q.family == EXACT else []

        def step(shard: Shard) -> Local:
            found: Expected | None = None
            if q.family == DRAWS:
                bound, found = analysis.chains.infer(theta, shard.memory, q.draws, q.rng(shard))
            elif q.family != EXACT:
                bound, found = analysis.field.infer(theta, shard.memory)
            elif exact is None:
                raise InputError(f"this needs p(z | x; θ), but {analysis.route.reason}")
            elif len(pieces) == 1:
                bound, found = exact.infer(theta)
            else:
                bound = routing.log_likelihood(exact, theta)

            def each_q() -> Any:
                return (
                    [found]
                    if found
                    else (exact.infer([x[own] for x in theta])[1] for own in pieces)
                )  # type: ignore[union-attr]

            power = float(shard.frequencies[0])
            return Local(
                power * reveal(bound),
                lambda: Statistics(found or routing.posterior(exact, theta), beliefs, power),  # type: ignore[arg-type]
                counts=np.concatenate([analysis.labels[0].counts(each) for each in each_q()])
                if self.k > 1
                else None,
                latents=lambda: analysis.summaries.pooled(each_q()),
            )

        return step

    def bound_error(self, beliefs: Beliefs, q: Q, memory: Array | None, data: Data) -> float:
        field = self.analysis.field if q.family == SAMPLED else None
        if not isinstance(field, NodeField):
            return 0.0
        state = np.full((1, field.memory), np.nan) if memory is None else memory.copy()
        return field.error(self.theta(beliefs), state)

    # The M-step.

    def expected(self, statistics: Statistics, points: Beliefs) -> Array:
        """Q(θ, θ_old) at each point."""
        return statistics(self.theta(points))[0]

    def gradient(self, name: str, statistics: Statistics, points: Beliefs) -> Array:
        if statistics.slopes[0] is not points:
            theta = self.theta(points)
            slopes = (
                statistics.q.own_slopes(theta)
                if points is statistics.beliefs
                else statistics.q(theta)[1]
            )
            slopes = [statistics.power * slope for slope in slopes]
            if self._priors:
                slopes = list(map(np.add, slopes, self._prior(theta)[1]))
            statistics.slopes = (
                points,
                {n: x[:, 0] for n, x in zip(self.blocks, slopes, strict=True)},
            )
        return statistics.slopes[1][name]

    def _climb(self, newton: Any, function: Function, beliefs: Beliefs, limit: int) -> Beliefs:
        if not self.free:
            return beliefs
        objective = self.coordinates.objective(function, *self._priors)
        return self.points(
            self.coordinates.theta(
                newton.climb(
                    objective, self.coordinates.of(self.theta(beliefs)), limit, limit < _ALL_STEPS
                )
            )
        )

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
        return self._climb(
            self.analysis.pilot.dense, partial(routing.likelihood, exact), beliefs, _FIRST_STEPS
        )

    # The search.

    @property
    def restarts(self) -> int:
        analysis = self.analysis
        if not self.free:
            return 1
        if analysis.sites.radices.any():
            # An M-step costs ten E-steps, so the core's allowance for cost comes too late.
            return 4 if not analysis.exact else 24 if analysis.route.operations < 3e5 else 10
        return 8 if not analysis.sites.count else 2 if analysis.exact else 1

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        points = self.points(
            self.coordinates.theta(search.starts(self.analysis, self.coordinates, count, rng))
        )
        return (
            permuted(self.blocks, points, self.symmetry.likeliest_orders(self.theta(points)))
            if self._is_ranked
            else points
        )

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        if not self.free:
            return [""] * batch_size(beliefs)
        return search.degeneracies(
            self.analysis, self.coordinates, self._prior, self.theta(beliefs)
        )

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        exact, notes = self.analysis.exact, []
        if isinstance(exact, Integration) and (finer := exact.finer()):
            theta = self.theta(fitted.centre)
            error = abs(exact.infer(theta)[0][0] - finer[-1].infer(theta)[0][0])
            if error > 10 * routing.QUADRATURE_ERROR:
                notes.append(
                    f"at this estimate, quadrature is off by {error:.2g} nats; check it by mcem"
                )
        if self.analysis.prior.without_evidence(self.named(Role.MODE)):
            notes.append(
                "the prior is not normalised, so the objective includes an unknown constant"
            )
        return notes

    # Symmetry.

    @cached_property
    def classes(self) -> list[Array]:
        return self.swappable(self.symmetry.pinned if self.k > 1 else ())

    @property
    def _is_ranked(self) -> bool:
        """Whether only the prior tells the components apart."""
        return len(self.classes) > 1 and self.k <= _RANKED and len(self.swappable(())) == 1

    def canonical(self, beliefs: Beliefs) -> Beliefs:
        swap, has_prior = self.symmetry.swap, bool(self.named(Role.MODE))
        if not swap or self.coordinates.held or (has_prior and not self.symmetry.prior_allows_swap):
            return beliefs
        theta = self.theta(beliefs)
        standard = swap(theta)
        return beliefs if all(map(np.array_equal, theta, standard)) else self.points(standard)

    def order(self, beliefs: Beliefs) -> Array:
        """By the mean of the data that each explains, unless the prior says which is which."""
        orders, analysis = super().order(beliefs), self.analysis
        if self._is_ranked and not self.named(Role.MODE):
            return self.symmetry.likeliest_orders(self.theta(beliefs))
        if self.k > 1 and analysis.exact:
            labels = analysis.labels[0]
            chances = labels.chances(routing.posterior(analysis.exact, self.theta(beliefs)))
            keys = labels.centres(chances) if labels.features.size else chances.sum(axis=2)
            for members in self.classes:
                orders[:, members] = members[np.argsort(keys[:, members], kind="stable")]
        return orders

    def mirrors(self, best: Beliefs, data: Data, rng: Rng) -> list[Beliefs] | None:
        return mirrors.find(self, best, data, rng)

    # What a fit reports.

    def derive(self, values: Parameters) -> Parameters:
        theta, nodes = (
            self.theta({n: Point(values[n]) for n in self.blocks}),
            self.analysis.reading.derived,
        )
        results = zip(nodes.items(), self.analysis.derive(*theta), strict=True)
        return {
            n: np.array(expand(x, (len(theta[0]), 1, *node.shape))[:, 0], float)
            for (n, node), x in results
        }
