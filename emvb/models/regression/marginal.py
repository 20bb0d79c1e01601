"""The regression whose latent variables are the weights: ln p(y; θ) is their evidence."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.graph import Factor, Form, Graph, Variable, each
from emvb.joint import Quantity
from emvb.models.regression.base import NOISE, Errors, RegressionJoint
from emvb.models.regression.basis import Summary
from emvb.models.regression.posterior import Posterior, given_each, given_shared
from emvb.models.regression.ridge import NO_PULL, Pull, Ridge
from emvb.models.regression.selection import Selector
from emvb.priors import Beliefs, Block, Gamma, Moments, Point, Role
from emvb.priors.block import guesses
from emvb.priors.part import Setting
from emvb.priors.supports import Count, flatten
from emvb.protocols import EXACT_Q, Local, Q, Shard


@dataclass(frozen=True, eq=False)
class Statistics:
    summary: Summary
    weights: Posterior
    errors: Errors


@dataclass(frozen=True, eq=False, kw_only=True)
class MarginalJoint(RegressionJoint):
    def declare(self, setting: Setting) -> dict[str, Block]:
        return (
            self._declare_level(setting)
            | self._declare_alpha(setting)
            | self._declare_noise(setting)
        )

    @property
    def _sharing(self) -> int:
        """How many weights have each precision."""
        return 1 if self.precisions == "each" else self.basis.size

    @property
    def _ceiling(self) -> Array:
        return self.blocks[self.alpha].support.ceiling  # type: ignore[attr-defined]

    # The E-step.

    def graph(self, data: Data) -> Graph:
        p = self.basis.size
        rows = Factor("the rows' likelihood", {"weights": each(1)}, Form.GAUSSIAN, len(data) * p)
        return Graph([Variable("weights", 1, dimension=p)], [rows])

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        p = self.basis.size
        return 300 + 40 * p + p**2 * (1 if self.precisions == "shared" else 20 + p / 20)

    @property
    def scratch(self) -> int:
        return max(1, int(self.basis.size**2 / self._sharing / self.profile.n))

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        belief, beta, shift = beliefs[self.alpha], beliefs[NOISE].mean, self._shift(beliefs)
        alpha = flatten(belief.mean)

        def infer(shard: Shard) -> Local:
            summary = shard.encoded
            if self.precisions == "shared":
                weights = given_shared(summary, summary.target(shift), alpha, beta)
            else:
                pruned = alpha > self._ceiling / 2
                weights = given_each(summary, summary.target(shift), alpha, beta, pruned)
            determined = weights.determined.sum(axis=1)
            errors = Errors.of(summary, shift, weights.errors, determined / beta)
            jensen = self._sharing * (np.log(alpha) - flatten(belief.mean_log))
            kl = (alpha * weights.squares + jensen).sum(axis=1) + weights.log_det - determined
            return Local(
                self._expected_fit(errors, beliefs) - kl / 2,
                lambda: Statistics(summary, weights, errors),
                latents=lambda: self._latents(weights, beliefs),
            )

        return infer

    @cached_property
    def kept(self) -> Mapping[str, Quantity]:
        count = {"weights_in_use": Quantity(Count(()), ())} if self.precisions == "each" else {}
        return self._weights | count

    def headlines(self, parameters: Parameters) -> list[str]:
        if (count := parameters.get("weights_in_use")) is None:
            return []
        return [f"{count:.0f} of {self.basis.size:,} weights are in use"]

    def _latents(self, weights: Posterior, beliefs: Beliefs) -> dict[str, Moments]:
        found, centre = {"coefficients": (moments := weights.moments())}, self.basis.centre
        if "level" in beliefs:
            mean = beliefs["level"].mean - moments.mean @ centre
            variance = (moments.covariance @ centre @ centre)[:, 0] + self._level_variance(beliefs)
            if self.blocks["level"].role is Role.MAXIMUM:
                variance += 1 / (self.profile.n * beliefs[NOISE].mean)
            found["intercept"] = Moments(mean[:, None], variance.reshape(-1, 1, 1, 1))
        if self.precisions == "each":
            # A prior leaves no weight at exactly 0, but switches some off to well within an sd.
            bar = weights.variances / 4 if self.blocks[self.alpha].role.uses_prior else 0
            count = (weights.squares > bar).sum(axis=1, dtype=float).reshape(-1, 1, 1)
            found["weights_in_use"] = Moments(count, 0 * count[..., None])
        return {name: found[name] for name in self.kept}

    def _draw_weights(self, points: Beliefs, rng: Rng) -> Array:
        return rng.standard_normal(self.basis.size) / np.sqrt(points[self.alpha].mean[0])

    # The M-step.

    def conditional(self, name: str, statistics: Statistics, beliefs: Beliefs) -> Any:
        if name != self.alpha:
            return self._given_errors(name, statistics.errors, beliefs)
        block, weights = self.blocks[name], statistics.weights
        squares = (weights.squares + weights.variances).reshape(-1, *block.support.shape)
        return block.base.updated(np.full(squares.shape, self._sharing / 2), squares / 2)

    def _pull(self, name: str) -> Pull:
        """What a precision's role makes of its prior. Under VB, x stands for the mean."""
        block = self.blocks[name]
        fixed = block.guess[0] if block.role is Role.FIXED else None
        return Pull(block.base.shape - (block.role is not Role.POSTERIOR), block.base.rate, fixed)

    def _mackay(self, name: str, count: float, determined: Array, squares: Array, old: Any) -> Any:
        """MacKay's update of the precision of `count` values, from the sum of their squared means
        and their effective number."""
        block, pull = self.blocks[name], self._pull(name)
        if block.role is Role.FIXED:
            return old
        determined = determined.reshape(old.mean.shape) + 2 * pull.power
        squares = squares.reshape(old.mean.shape) + 2 * pull.rate
        value = np.where(determined > 0, determined / squares, np.inf)
        if block.role is not Role.POSTERIOR:
            return self._capped(name, Point(value))
        shape = np.full(value.shape, block.prior.shape + count / 2)
        return Gamma(shape, shape / value)

    def leap(self, statistics: Statistics, beliefs: Beliefs) -> Beliefs:
        """MacKay's updates and then, with no prior, exact steps in one precision at a time.

        ln |Cov(y)| is concave in the variances, so its tangent gives a bound on the evidence.
        MacKay's values are those at which the bound is back where it began: F cannot fall.
        """
        new, weights, errors = dict(beliefs), statistics.weights, statistics.errors
        if "level" in new:
            new["level"] = self.learn("level", statistics, new)
        used = beliefs[NOISE].mean * (errors.hidden + errors.n * self._level_variance(new))
        squares = errors.squares(self._shift(new))
        new[NOISE] = self._mackay(NOISE, errors.n, errors.n - used, squares, new[NOISE])
        new[self.alpha] = self._mackay(
            self.alpha, self._sharing, weights.determined, weights.squares, new[self.alpha]
        )
        if "level" in new and self.blocks["level"].role.uses_prior:
            new["level"] = self.learn("level", statistics, new)
        if self._selects and self.blocks[self.alpha].role is Role.MAXIMUM:
            new |= self._selected(statistics.summary, new)
        return new

    # The search.

    @property
    def _selects(self) -> bool:
        return self.precisions == "each" and self.blocks[self.alpha].role is not Role.FIXED

    def _selected(self, summary: Summary, beliefs: Beliefs) -> Beliefs:
        alpha, beta = beliefs[self.alpha].mean.copy(), beliefs[NOISE].mean.copy()
        learns_noise = self.blocks[NOISE].role is Role.MAXIMUM
        for member, target in enumerate(summary.target(self._shift(beliefs))):
            ratios = np.where(
                alpha[member] > self._ceiling / 2, np.inf, alpha[member] / beta[member]
            )
            selector = Selector.of(summary, target, np.nan if learns_noise else beta[member])
            if np.isfinite((found := selector.climb(ratios)).value):
                alpha[member], beta[member] = found.ratios * found.noise, found.noise
        noise = {NOISE: Point(beta)} if learns_noise else {}
        return {self.alpha: Point(np.minimum(alpha, self._ceiling))} | noise

    @property
    def _price(self) -> float:
        """Roughly the nats by which the prior favours a weight that is off over one in use."""
        block = self.blocks[self.alpha]
        if not block.role.uses_prior:
            return 0.0
        prices = block.prior.shape * (np.log(block.prior.mean / block.unit) - 3)
        return max(float(prices.mean()), 0.0)

    @property
    def restarts(self) -> int:
        """`start` compares the maxima of the evidence exactly, but the ELBO's only roughly."""
        return 3 if self._selects and self.blocks[self.alpha].role.uses_prior else 1

    @property
    def starts_at_optimum(self) -> bool:
        return not self.blocks[self.alpha].role.uses_prior

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        summary, noise = self.summary(data), self._pull(NOISE)
        target = summary.target(self._shift(guesses(self.blocks)))[0]
        ridge = Ridge(summary, target, self.exact_fit, self.is_saturated)
        if self.precisions == "shared":
            spare = "level" in self.named(Role.POSTERIOR)
            best = np.array(ridge.best(self._pull(self.alpha), noise, spare))
            blur = np.exp(rng.normal(0, 2, (2, count)) * (np.arange(count) > 0))
            alpha, beta = best[:, None] * blur
        elif self._selects:
            selector = Selector.of(summary, target, np.nan if noise.fixed is None else noise.fixed)
            ratio = np.divide(*ridge.best(NO_PULL, noise)) if self.is_saturated else None
            alpha, beta = selector.starts(count, self._price, ratio, rng)
        else:
            return guesses(self.blocks, count)
        return {self.alpha: Point(np.minimum(alpha, self._ceiling)), NOISE: Point(beta)}
