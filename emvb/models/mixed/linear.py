"""The linear mixed model: y ~ N(η, residual_variance)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.data.design import INTERCEPT, Matrices
from emvb.errors import InputError
from emvb.graph import Form
from emvb.kernels.linalg import diagonal, invert, outer
from emvb.models.mixed.base import MixedJoint
from emvb.models.mixed.effects import FIXED, Varying
from emvb.models.mixed.posterior import Posterior
from emvb.models.mixed.reduction import reduce_rows
from emvb.priors import Beliefs, Block, InverseGamma, Moments, Normal, Point, Role
from emvb.priors.block import guesses
from emvb.priors.normal import LOG_TWO_PI, times
from emvb.priors.part import Setting
from emvb.priors.supports import Positive
from emvb.protocols import EXACT_Q, Local, Q, Shard, Span

RESIDUAL = "residual_variance"
#: A residual sd below this share of the response's size, or of its spread, is rounding error.
_ROUNDING, _EXACT_FIT = 1e-14, 1e-9
#: Nested groups are solved in dense blocks of about this many effects.
_DENSE = 48


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearMixed(MixedJoint):
    form: ClassVar[Form] = Form.GAUSSIAN
    # β and the variances each take a step that climbs, but they take them at the same time.
    overshoots: ClassVar[bool] = True

    @cached_property
    def _origin(self) -> Array:
        """Least squares for β, about which all sums are taken."""
        return self.effects.extras["least_squares"]

    @cached_property
    def _inner(self) -> int:
        return int(np.argmax([len(term.present) * term.q for term in self.effects.terms]))

    def declare(self, setting: Setting) -> dict[str, Block]:
        design, (spread, noise) = self.effects.design, self.effects.extras["residual_sd"]
        centre, total = design.response_centre, design.response_scale
        if noise <= max(_EXACT_FIT * spread, _ROUNDING * np.hypot(centre, total)):
            if RESIDUAL not in setting.fixed:
                raise InputError(
                    f"the formula fits {design.response} exactly, so the residual variance is 0 and "
                    "the likelihood has no maximum: look for a response that is constant within "
                    "groups, or a predictor that gives it away"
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

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        """Least squares, with generous variances: EM is quicker to lower one than to raise it."""
        points = guesses(self.blocks, count)
        for name, point in points.items():
            factors = np.exp(np.append(0, rng.normal(0, 2, count - 1)))
            points[name] = Point((point.mean.T * factors).T)
        return points | {FIXED: Point(np.tile(self._origin, (count, 1)))}

    # The E-step.

    @cached_property
    def _sizes(self) -> tuple[int, int, int]:
        """In the training data: the inner groups, their q, and all the other effects."""
        inner, terms = self.effects.terms[self._inner], self.effects.terms
        others = sum(len(term.present) * term.q for term in terms if term is not inner)
        return len(inner.present), inner.q, others

    @property
    def width(self) -> int:
        """Only what a shard keeps beyond the size of the data themselves counts against it."""
        (groups, q, _), p = self._sizes, len(self._origin)
        return max(int(groups * q * (p + 2 * q) / self.profile.n) - len(self.profile.columns), 0)

    @property
    def scratch(self) -> int:
        (groups, q, others), (rows, tangled) = self._sizes, self.effects.extras["tangle"]
        return 1 + int(4 * (groups * q**2 + (min(others, tangled) + len(self._origin)) ** 2) / rows)

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        (groups, size, others), (rows, tangled) = self._sizes, self.effects.extras["tangle"]
        dense = min(others, max(tangled, _DENSE))
        touched = len(self._origin) + 1 + min(dense, rows / groups * (len(self.effects.terms) - 1))
        each = 30 + 6 * size**3 + 2 * size * touched**2
        return (groups * each + others * dense * (30 + dense / 8)) * len(data) / rows

    def spans(self, data: Data, rows: int) -> list[Span]:
        others, (trained, _) = self._sizes[2], self.effects.extras["tangle"]
        return super().spans(
            data, min(rows, 1 + int(_DENSE * trained / others)) if others else rows
        )

    def _rows(self, data: Data, span: Span) -> Matrices:
        rows = self.effects.rows(data, span.rows)
        return replace(rows, y=rows.y - rows.x @ self._origin)

    def shard(self, data: Data, span: Span) -> Shard:
        rows, copies = partial(self._rows, data, span), data.frequencies(span.rows)
        return Shard(span, (reduce_rows(rows(), copies, self._inner), rows), copies)

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        roots, corrections = zip(*self.roots(beliefs), strict=True)
        fixed, residual = beliefs[FIXED], beliefs[RESIDUAL]
        last = np.column_stack([self._origin - fixed.mean, np.ones(len(fixed.mean))])
        uncertainty = fixed.covariance[:, 0] if isinstance(fixed, Normal) else None
        precision, constant = residual.mean_inverse, LOG_TWO_PI + residual.mean_log

        def infer(shard: Shard) -> Local:
            reduced, rows = shard.encoded
            found = Posterior(reduced, self._inner, roots, precision, last, uncertainty)
            bound = -(reduced.n * constant + found.distance) / 2
            for groups, logs, c in zip(reduced.groups, found.log_dets, corrections, strict=True):
                bound += c * groups.copies.sum() - logs @ groups.copies / 2
            return Local(
                bound,
                partial(self._statistics, found),
                lambda: _row_scores(found, rows(), constant),
                latents=partial(self._latents, found),
            )

        return infer

    def _statistics(self, found: Posterior) -> dict[str, Any]:
        """Each grouping's `excess` is Σ (E u uᵀ − I), and its `curvature` Σ zᵀz ⊗ E u uᵀ."""
        own: dict[str, Any] = dict.fromkeys(("counts", "scatters", "excess", "curvature"), ())
        # At the posterior, E(|residuals|² × precision + |u|²) = the distance + the size of u.
        squares = found.distance
        for g, (mean, shrinkage) in enumerate(found.moments):
            (_, copies, grams, _), root = found.reduced.groups[g], found.roots[g]
            batch, count, q = mean.shape
            each = (outer(mean, mean) - shrinkage).reshape(batch, count, -1)
            excess = (copies @ each).reshape(batch, q, q)
            squares = squares - diagonal(excess).sum(axis=1)
            own["counts"] += (total := copies.sum(),)
            own["scatters"] += (root @ (excess + total * np.eye(q)) @ root.mT,)
            if self.is_learned(self.effects.terms[g]):
                products = (grams.reshape(count, -1).T * copies) @ (each + np.eye(q).ravel())
                own["curvature"] += (products.reshape(batch, q, q, q, q).swapaxes(2, 3),)
                own["excess"] += (excess,)
        return own | {
            "n": found.reduced.n,
            "squares": squares / found.precision,
            "gram": found.gram,
        }

    def _latents(self, found: Posterior) -> dict[str, Moments]:
        latents = {}
        for g, ((mean, shrinkage), root) in enumerate(zip(found.moments, found.roots, strict=True)):
            covariance = root[:, None] @ (np.eye(root.shape[1]) - shrinkage) @ root[:, None].mT
            latents |= self.effects.published(g, mean @ root.mT, covariance)
        return latents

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

    def update(self, statistics: Any, beliefs: Beliefs) -> Beliefs:
        updated = super().update(statistics, beliefs)
        learned = [g for g, term in enumerate(self.effects.terms) if self.is_learned(term)]
        for g, excess, curvature in zip(
            learned, statistics["excess"], statistics["curvature"], strict=True
        ):
            term, count = self.effects.terms[g], statistics["counts"][g]
            curvature = curvature * beliefs[RESIDUAL].mean_inverse.reshape(-1, 1, 1, 1, 1)
            updated |= self._expanded(term, beliefs, count, excess, curvature)
        return updated

    def _expanded(
        self, term: Varying, beliefs: Beliefs, count: float, excess: Array, curvature: Array
    ) -> Beliefs:
        """Parameter-expanded EM (Liu, Rubin and Wu, 1998): L moves too, by regressing y on z ⊗ u.

        Plain EM needs about 1/ε steps to bring a variance within ε of 0, and this needs ln(1/ε).
        """
        sets = {n: part for n, part in term.sets.items() if self.blocks[n].role is Role.MAXIMUM}
        slope, free = np.zeros_like(excess), np.zeros(excess.shape[1:], dtype=bool)
        for name, part in sets.items():
            slope[:, part, part] = beliefs[name].whitened[0][:, 0, 0].mT @ excess[:, part, part]
            free[part, part] = True
        step = np.zeros_like(excess)
        step[:, free] = (invert(curvature[:, free][:, :, free]) @ slope[:, free, None])[:, :, 0]
        updated = {}
        for name, part in sets.items():
            old, identity = beliefs[name], np.eye(part.stop - part.start)
            root = (old.mean @ old.whitened[0].mT)[:, 0, 0] + step[:, part, part]
            covariance = root @ (identity + excess[:, part, part] / count) @ root.mT
            # This keeps a singular covariance just inside the range that can be factorised.
            floor = 1e-13 * covariance + 1e-16 * self.blocks[RESIDUAL].unit
            covariance = (covariance + covariance.mT) / 2 + floor * identity
            updated[name] = Point(covariance[:, None, None])
        return updated

    def respond(self, eta: Array, rows: Matrices, points: Beliefs, rng: Rng) -> Array:
        return rng.normal(eta, np.sqrt(points[RESIDUAL].mean[0]))


def _row_scores(found: Posterior, rows: Matrices, constant: Array) -> Array:
    """(batch, rows) ln p(y | b) + ln p(b) − ln p(b | y) at the mean of b, shared among the rows."""
    residuals, shares = rows.y - rows.offset + found.last[:, :-1] @ rows.x.T, 0.0
    for g, (mean, _) in enumerate(found.moments):
        codes = found.reduced.groups[g].codes
        residuals -= np.vecdot((mean @ found.roots[g].mT)[:, codes], rows.z[g])
        shares += ((np.vecdot(mean, mean) + found.log_dets[g]) / np.bincount(codes))[:, codes]
    return (
        -(rows.repeats * (constant[:, None] + found.precision[:, None] * residuals**2) + shares) / 2
    )
