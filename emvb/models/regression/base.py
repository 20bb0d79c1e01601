"""What a regression's joint is, whether its weights are latent variables or parameters."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.data.columns import listing
from emvb.errors import InputError
from emvb.joint import Joint, Quantity
from emvb.models.regression.basis import Basis, Summary
from emvb.models.regression.forecast import Forecast
from emvb.priors import Beliefs, Block, Gamma, Normal, Point, Role
from emvb.priors.block import batch_size
from emvb.priors.normal import LOG_TWO_PI
from emvb.priors.part import Setting
from emvb.priors.supports import Positive, Real
from emvb.protocols import Fitted, Shard, Span

NOISE = "noise_precision"
#: A pruned weight's precision, in units of one that would allow it to explain all of y.
PRUNED = 1e30
_DRAWS = 500


class Scalar(Real):
    """One number, stored as the vector of one that a `Normal` describes."""

    @property
    def public_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def free_shape(self) -> tuple[int, ...]:
        return ()

    def publish(self, values: Array) -> Array:
        return values[:, 0]

    def absorb(self, public: Array) -> Array:
        return public[:, None]


@dataclass(frozen=True, eq=False)
class Errors:
    """Weighted sums of e = y − level − φ · E[w]. Each has a batch axis.

    Attributes:
        shift: The level at which they were taken, less the response's origin.
        total, misfit: Σ e and Σ e².
        hidden: Σ Var(φ · w).
    """

    n: float
    shift: Array
    total: Array
    misfit: Array
    hidden: Array | float

    @classmethod
    def of(cls, summary: Summary, shift: Array, errors: Array, hidden: Any = 0.0) -> "Errors":
        return cls(summary.n, shift, errors @ summary.ones, np.vecdot(errors, errors), hidden)

    def squares(self, shift: Array) -> Array:
        """Σ e² at another level."""
        move = shift - self.shift
        return self.misfit - move * (2 * self.total - self.n * move)


@dataclass(frozen=True, eq=False, kw_only=True)
class RegressionJoint(Joint):
    """The level is the fitted response where φ is at its centre, and so is all but independent of
    the weights, wherever the predictors lie."""

    basis: Basis
    precisions: str
    _latest: dict[Data, Summary] = field(default_factory=dict, init=False, repr=False)

    pools_rows: ClassVar[bool] = True
    remedy: ClassVar[str] = "Use fewer terms, or vb, whose prior keeps the noise from 0"

    @property
    def alpha(self) -> str:
        """The name of the block of the weights' precisions."""
        return "weight_precisions" if self.precisions == "each" else "weight_precision"

    def _declare_level(self, setting: Setting) -> dict[str, Block]:
        if not self.basis.design.has_intercept:
            return {}
        origin, spread, stated = self.basis.origin, self.basis.spread, setting.hyperparameter
        mean, sd = stated("level_mean", origin, -np.inf), stated("level_sd", 3 * spread)
        prior = Normal(mean[None], np.full((1, 1, 1), sd**-2))
        return setting.block("level", prior, Scalar((1,)), (), guess=origin, unit=spread)

    def _declare_alpha(self, setting: Setting) -> dict[str, Block]:
        each, basis, stated = self.precisions == "each", self.basis, setting.hyperparameter
        sizes, n = (basis.unit / basis.spread) ** 2, setting.profile.n
        unit: Any = sizes if each else sizes.sum()
        # The shape sets the price of a weight in use. Many predictors need a high one, or the noise
        # is fitted. Kernels overlap, and so offer the noise far fewer directions than their number.
        sparsity = 0.05 + min(basis.size / n, 3) / 10 if basis.sites is None else 0.03
        shape = stated("precision_shape", sparsity if each else 0.1)
        # A weight is switched off by a prior variance far below its sampling variance.
        rate = stated("precision_rate", (1e-8 / n if each else 1e-3) / unit)
        prior = Gamma(np.full(rate.shape, shape), rate)
        support = Positive(rate.shape, PRUNED * unit)
        return setting.block(self.alpha, prior, support, ("term",) * each, guess=unit, unit=unit)

    def _declare_noise(self, setting: Setting) -> dict[str, Block]:
        variance, stated = self.basis.spread**2, setting.hyperparameter
        prior = Gamma(stated("noise_shape", 0.1), stated("noise_rate", 1e-6 * variance))
        return setting.block(NOISE, prior, Positive(()), (), guess=2 / variance, unit=1 / variance)

    @property
    def coords(self) -> dict[str, Any]:
        return {"term": self.basis.names}

    # The data. All rows share the weights, so they make one shard.

    def spans(self, data: Data, rows: int) -> list[Span]:
        return [Span(slice(0, len(data)))]

    def summary(self, data: Data) -> Summary:
        """The start and the E-step read the same rows, so the latest summary is kept."""
        if (found := self._latest.get(data)) is None:
            self._latest.clear()
            found = self._latest[data] = Summary.merged(data.map(self.basis.summarise))
        return found

    def shard(self, data: Data, span: Span) -> Shard:
        return Shard(span, self.summary(data), np.array([data.n]))

    @property
    def search_rows(self) -> int:
        """A sample would save nothing, and would hide the weak weights."""
        return sys.maxsize

    # The level and the noise.

    def _shift(self, beliefs: Beliefs) -> Array:
        """(batch,) E[level], less the response's origin."""
        if "level" not in beliefs:
            return np.zeros(batch_size(beliefs))
        return beliefs["level"].mean[:, 0] - self.basis.origin

    def _level_variance(self, beliefs: Beliefs) -> Array | float:
        return beliefs["level"].variance[:, 0] if "level" in beliefs else 0.0

    def _squares(self, errors: Errors, beliefs: Beliefs) -> Array:
        """(batch,) Σ E[(y − level − φ · w)²]."""
        doubt = errors.hidden + errors.n * self._level_variance(beliefs)
        return errors.squares(self._shift(beliefs)) + doubt

    def _expected_fit(self, errors: Errors, beliefs: Beliefs) -> Array:
        """(batch,) E ln p(y | w, θ)."""
        noise = beliefs[NOISE]
        constant = errors.n * (noise.mean_log - LOG_TWO_PI)
        return (constant - noise.mean * self._squares(errors, beliefs)) / 2

    def _given_errors(self, name: str, errors: Errors, beliefs: Beliefs) -> Any:
        """The conditional distribution of the level or of the noise's precision."""
        base = self.blocks[name].base
        if name == NOISE:
            squares = self._squares(errors, beliefs)
            return base.updated(np.full(len(squares), errors.n / 2), squares / 2)
        noise, level = beliefs[NOISE].mean[:, None], self.basis.origin + errors.shift[:, None]
        precision = base.precision[0] + errors.n * noise
        step = (base.gradient(level) + noise * errors.total[:, None]) / precision
        return Normal(level + step, precision[..., None, None])

    # Trouble.

    @property
    def is_saturated(self) -> bool:
        """Whether there are enough functions to pass through any responses."""
        return self.basis.sites is not None or self.basis.size + 1 >= self.profile.n

    @cached_property
    def exact_fit(self) -> float:
        """A precision of the noise that only an exact fit gives."""
        sd = (1e-5 if self.is_saturated else 1e-10) * self.basis.spread
        return (sd + 1e-14 * abs(self.basis.origin)) ** -2

    def _capped(self, name: str, belief: Any) -> Any:
        """With no prior, a precision stops where it has shown that it is heading for infinity."""
        block = self.blocks[name]
        if block.role is not Role.MAXIMUM or not isinstance(block.support, Positive):
            return belief
        ceiling = 100 * self.exact_fit if name == NOISE else block.support.ceiling
        return Point(np.minimum(belief.mean, ceiling))

    def learn(self, name: str, statistics: Any, beliefs: Beliefs) -> Any:
        return self._capped(name, super().learn(name, statistics, beliefs))

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        if self.blocks[NOISE].role is not Role.MAXIMUM:
            return super().diagnose(beliefs, counts)
        reason = (
            f"the {self.basis.size:,} basis function(s) fit {self.basis.design.response} exactly, "
            "so the noise fell to 0 and the likelihood has no maximum"
        )
        return [reason * bool(noise > self.exact_fit) for noise in beliefs[NOISE].mean]

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        if (basis := self.basis).sites is not None:
            return []
        constant, proportional = np.flatnonzero(basis.scale == 0), self.summary(data).proportional()
        found = {
            "constant, so the data say nothing about its weight": constant,
            "proportional, so only the prior divides their weight": proportional,
        }
        return [
            f"{listing([basis.terms[j] for j in terms])}: {trouble}"
            for trouble, terms in found.items()
            if len(terms)
        ]

    # What a fit reports.

    @cached_property
    def _weights(self) -> dict[str, Quantity]:
        intercept = {"intercept": Quantity(Real(()), ())} if "level" in self.blocks else {}
        return intercept | {"coefficients": Quantity(Real((self.basis.size,)), ("term",))}

    @property
    def derived(self) -> Mapping[str, Quantity]:
        return {"noise_variance": Quantity(Positive(()), ())}

    def derive(self, values: Parameters) -> Parameters:
        return {"noise_variance": 1 / values[NOISE]}

    @property
    def shown(self) -> list[str]:
        return [*self._weights, "noise_variance", *[self.alpha] * (self.precisions == "shared")]

    def predict(self, fitted: Fitted, data: Data) -> Parameters:
        draws, centre = fitted.draws(_DRAWS, np.random.default_rng(0)), fitted.centre
        moments = fitted.latents.get("coefficients")
        forecast = Forecast(
            levels=self.basis.origin + self._shift(draws),
            weights=draws["coefficients"].mean if moments is None else moments.mean[0],
            noises=1 / draws[NOISE].mean,
            level=self.basis.origin + self._shift(centre)[0],
            mean=centre["coefficients"].mean[0] if moments is None else moments.mean[0, 0],
            covariance=None if moments is None else moments.covariance[0, 0],
        )
        return forecast.table(self.basis, data)

    def score(self, fitted: Fitted, data: Data) -> Array:
        densities = self.predict(fitted, data)["log_density"]
        if (unscored := np.isnan(densities)).any():
            row = int(unscored.argmax())
            column = data.columns[int(np.isnan(data.values[row]).argmax())]
            raise InputError(f"row {row + 1} cannot be scored without a value for {column!r}")
        return densities

    def _draw_weights(self, points: Beliefs, rng: Rng) -> Array:
        """(p,) the weights of a simulation from the first of a batch of points."""
        raise NotImplementedError

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        response, profile = self.basis.design.response, self.profile
        if like is None or response not in profile.columns:
            raise InputError(
                "a regression simulates only a plain response, at given predictors; draw from the "
                "`mean` and `sd` of its predictions instead"
            )
        weights, rows = self._draw_weights(points, rng), np.array(like, dtype=float)
        pieces = self.basis.pieces(Data(rows, profile.columns, profile.levels))
        signal = np.concatenate([piece.offset + piece.features @ weights for piece in pieces])
        signal += self.basis.origin + self._shift(points)[0]
        rows[:, profile.columns.index(response)] = rng.normal(signal, points[NOISE].mean[0] ** -0.5)
        return signal, rows
