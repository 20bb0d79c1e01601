"""The linear mixed model: y ~ N(η, residual_variance)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.data.design import INTERCEPT, Matrices
from emvb.errors import InputError
from emvb.graph import Form
from emvb.kernels.linalg import diagonal, invert, outer
from emvb.models.mixed.base import MixedJoint
from emvb.models.mixed.basis import EffectCovariance
from emvb.models.mixed.effects import FIXED
from emvb.models.mixed.layout import Crossing
from emvb.models.mixed.linear.expansion import expand
from emvb.models.mixed.linear.posterior import Posterior
from emvb.models.mixed.linear.reduction import reduce_rows
from emvb.models.mixed.linear.scan import Peak
from emvb.models.mixed.linear.scores import given_training, row_scores
from emvb.priors import Beliefs, Block, InverseGamma, Moments, Normal, Point, Role
from emvb.priors.block import guesses
from emvb.priors.normal import LOG_TWO_PI, times
from emvb.priors.part import Setting
from emvb.priors.supports import Positive
from emvb.protocols import EXACT_Q, Fitted, Local, Q, Shard, Span

RESIDUAL = "residual_variance"
#: A residual sd below this share of the response's size, or of its spread, is rounding error.
_ROUNDING, _EXACT_FIT = 1e-14, 1e-9
#: Shares of the residual variance that least squares suggests.
_VANISHED, _COLLAPSED = 1e-7, 1e-12
#: Nested groups are solved in dense blocks of about this many effects.
_DENSE = 48


class _Sizes(NamedTuple):
    """The training rows; the inner groups and their q; all other effects, and a block of them."""

    rows: float
    groups: int
    q: int
    others: int
    dense: float


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearMixed(MixedJoint):
    form: ClassVar[Form] = Form.GAUSSIAN
    # β and the variances each take a step that climbs, but they take them at the same time.
    overshoots: ClassVar[bool] = True

    @cached_property
    def _origin(self) -> Array:
        """Least squares for β, about which all sums are taken."""
        return self.effects.extras["least_squares"]

    def declare(self, setting: Setting) -> dict[str, Block]:
        design, (spread, noise) = self.effects.design, self.effects.extras["residual_sd"]
        centre, total = design.response_centre, design.response_scale
        if noise <= max(_EXACT_FIT * spread, _ROUNDING * np.hypot(centre, total)):
            if RESIDUAL not in setting.fixed:
                raise InputError(
                    f"the formula fits {design.response} exactly, so the likelihood has no "
                    "maximum: look for a response that is constant within groups, or a predictor "
                    "that gives it away"
                )
            total, spread, noise = (total or 1.0,) * 3
        blocks = self.declare_effects(setting, centre, total or spread, noise, spread)
        shape = setting.hyperparameter("residual_shape", 0.5)
        prior = InverseGamma(shape, setting.hyperparameter("residual_scale", shape * noise**2))
        own = setting.block(RESIDUAL, prior, Positive(()), (), guess=noise**2, unit=noise**2)
        return blocks | own

    def check_estimable(self, data: Data) -> None:
        super().check_estimable(data)
        for term in filter(self.is_learned, self.effects.terms):
            is_alone = len(term.present) >= data.n and INTERCEPT in term.grouping.names
            if is_alone and self.blocks[RESIDUAL].role is Role.MAXIMUM:
                raise InputError(
                    f"every group of {term.grouping.name} has one row, so its variance cannot be "
                    f"told from the residual variance: leave the term out, or fix {RESIDUAL}"
                )

    @cached_property
    def _peak(self) -> Peak | None:
        """That of the likelihood, if it was scanned and is what the fit climbs."""
        is_free = all(block.role is Role.MAXIMUM for block in self.blocks.values())
        extras = self.effects.extras
        return Peak.unpack(extras["peak"]) if is_free and "peak" in extras else None

    @property
    def restarts(self) -> int:
        return 1 if self._peak else super().restarts

    @property
    def starts_at_optimum(self) -> bool:
        return bool(self._peak and self._peak.is_exact)

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        """The peak, or least squares with the variance between groups shared among the effects."""
        terms, (spread, noise) = self.effects.terms, self.effects.extras["residual_sd"]
        share = (spread**2 - noise**2) / sum(term.q for term in terms)
        jitter = np.exp(rng.normal(0, 2, (len(self.blocks), count)) * (np.arange(count) > 0))
        points, peak = guesses(self.blocks, count), self._peak
        points[FIXED] = Point(np.tile(peak.coefficients if peak else self._origin, (count, 1)))
        if peak:
            points[RESIDUAL] = Point(np.full(count, peak.residual_variance))
        for (name, block), factors in zip(self.blocks.items(), jitter, strict=True):
            if isinstance(support := block.support, EffectCovariance):
                # EM is quicker to lower a variance than to raise it from near 0.
                variance = peak.effect_variance if peak else max(share, support.resolution)
                points[name] = Point(variance * factors.reshape(-1, 1, 1, 1, 1) * np.eye(support.b))
        return self.with_rival(points)

    def _residual_is_below(self, beliefs: Beliefs, share: float) -> Array:
        block = self.blocks[RESIDUAL]
        return (block.role is Role.MAXIMUM) & (beliefs[RESIDUAL].typical < share * block.unit)

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        reason = "the effects fit every row exactly, so the residual variance collapsed to 0"
        return [reason * int(low) for low in self._residual_is_below(beliefs, _COLLAPSED)]

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        note = f"{RESIDUAL} is estimated at 0: the effects are numerous enough to fit every row"
        is_zero = self._residual_is_below(fitted.centre, _VANISHED).any()
        return super().remarks(fitted, data) + [note] * int(is_zero)

    # The E-step.

    @cached_property
    def _sizes(self) -> _Sizes:
        inner, (rows, units) = self.effects.terms[self.effects.inner], self.effects.extras["size"]
        others = sum(len(term.present) * term.q for term in self.effects.terms if term is not inner)
        return _Sizes(
            rows, len(inner.present), inner.q, others, min(others, max(others / units, _DENSE))
        )

    @property
    def width(self) -> int:
        """Only what a shard keeps beyond the size of the data themselves counts against it."""
        (rows, groups, q, _, _), p = self._sizes, len(self._origin)
        return max(int(groups * q * (p + 2 * q) / rows) - len(self.profile.columns), 0)

    @property
    def scratch(self) -> int:
        rows, groups, q, others, dense = self._sizes
        return 1 + int(4 * (groups * q**2 + others * dense + len(self._origin) ** 2) / rows)

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        rows, groups, size, others, dense = self._sizes
        touched = len(self._origin) + 1 + min(dense, rows / groups * (len(self.effects.terms) - 1))
        each = 30 + 6 * size**3 + 2 * size * touched**2
        return (groups * each + others * dense * (30 + dense / 8)) * len(data) / rows

    def spans(self, data: Data, rows: int) -> list[Span]:
        if self._sizes.others:
            rows = min(rows, 1 + int(_DENSE * self._sizes.rows / self._sizes.others))
        return super().spans(data, rows)

    def _rows(self, data: Data, span: Span) -> Matrices:
        rows = self.effects.rows(data, span.rows)
        return replace(rows, y=rows.y - rows.x @ self._origin)

    def shard(self, data: Data, span: Span) -> Shard:
        rows, copies = partial(self._rows, data, span), data.frequencies(span.rows)
        return Shard(span, (reduce_rows(rows(), copies, self.effects.inner), rows), copies)

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        roots, corrections = zip(*self.roots(beliefs), strict=True)
        fixed, residual = beliefs[FIXED], beliefs[RESIDUAL]
        last = np.ones((len(fixed.mean), len(self._origin) + 1))
        last[:, :-1] = self._origin - fixed.mean
        uncertainty = fixed.covariance[:, 0] if isinstance(fixed, Normal) else None
        precision, constant = residual.mean_inverse, LOG_TWO_PI + residual.mean_log

        def infer(shard: Shard) -> Local:
            reduced, rows = shard.encoded
            found = Posterior(reduced, self.effects.inner, roots, precision, last, uncertainty)
            bound = -(reduced.n * constant + found.distance) / 2
            for groups, logs, c in zip(reduced.groups, found.log_dets, corrections, strict=True):
                bound += c * groups.total - logs @ groups.copies / 2
            return Local(
                bound,
                partial(self._statistics, found),
                lambda: row_scores(found, rows(), constant),
                latents=partial(self._latents, found),
            )

        return infer

    def _statistics(self, found: Posterior) -> dict[str, Any]:
        counts, scatters, expansion = [], [], {}
        # At the posterior, E(|residuals|² × precision + |u|²) = the distance + the size of u.
        squares = found.distance
        for g, (mean, shrinkage) in enumerate(found.moments):
            (_, copies, total, grams, _), root = found.reduced.groups[g], found.roots[g]
            (batch, count, q), identity = mean.shape, np.eye(mean.shape[2])
            each = (outer(mean, mean) - shrinkage).reshape(batch, count, -1)
            excess = (copies @ each).reshape(batch, q, q)
            squares = squares - diagonal(excess).sum(axis=1)
            counts.append(total)
            scatters.append(root @ (excess + total * identity) @ root.mT)
            if self.is_learned(self.effects.terms[g]):
                products = (grams.reshape(count, -1).T * copies) @ (each + identity.ravel())
                products *= found.precision[:, None, None]
                expansion[g] = excess, products.reshape(batch, q, q, q, q).swapaxes(2, 3)
        return {
            "n": found.reduced.n,
            "gram": found.gram,
            "squares": squares / found.precision,
            "counts": tuple(counts),
            "scatters": tuple(scatters),
            "expansion": expansion,
        }

    def _latents(self, found: Posterior) -> dict[str, Moments]:
        moments = (Moments(mean, np.eye(mean.shape[2]) - less) for mean, less in found.moments)
        return self.effects.published(found.roots, moments)

    # The M-step.

    def conditional(self, name: str, statistics: Any, beliefs: Beliefs) -> Any:
        """That of β has the effects summed out, so its mode is generalised least squares."""
        base = self.blocks[name].base
        if name == FIXED:
            gram = statistics["gram"]
            precision = base.precision + gram[:, None, :-1, :-1]
            pull = base.gradient(self._origin) + gram[:, -1, :-1]
            return Normal(self._origin + times(invert(precision), pull), precision)
        if name == RESIDUAL:
            return base.updated(statistics["n"], statistics["squares"])
        return self.covariance_conditional(name, statistics["counts"], statistics["scatters"])

    def leap(self, statistics: Any, beliefs: Beliefs) -> Beliefs:
        """The M-step, with parameter expansion for each covariance that has no prior."""
        expanded: Beliefs = {}
        unit = float(self.blocks[RESIDUAL].unit)
        for g, (excess, curvature) in statistics["expansion"].items():
            sets, count = self.effects.terms[g].sets, statistics["counts"][g]
            free = {n: part for n, part in sets.items() if self.blocks[n].role is Role.MAXIMUM}
            expanded |= expand(free, beliefs, count, excess, curvature, unit)
        return {n: expanded.get(n) or self.learn(n, statistics, beliefs) for n in self.blocks}

    def score(self, fitted: Fitted, data: Data) -> Array:
        if isinstance(data, Crossing):
            return given_training(fitted, data, self.work(data.whole))
        return super().score(fitted, data)

    def respond(self, eta: Array, rows: Matrices, points: Beliefs, rng: Rng) -> Array:
        return rng.normal(eta, np.sqrt(points[RESIDUAL].mean[0]))
