"""The logistic mixed model: successes ~ Binomial(trials, logistic(η))."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.data.columns import listing
from emvb.data.design import INTERCEPT, Matrices
from emvb.errors import InputError
from emvb.kernels.linalg import diagonal
from emvb.kernels.logit_quadrature import integrate
from emvb.kernels.softplus import BOUNDS
from emvb.models.logit import chains, importance, variational
from emvb.models.logit.predictor import Inferred, Predictor
from emvb.models.mixed.base import MixedJoint
from emvb.models.mixed.effects import FIXED
from emvb.models.mixed.logistic import fisher_scoring, posterior
from emvb.models.mixed.logistic.rows import Counts
from emvb.models.mixed.logistic.statistics import summarise
from emvb.priors import Beliefs, Block, Moments, Normal, Point, Role
from emvb.priors.block import guesses, take
from emvb.priors.part import Setting
from emvb.protocols import DRAWS, EXACT, EXACT_Q, Fitted, Local, Q, Shard, Span

#: How far η is expected to vary, in logits.
_SPREAD = 1.5
#: However little one group's rows say, the default prior on G is no wider than if their sampling
#: variance were this.
_VAGUEST_GROUP = 0.5
#: Scores with several groupings average over this many values of θ.
_SCORED_DRAWS = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class LogisticMixed(MixedJoint):
    """The local step works with u ~ N(0, I), where b = L u."""

    overshoots: ClassVar[bool] = True
    curved_by: ClassVar[str | None] = "gaussian"
    remedy: ClassVar[str] = "Use a method with a prior (map, vb, nuts), or a simpler formula"

    def declare(self, setting: Setting) -> dict[str, Block]:
        groups = max(len(term.present) for term in self.effects.terms)
        variance = 1 / self.effects.extras["row_information"].item()
        noise = math.sqrt(min(variance, _VAGUEST_GROUP * setting.profile.n / groups))
        return self.declare_effects(setting, 0.0, _SPREAD, noise)

    def check_estimable(self, data: Data) -> None:
        super().check_estimable(data)
        extras = self.effects.extras
        for term, divided in zip(self.effects.terms, extras["divided_groups"], strict=True):
            is_shifted = self.is_learned(term) and INTERCEPT in term.grouping.names
            if is_shifted and not divided and not extras["separation"].any():
                raise InputError(
                    f"no group of {term.grouping.name} has both a success and a failure, so the "
                    "variance between groups has no finite estimate: leave the term out, or use "
                    "a method with a prior (map, vb, nuts)"
                )

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        """Logistic regression, whose coefficients the effects attenuate, and middling variances."""
        points, block = guesses(self.blocks, count), self.blocks[FIXED]
        for name in (name for name in self.free if name != FIXED):
            factors = np.exp(np.append(-0.5, rng.normal(0, 1.5, count - 1)))
            points[name] = Point((points[name].mean.T * factors).T)
        is_far = block.role.uses_prior and self.effects.extras["separation"].any()
        if block.role is not Role.FIXED and not is_far:
            points[FIXED] = Point(np.tile(1.1 * self.effects.extras["plain_fit"], (count, 1)))
        return self.with_rival(points)

    # The E-step.

    @property
    def _is_uncertain(self) -> bool:
        """Whether β keeps a posterior."""
        return self.blocks[FIXED].role is Role.POSTERIOR

    @property
    def families(self) -> tuple[str, ...]:
        if self._is_uncertain:
            return tuple(BOUNDS)
        return (EXACT, *BOUNDS, DRAWS) if len(self.effects.terms) == 1 else (*BOUNDS, DRAWS)

    @property
    def row_cost(self) -> float:
        return 6.0

    @property
    def _effects_a_row(self) -> int:
        return sum(term.q for term in self.effects.terms)

    @property
    def width(self) -> int:
        return 4 + len(self.effects.design.names) + 2 * self._effects_a_row

    @property
    def scratch(self) -> int:
        return 4 + len(self.effects.design.names) + self._effects_a_row**2

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        d, terms = self._effects_a_row, len(self.effects.terms)
        if q.family == EXACT:
            return len(data) * (100 + 5 * 20.0 ** min(d, 10))
        return len(data) * (300 * (d + 2 * terms) + 40 * terms * q.draws)

    def shard(self, data: Data, span: Span) -> Shard:
        frequencies = data.frequencies(span.rows)
        return Shard(span, Counts.of(self.effects.rows(data, span.rows), frequencies), frequencies)

    def memory(self, shard: Shard, q: Q) -> int:
        size = chains.memory_size if q.family == DRAWS else variational.memory_size
        groups = shard.encoded.groups
        structure = tuple((g.z.shape[1], g.parents) for g in groups)
        return size([len(g.sizes) for g in groups], structure) + shard.size * self._is_uncertain

    def _predictor(self, beliefs: Beliefs, rows: Counts) -> Predictor:
        pairs = zip(rows.groups, self.roots(beliefs), strict=True)
        terms = [groups.term(root) for groups, (root, _) in pairs]
        offsets = beliefs[FIXED].mean @ rows.x.T + rows.offset
        return Predictor(rows.successes, rows.trials, offsets, terms)

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        roots, corrections = zip(*self.roots(beliefs), strict=True)
        if q.family == DRAWS:
            # With no entropy to cancel it, the density of b differs from that of u.
            corrections = tuple(-np.log(diagonal(root)).sum(axis=1) for root in roots)

        def infer(shard: Shard) -> Local:
            rows, frequencies = shard.encoded, shard.frequencies
            predictor, precision = self._predictor(beliefs, rows), None
            if q.family == EXACT:
                found = _by_quadrature(predictor, rows)
            elif q.family == DRAWS:
                found = chains.sample(predictor, q.draws, q.rng(shard), shard.memory)
            elif self._is_uncertain:
                given = rows, frequencies, _covariance(beliefs[FIXED]), shard.memory
                found, precision = posterior.maximise(BOUNDS[q.family], predictor, *given)
            else:
                found = variational.maximise(BOUNDS[q.family], predictor, shard.memory)
            shares = found.by_row + rows.constants
            for groups, own, c in zip(rows.groups, found.by_level, corrections, strict=True):
                shares += ((own + c[:, None]) / groups.sizes).take(groups.levels, axis=1)
            at = beliefs[FIXED].mean, roots, predictor.terms
            statistics = partial(summarise, rows, frequencies, *at, found, precision)
            latents = partial(self.effects.published, roots, found.moments)
            return Local(shares @ frequencies, statistics, shares, latents=latents)

        return infer

    # The M-step.

    def update(self, statistics: Any, beliefs: Beliefs) -> Beliefs:
        roots = [root for root, _ in self.roots(beliefs)]
        return beliefs | fisher_scoring.step(
            self.blocks, self.effects.terms, statistics, beliefs, roots
        )

    def gradient(self, name: str, statistics: Any, points: Beliefs) -> Array:
        if name == FIXED:
            return fisher_scoring.fixed_slope(self.blocks[name], statistics, points[name].mean)
        conditional = self.covariance_conditional(
            name, statistics["counts"], statistics["scatters"]
        )
        return conditional.gradient(points[name].mean)

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        if self.blocks[FIXED].role is Role.MAXIMUM and self.effects.extras["separation"].any():
            return [self._separation()] * len(counts)
        reasons = np.full(len(counts), "", dtype=object)
        for term in self.effects.terms:
            for name in set(term.sets) & set(self.named(Role.MAXIMUM)):
                wide = (
                    diagonal(beliefs[name].mean).sum(axis=(1, 2, 3))
                    > (0.75 * fisher_scoring.WIDEST) ** 2
                )
                reasons[wide] = (
                    f"the sd between the groups of {term.grouping.name} grows without limit: "
                    "within each group, the outcomes are all alike or perfectly predicted"
                )
        return list(reasons)

    def _separation(self) -> str:
        design = self.effects.design
        moves = np.abs(self.effects.fixed.matrix @ self.effects.extras["separation"]) * design.scale
        names = [
            name
            for name, move in zip(design.names, moves, strict=True)
            if move > max(0.05 * moves.max(), 1e-6)
        ]
        if not names:
            return f"{design.response} never varies, so the intercept has no finite estimate"
        return (
            f"separation: some or all of {design.response} is perfectly predicted by "
            f"{listing(names)}, so the fixed effects have no finite estimate"
        )

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        notes = super().remarks(fitted, data)
        if self.blocks[FIXED].role.uses_prior and self.effects.extras["separation"].any():
            notes.append(f"{self._separation()} but for the prior")
        elif self._may_diverge(fitted, data):
            notes.append(
                f"with the groups' effects, {self.effects.design.response} is perfectly predicted, "
                "so the sds may have no finite estimate even where a bound gives one: compare "
                "mcem, or use a method with a prior (map, vb, nuts)"
            )
        return notes

    def _may_diverge(self, fitted: Fitted, data: Data) -> bool:
        """With one grouping the exact likelihood shows it. With more, only the outcomes can."""
        terms = self.effects.terms
        if len(terms) == 1 or not any(map(self.is_learned, terms)):
            return False
        if any(self.diagnose(fitted.centre, np.ones(1))):
            return False
        rows, (eta, _) = self.effects.rows(data), self.linear_predictors(fitted, data)
        return not np.where(eta > 0, rows.trials - rows.y, rows.y).any()

    # Uses of a fit.

    def predict(self, fitted: Fitted, data: Data) -> Parameters:
        own, population = map(expit, self.linear_predictors(fitted, data))
        return {"probability": own, "population_probability": population}

    def score(self, fitted: Fitted, data: Data) -> Array:
        """As new groups, whose effects are integrated out."""
        if not self._scores_by_sampling(data):
            return super().score(fitted, data)
        rng = np.random.default_rng(0)
        draws, scores = fitted.draws(_SCORED_DRAWS, rng), []
        members = [take(draws, slice(i, i + 1)) for i in range(len(draws[FIXED].mean))]
        for span in self.spans(data, 2000):
            rows, edges = self.shard(data, span).encoded, np.asarray(span.edges)
            predictors = [self._predictor(member, rows) for member in members]
            logs = importance.log_likelihoods(predictors, edges, rng)
            logs += np.add.reduceat(rows.constants, edges[:-1])
            scores.append(np.repeat(logs / np.diff(edges), np.diff(edges)))
        return np.concatenate(scores)

    def _scores_by_sampling(self, data: Data) -> bool:
        return len(self.effects.terms) > 1 and bool(self.effects.rows(data).repeats.any())

    def scoring_note(self, data: Data) -> str | None:
        if not self._scores_by_sampling(data):
            return None
        return "with several groupings, each score is an estimate by importance sampling"

    def respond(self, eta: Array, rows: Matrices, points: Beliefs, rng: Rng) -> Array:
        return rng.binomial(rows.trials.round().astype(np.int64), expit(eta))


def _covariance(fixed: Normal | Point) -> Array:
    """(batch, p, p). VB starts from a point."""
    if isinstance(fixed, Normal):
        return fixed.covariance[:, 0]
    return np.zeros((*fixed.mean.shape, fixed.mean.shape[1]))


def _by_quadrature(predictor: Predictor, rows: Counts) -> Inferred:
    y, n, offsets, (term,), _ = predictor
    edges = np.append(0, rows.groups[0].sizes.cumsum())
    found = integrate(edges, offsets, term.loadings, y, n)
    moments, weights = Moments(found.means, found.covariances), n * found.spreads
    slopes = y - n * found.chances, weights, weights, n * found.skews
    return Inferred(np.zeros_like(offsets), [found.logs], [moments], *slopes)
