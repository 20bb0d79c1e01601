"""The joint distribution of a factor model: x = mean + W z + noise, with z ~ N(0, I)."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.errors import InputError
from emvb.graph import Factor, Form, Graph, Variable, each
from emvb.joint import Quantity
from emvb.kernels.linalg import diagonal, outer
from emvb.models.factors import rotation, start, trouble
from emvb.models.factors.blocks import FactorBlocks
from emvb.models.factors.scores import Rows, Scores
from emvb.priors import Beliefs, Normal, Point, Role
from emvb.priors.block import batch_size
from emvb.priors.supports import Count, UnitInterval
from emvb.protocols import EXACT, EXACT_Q, Fitted, Local, Q, Shard, Span

MEAN_FIELD = "mean-field"
#: A factor is in use if its signal-to-noise ratio is over this share of √(columns / rows), which
#: is the least that can be told from noise.
_IN_USE = 0.1
#: The loop keeps a dozen copies of the loadings' posterior precisions for each start.
_LARGEST_POSTERIOR = 4_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class FactorJoint(FactorBlocks):
    remedy: ClassVar[str] = "Leave out redundant columns, lower k, or use vb"

    # The E-step.

    @property
    def families(self) -> tuple[str, ...]:
        return EXACT, MEAN_FIELD

    def graph(self, data: Data) -> Graph:
        cost = self.d * self.factors * (self.factors if data.missing else 1)
        rows = Factor("row", {"factor scores": each(1)}, Form.GAUSSIAN, cost)
        return Graph([Variable("factor scores", 1, dimension=self.factors)], [rows], len(data))

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        d, k = self.d, self.factors
        row = d * (5 + k / 4) + 30 + bool(data.missing) * (300 + k * k * (20 + k + d / 4))
        return len(data) * row + d * k * k * (10 + k / 2)

    @property
    def scratch(self) -> int:
        return self.d + self.factors**2 * (not self._is_complete)

    def shard(self, data: Data, span: Span) -> Shard:
        return Shard(span, Rows.of(data.values[span.rows]), data.frequencies(span.rows))

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        theta = beliefs["mean"], beliefs["loadings"], beliefs[self.noise]

        def infer(shard: Shard) -> Local:
            scores, weights = Scores(shard.encoded, *theta, q.family != EXACT), shard.frequencies
            return Local(
                scores.bounds @ weights, lambda: scores.sums(weights), scores.bounds, scores
            )

        return infer

    # The search.

    def check_estimable(self, data: Data) -> None:
        trouble.check(self.profile, self.factors, self.isotropic, self._is_unconstrained)
        if self._chooses_size and (size := self.d * self.factors**2) > _LARGEST_POSTERIOR:
            raise InputError(
                f"columns × k² is {size:,}, past vb's limit of {_LARGEST_POSTERIOR:,}; lower k"
            )

    @property
    def _is_unconstrained(self) -> bool:
        return self._is_unbounded(self.noise) and self.blocks["loadings"].role is Role.MAXIMUM

    @property
    def restarts(self) -> int:
        if self._chooses_size:
            return 4
        if self._start_finds_maximum:
            return 1
        return 4 if self._is_complete else 2 if self.isotropic else 8

    @property
    def starts_at_optimum(self) -> bool:
        return self._start_finds_maximum and self._is_unconstrained

    @property
    def _is_complete(self) -> bool:
        return bool((self.profile.seen >= 1).all())

    @property
    def _start_finds_maximum(self) -> bool:
        """Whether `start` compares the likelihood's maxima itself.

        `map` goes on from the best of them. Its prior has a spike wherever a factor is 0, so in a
        race a start that had lost a factor by chance would win.
        """
        roles = {self.blocks[name].role for name in ("loadings", self.noise)}
        return self._is_complete and roles <= {Role.MAXIMUM, Role.MODE}

    @property
    def _chooses_size(self) -> bool:
        return self.blocks["loadings"].role is Role.POSTERIOR

    @property
    def search_rows(self) -> int:
        """A factor that a sample is too small to justify would stay off."""
        return sys.maxsize if self._chooses_size else super().search_rows

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        search = start.Search.of(data, self.profile, self.isotropic, self._start_finds_maximum, rng)
        find = search.of_several_sizes if self._chooses_size else search.of_full_size
        loadings, noise = find(self.factors, count)
        return {
            "loadings": Point(loadings),
            self.noise: Point(noise[:, 0] if self.isotropic else noise),
        }

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        if not self._is_unbounded(self.noise):
            return super().diagnose(beliefs, counts)
        noise = np.broadcast_to(1 / self._tau(beliefs), beliefs["mean"].mean.shape)
        unit, names = self.blocks[self.noise].unit, () if self.isotropic else self.profile.columns
        pairs = zip(beliefs["loadings"].mean, noise, strict=True)
        return [trouble.collapse(w, psi, unit, names) for w, psi in pairs]

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        constant = [*trouble.constant_columns(self.profile)]
        if not self._is_unconstrained:
            return constant
        w, noise = (fitted.beliefs[name].typical[0] for name in ("loadings", self.noise))
        own = () if self.isotropic else trouble.remarks(w, noise, self.profile)
        return [*constant, *own, *trouble.idle_factors(w / self._sd)]

    # Symmetries.

    @property
    def _rotates(self) -> bool:
        return self.blocks["loadings"].role is not Role.FIXED

    @cached_property
    def _sd(self) -> Array:
        """(d, 1) the scales in which rotations are compared."""
        return self.blocks["loadings"].unit

    def _standard(self, values: Parameters) -> Array:
        loadings, noise = values["loadings"], values[self.noise]
        if not self._rotates:
            return loadings
        return rotation.standard_rotation(loadings, noise.reshape(len(noise), -1), self._sd)

    def canonical(self, beliefs: Beliefs) -> Beliefs:
        """Draws are rotated together. An optimum only changes signs, since a prior or a factorised
        q may mind a rotation."""
        if not self._rotates:
            return beliefs
        loadings = beliefs["loadings"]
        if self.factors > 1 and batch_size(beliefs) > 1:
            w = self._standard({name: belief.mean for name, belief in beliefs.items()})
            return beliefs | {"loadings": replace(loadings, mean=w)}
        signs = rotation.signs(loadings.mean / self._sd)
        flipped = {"mean": loadings.mean * signs[:, None]}
        if isinstance(loadings, Normal):
            flipped["precision"] = loadings.precision * outer(signs, signs)[:, None, None]
        return beliefs | {"loadings": replace(loadings, **flipped)}

    def nearest(self, beliefs: Beliefs, pivot: Beliefs) -> Beliefs:
        if not self._rotates or self.factors > 1:
            return self.canonical(beliefs)
        loadings = beliefs["loadings"]
        overlap = (loadings.mean * pivot["loadings"].mean / self._sd**2).sum(axis=1, keepdims=True)
        return beliefs | {
            "loadings": replace(loadings, mean=loadings.mean * np.copysign(1, overlap))
        }

    @property
    def log_copies(self) -> float:
        return self._rotates * (self.factors * math.log(2) + math.lgamma(self.factors + 1))

    @property
    def redundant(self) -> int:
        return self._rotates * math.comb(self.factors, 2)

    # What a fit reports.

    @cached_property
    def derived(self) -> Mapping[str, Quantity]:
        return {
            "loadings": Quantity(self.blocks["loadings"].support, ("column", "factor")),
            "variance_explained": Quantity(UnitInterval((self.factors,)), ("factor",)),
            "factors_in_use": Quantity(Count(()), ()),
        }

    @property
    def shown(self) -> list[str]:
        return list(self.blocks)

    def headlines(self, parameters: Parameters) -> list[str]:
        count, share = parameters["factors_in_use"], parameters["variance_explained"].sum()
        return [f"{count:.0f} of {self.factors} factor(s) in use, with {share:.1%} of the variance"]

    def derive(self, values: Parameters) -> Parameters:
        loadings = self._standard(values)
        noise = values[self.noise].reshape(len(loadings), -1, 1)
        common = ((loadings / self._sd) ** 2).sum(axis=1)
        total = common.sum(axis=1) + (noise / self._sd**2).sum(axis=(1, 2))
        strengths = (loadings.mean(axis=0) ** 2 / noise.mean(axis=0)).sum(axis=0)
        in_use = np.count_nonzero(strengths > _IN_USE * math.sqrt(self.d / self.profile.n))
        return {
            "loadings": loadings,
            "variance_explained": common / total[:, None],
            "factors_in_use": np.full(len(loadings), float(in_use)),
        }

    def predict(self, fitted: Fitted, data: Data) -> Parameters:
        centre = fitted.centre
        w = self._standard({name: point.mean for name, point in centre.items()})
        found = [
            (q.means[0], np.broadcast_to(diagonal(q.covariances[0]), q.means[0].shape))
            for q in (
                local.marginals for _, local in fitted.infer(data, centre | {"loadings": Point(w)})
            )
        ]
        means, variances = map(np.concatenate, zip(*found, strict=True))
        return {
            "factor": means,
            "factor_sd": np.sqrt(variances),
            "fitted": centre["mean"].mean + means @ w[0].T,
            "log_density": self.score(fitted, data),
        }

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        mean, w, noise = (points[name].mean[0] for name in self.blocks)
        if not np.isfinite(w).all():
            raise InputError("the loadings that were drawn overflow; state a narrower prior")
        z = rng.standard_normal((lengths.sum(), self.factors))
        return z, mean + z @ w.T + np.sqrt(noise) * rng.standard_normal((len(z), self.d))
