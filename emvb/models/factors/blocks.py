"""The parameters of x = mean + W z + noise: their priors, and their updates given q(z)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.joint import Joint
from emvb.kernels.linalg import invert
from emvb.models.factors import expansion, start, trouble
from emvb.models.factors.scores import Sums, side_by_side, times
from emvb.priors import Beliefs, Block, InverseGamma, Normal, Point, Role
from emvb.priors.block import batch_size
from emvb.priors.part import Setting
from emvb.priors.relevance import NormalRows, Relevance
from emvb.priors.supports import Positive, Real


@dataclass(frozen=True, eq=False, kw_only=True)
class FactorBlocks(Joint):
    """
    Attributes:
        isotropic: Whether the columns share one noise variance.
    """

    factors: int
    isotropic: bool

    @property
    def noise(self) -> str:
        """The name of the noise's block."""
        return "noise_variance" if self.isotropic else "noise_variances"

    @property
    def d(self) -> int:
        return len(self.profile.columns)

    def declare(self, setting: Setting) -> dict[str, Block]:
        profile, k, stated = setting.profile, self.factors, setting.hyperparameter
        d, unit = len(profile.columns), start.units(profile, self.isotropic)
        # Priors that suit the narrowest column cost little in a wider one, but not the reverse.
        narrowest = np.where(profile.variance > 0, profile.variance, unit).min()
        least = np.full(d, narrowest) if self.isotropic else unit
        least = stated("loading_sd", np.sqrt(least)) ** 2
        centre, sd = stated("mean", profile.mean, -np.inf), stated("mean_sd", 3 * np.sqrt(unit))
        shape, rate = stated("precision_shape", 0.1), stated("precision_rate", 1e-6 / profile.n)
        relevance = Relevance(np.zeros((d, k)), least[:, None], np.full(k, shape), np.full(k, rate))
        scale = stated("noise_scale", 1e-4 * (narrowest if self.isotropic else unit))
        noise = InverseGamma(np.full(scale.shape, stated("noise_shape", 0.1)), scale)
        noise_unit, steps = narrowest if self.isotropic else unit, np.sqrt(unit)
        return (
            setting.block(
                "mean",
                Normal(centre, sd[:, None, None] ** -2),
                Real((d,)),
                ("column",),
                guess=profile.mean,
                unit=steps,
            )
            | setting.block(
                "loadings",
                relevance,
                Real((d, k)),
                ("column", "factor"),
                guess=steps[:, None] * np.eye(d, k) / 2,
                unit=steps[:, None],
            )
            | setting.block(
                self.noise,
                noise,
                Positive(scale.shape),
                ("column",) * scale.ndim,
                guess=noise_unit / 2,
                unit=noise_unit,
            )
        )

    @property
    def coords(self) -> dict[str, Any]:
        return {"column": list(self.profile.columns), "factor": np.arange(self.factors)}

    @cached_property
    def _relevance(self) -> Relevance | None:
        """The loadings' prior, if it counts."""
        return block.prior if (block := self.blocks["loadings"]).role.uses_prior else None

    def _tau(self, beliefs: Beliefs) -> Array:
        """(batch, d or 1) E[1/ψ]."""
        return beliefs[self.noise].mean_inverse.reshape(batch_size(beliefs), -1)

    def conditional(self, name: str, statistics: Sums, beliefs: Beliefs) -> Any:
        mean, loadings, base = beliefs["mean"], beliefs["loadings"], self.blocks[name].base
        if name == "loadings":
            precisions = self._relevance.precisions(loadings) if self._relevance else None
            return self._regress(statistics, beliefs, precisions)
        weights = side_by_side(mean, loadings)
        if name == "mean":
            tau = self._tau(beliefs)
            precision = base.precision[:, 0, 0] + tau * statistics.count
            slope = base.gradient(mean.mean) + tau * statistics.slope(weights)[..., 0]
            return Normal(mean.mean + slope / precision, precision[..., None, None])
        squares = statistics.squares(weights) + statistics.count * mean.variance
        if isinstance(loadings, Normal):
            squares += (loadings.covariance[:, :, 0] * statistics.second[..., 1:, 1:]).sum((2, 3))
        count = np.broadcast_to(statistics.count, squares.shape)
        if self.isotropic:
            return base.updated(count.sum(axis=1), squares.sum(axis=1))
        return base.updated(count, squares)

    def _regress(self, sums: Sums, beliefs: Beliefs, precisions: Array | None) -> NormalRows:
        """The regression of each column on z, under the factors' `precisions` (batch, k)."""
        w, tau = beliefs["loadings"].mean, self._tau(beliefs)[..., None]
        slope = tau * sums.slope(side_by_side(beliefs["mean"], beliefs["loadings"]))[..., 1:]
        precision = tau[..., None] * sums.second[..., 1:, 1:]
        if precisions is None:
            step = times(invert(sums.second[..., 1:, 1:]), slope / tau)
        else:
            ridge = precisions[:, None] / self.blocks["loadings"].prior.unit
            precision = precision + ridge[..., None] * np.eye(self.factors)
            step = np.matvec(invert(precision), slope - ridge * w)
        return NormalRows(w + step, np.broadcast_to(precision, (*w.shape, w.shape[2]))[:, :, None])

    def learn(self, name: str, statistics: Sums, beliefs: Beliefs) -> Any:
        learned = super().learn(name, statistics, beliefs)
        return self._floored(learned.mean) if self._is_unbounded(name) else learned

    def _is_unbounded(self, name: str) -> bool:
        """Whether this is a noise variance that no prior keeps from 0."""
        return name == self.noise and self.blocks[name].role is Role.MAXIMUM

    def _floored(self, noise: Array) -> Point:
        return Point(np.maximum(noise, trouble.FLOOR * self.blocks[self.noise].unit))

    def _bolder_noise(self, sums: Sums, beliefs: Beliefs) -> Any:
        if sums.factorised:
            return self.learn(self.noise, sums, beliefs)
        block, old = self.blocks[self.noise], beliefs[self.noise]
        shape, scale = self.conditional(self.noise, sums, beliefs).arrays.values()
        rows = 2 * (shape + (block.role is not Role.POSTERIOR))
        boost = expansion.noise_boost(sums, old.typical, 2 * scale / rows, rows)
        new = block.learn(InverseGamma(shape, scale * boost), old)
        return self._floored(new.mean) if self._is_unbounded(self.noise) else new

    def leap(self, statistics: Sums, beliefs: Beliefs) -> Beliefs:
        """The M-step, with MacKay's updates for the variances, and then parameter expansion."""
        new, roles = dict(beliefs), {name: block.role for name, block in self.blocks.items()}
        new["mean"] = self.learn("mean", statistics, new)
        if roles["loadings"] is Role.POSTERIOR and self._relevance:
            precisions = self._relevance.precisions(new["loadings"])
            first = self._regress(statistics, new, precisions)
            precisions = expansion.settled_precisions(first, precisions, self._relevance)
            new["loadings"] = self._regress(statistics, new, precisions)
        else:
            new["loadings"] = self.learn("loadings", statistics, new)
        if roles[self.noise] is not Role.FIXED:
            new[self.noise] = self._bolder_noise(statistics, new)

        second = statistics.total[:, 1:, 1:]
        if roles["mean"] is not Role.FIXED:
            new["mean"], second = expansion.recentred(
                statistics, new["mean"], new["loadings"], self._tau(new), self.blocks["mean"].base
            )
        if roles["loadings"] is not Role.FIXED:
            new["loadings"] = expansion.rotated(
                statistics, second, new["loadings"], self._relevance
            )
        return new
