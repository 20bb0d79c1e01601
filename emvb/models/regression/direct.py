"""The regression whose weights are parameters: for least squares, and for ADVI and NUTS."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.data.columns import listing
from emvb.graph import Factor, Graph
from emvb.joint import Quantity
from emvb.kernels.linalg import invert
from emvb.models.regression.base import NOISE, Errors, RegressionJoint
from emvb.models.regression.basis import Summary
from emvb.priors import Beliefs, Block, GivenPrecisions, Moments, Normal, Point, Role
from emvb.priors.block import guesses
from emvb.priors.part import Setting
from emvb.priors.supports import Real
from emvb.protocols import EXACT_Q, Fitted, Local, Q, Shard


@dataclass(frozen=True, eq=False, kw_only=True)
class DirectJoint(RegressionJoint):
    """Nothing is latent, so the statistics are just the `Summary` of the rows."""

    def declare(self, setting: Setting) -> dict[str, Block]:
        p, unit = self.basis.size, self.basis.spread / self.basis.unit
        prior: Any
        if self.precisions == "none":
            sd = setting.hyperparameter("coefficient_sd", 10 * unit)
            prior, parent, above = Normal(np.zeros(p), np.diag(sd**-2)[None]), None, {}
        else:
            prior, parent = GivenPrecisions(np.zeros(p)), self.alpha
            above = self._declare_alpha(setting)
        weights = setting.block(
            "coefficients", prior, Real((p,)), ("term",), guess=0, unit=unit, parent=parent
        )
        return self._declare_level(setting) | weights | above | self._declare_noise(setting)

    def graph(self, data: Data) -> Graph:
        return Graph([], [Factor("the rows' likelihood", {}, cost=len(data) * self.basis.size)])

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        return 200 + 20 * self.basis.size + self.basis.size**2 / 2

    def _residuals(self, summary: Summary, beliefs: Beliefs) -> Array:
        fitted = beliefs["coefficients"].mean @ summary.features.T
        return summary.target(self._shift(beliefs)) - fitted

    def _errors(self, summary: Summary, beliefs: Beliefs) -> Errors:
        weights = beliefs["coefficients"]
        hidden = weights.spread(summary.gram) if isinstance(weights, Normal) else 0.0
        return Errors.of(summary, self._shift(beliefs), self._residuals(summary, beliefs), hidden)

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        def infer(shard: Shard) -> Local:
            bound = self._expected_fit(self._errors(summary := shard.encoded, beliefs), beliefs)
            return Local(bound, lambda: summary, latents=lambda: self._sampling(summary, beliefs))

        return infer

    def _slope(self, summary: Summary, beliefs: Beliefs) -> Array:
        """(batch, p) the slope of Q + ln prior in the weights."""
        pull = self._residuals(summary, beliefs) @ summary.features
        prior = self.blocks["coefficients"].base.given(beliefs.get(self.alpha))
        return beliefs[NOISE].mean[:, None] * pull + prior.gradient(beliefs["coefficients"].mean)

    def conditional(self, name: str, statistics: Summary, beliefs: Beliefs) -> Any:
        weights, base = beliefs["coefficients"], self.blocks[name].base
        if name == self.alpha:
            squares = (weights.mean**2 + weights.variance).sum(axis=1)
            return base.updated(np.full(len(squares), self.basis.size / 2), squares / 2)
        if name != "coefficients":
            return self._given_errors(name, self._errors(statistics, beliefs), beliefs)
        precision = base.precision + beliefs[NOISE].mean[:, None, None] * statistics.gram
        step = np.matvec(invert(precision), self._slope(statistics, beliefs))
        return Normal(weights.mean + step, precision[:, None])

    def gradient(self, name: str, statistics: Summary, points: Beliefs) -> Array:
        if name == "coefficients":
            return self._slope(statistics, points)
        return super().gradient(name, statistics, points)

    # Least squares.

    @property
    def _is_least_squares(self) -> bool:
        return self.precisions == "none" and self.blocks["coefficients"].role is Role.MAXIMUM

    def _inverse(self, summary: Summary) -> Array:
        """Kernels shade into collinearity, and are cut off where their weights' covariance, which
        squares the condition number, would be lost in rounding. Aliased terms are out already."""
        return summary.pseudo_inverse(0 if self.basis.sites is None else 1e-7)

    def learn(self, name: str, statistics: Summary, beliefs: Beliefs) -> Any:
        if name == "coefficients" and self._is_least_squares:
            return self._least_squares(statistics, beliefs)
        return super().learn(name, statistics, beliefs)

    def _least_squares(self, summary: Summary, beliefs: Beliefs) -> Point:
        return Point(summary.target(self._shift(beliefs)) @ self._inverse(summary).T)

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        summary, points = self.summary(data), guesses(self.blocks, count)
        points["coefficients"] = self._least_squares(summary, points)
        noise = summary.n / self._errors(summary, points).misfit
        return points | {NOISE: Point(np.minimum(noise, 100 * self.exact_fit))}

    @property
    def redundant(self) -> int:
        return int(self.basis.aliased.sum()) * self._is_least_squares

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        basis, summary = self.basis, self.summary(data)
        if not self._is_least_squares:
            return super().remarks(fitted, data)
        if basis.aliased.any():
            names = listing([basis.terms[j] for j in np.flatnonzero(basis.aliased)])
            return [f"gave no weight to {names}: constant, or made of earlier terms"]
        rank = round(float(np.vecdot(self._inverse(summary), summary.features.T).sum()))
        return [
            f"only {rank:,} of the {basis.size:,} basis functions are independent, so these are "
            "the smallest of the weights that fit best, and BIC counts too many"
        ] * (rank < basis.size)

    # What a fit reports.

    @property
    def kept(self) -> Mapping[str, Quantity]:
        """For least squares, the weights' sampling covariance, which predictions allow for."""
        return {"coefficients": self._weights["coefficients"]} if self._is_least_squares else {}

    def _sampling(self, summary: Summary, beliefs: Beliefs) -> dict[str, Moments]:
        inverse, noise = self._inverse(summary), beliefs[NOISE].mean[:, None, None, None]
        mean, covariance = beliefs["coefficients"].mean[:, None], inverse @ inverse.T / noise
        return {"coefficients": Moments(mean, covariance)}

    @property
    def derived(self) -> Mapping[str, Quantity]:
        intercept = {name: each for name, each in self._weights.items() if name == "intercept"}
        return intercept | dict(super().derived)

    def derive(self, values: Parameters) -> Parameters:
        if "level" not in values:
            return super().derive(values)
        intercept = values["level"][:, 0] - values["coefficients"] @ self.basis.centre
        return {"intercept": intercept} | super().derive(values)

    def _draw_weights(self, points: Beliefs, rng: Rng) -> Array:
        return points["coefficients"].mean[0]
