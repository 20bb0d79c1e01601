"""Gaussian components, with any of four covariance structures, and log-normal ones."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.errors import InputError
from emvb.families import gaussian_integrals, gaussian_prior
from emvb.families.base import POSITIVES, Domain, Family, Scores
from emvb.families.ellipsoids import Ellipsoids, Moments, Rows, student_log_density
from emvb.families.integrals import Collapse
from emvb.kernels.linalg import outer, whiten
from emvb.priors import Beliefs, Block, InverseWishart, Normal, Role, ScaledNormal
from emvb.priors.normal import LOG_TWO_PI, grouped, times
from emvb.priors.part import Setting
from emvb.priors.supports import Covariances


class Sharing(NamedTuple):
    """A covariance structure, as three choices. No other code asks which structure it is."""

    correlated: bool
    across_components: bool
    across_columns: bool


STRUCTURES = {
    "full": Sharing(correlated=True, across_components=False, across_columns=False),
    "tied": Sharing(correlated=True, across_components=True, across_columns=False),
    "diag": Sharing(correlated=False, across_components=False, across_columns=False),
    "spherical": Sharing(correlated=False, across_components=False, across_columns=True),
}


@dataclass(frozen=True)
class Gaussian(Family):
    """x ~ N(means[z], covariances[z]).

    Args:
        covariance: "full", "tied" (one full matrix for all components), "diag" or "spherical".
    """

    covariance: str = "full"

    name: ClassVar[str] = "gaussian"
    matrices: ClassVar[str] = "covariances"

    def __post_init__(self) -> None:
        if not isinstance(self.covariance, str) or self.covariance not in STRUCTURES:
            choices = ", ".join(STRUCTURES)
            raise InputError(f"covariance must be one of {choices}, not {self.covariance!r}")

    def size(self, d: int) -> int:
        return d * d if STRUCTURES[self.covariance].correlated else d

    def declare(self, setting: Setting) -> dict[str, Block]:
        sharing, (k, d) = STRUCTURES[self.covariance], setting.per_column
        b = d if sharing.correlated else 1
        shape = (1 if sharing.across_components else k, 1 if sharing.across_columns else d // b)
        return gaussian_prior.declare(setting, self.matrices, Covariances((*shape, b, b), k, d))

    @cached_property
    def layout(self) -> Covariances:
        support = self.blocks[self.matrices].support
        assert isinstance(support, Covariances)
        return support

    @property
    def coords(self) -> dict[str, tuple[str, ...]]:
        return dict.fromkeys(("column", "other_column"), self.profile.columns)

    def check_estimable(self, data: Data) -> None:
        block = self.blocks[self.matrices]
        has_scale = block.role.uses_prior and np.isfinite(whiten(block.prior.scale)[1]).all()
        if block.role is Role.FIXED or (has_scale and not self.profile.variance.all()):
            return
        if not (STRUCTURES[self.covariance].across_columns and self.profile.variance.any()):
            self.refuse_constant_columns()
        if self.layout.b > 1 and not block.role.uses_prior:
            gaussian_prior.refuse_dependent_columns(data, self.embed)

    def conjugate(self, data: Data) -> set[str]:
        if data.missing and self.layout.b > 1:
            return set()
        means = self.blocks["means"]
        together = isinstance(means.prior, ScaledNormal) or means.role is Role.FIXED
        return set(self.blocks) if together else {"means"}

    def integrate(self, cells: Array) -> Collapse:
        return gaussian_integrals.collapse(self.blocks, self.layout, cells)

    def encode(self, cells: Array) -> Rows:
        return Rows.of(cells, self.layout.b)

    def potential(self, beliefs: Beliefs) -> Any:
        """E ln N(x; μ, Σ) = ½ E ln|Σ⁻¹| − ½ E‖x − μ‖²_Σ − (d/2) ln 2π, in two pieces."""
        means, covariances = beliefs["means"], beliefs[self.matrices]
        ellipsoids = Ellipsoids.of(means.mean, *covariances.whitened)
        blur = means.spread(covariances.precision) if self._means_vary else 0.0
        return ellipsoids, blur

    @cached_property
    def _means_vary(self) -> bool:
        return self.blocks["means"].role is Role.POSTERIOR

    def score(self, potential: Any, encoded: Rows) -> Scores:
        ellipsoids, blur = potential
        offsets = (ellipsoids.log_dets + (blur + self.layout.d * LOG_TWO_PI)) / -2
        view = ellipsoids.view(encoded)
        table = view.half_distances(offsets)
        if encoded.gaps is not None:
            table += view.corrections + encoded.missing * (LOG_TWO_PI / 2)
        return Scores(table, view.moments)

    def conditional(self, name: str, statistics: Moments, beliefs: Beliefs) -> Any:
        means, base = beliefs["means"], self.blocks["means"].base
        if name == "means":
            noise = beliefs[self.matrices].precision if isinstance(base, Normal) else None
            return base.updated(statistics.mass, statistics.origin, statistics.first, noise)
        scatter = statistics.scatter_about(means.mean)
        count = statistics.count[..., None].repeat(scatter.shape[2], axis=2)
        if isinstance(means, Normal):
            scatter = scatter + statistics.mass[..., None, None, None] * means.covariance
        if isinstance(base, ScaledNormal) and self.blocks["means"].role.uses_prior:
            # The prior on the mean involves Σ, and acts as one more row. Under VB that row's
            # count cancels against the entropy of q(μ | Σ).
            gap = grouped(means.mean - base.mean, self.layout.b)
            scatter = scatter + base.strength[:, None, None, None] * outer(gap, gap)
            count = count + (not isinstance(means, ScaledNormal))
        return self.blocks[name].base.updated(self.layout.pool(count), self.layout.pool(scatter))

    def predictive(self, beliefs: Beliefs, cells: Array) -> Array | None:
        """A Student-t for each set of columns that share a covariance block."""
        means, covariances = beliefs["means"], beliefs[self.matrices]
        if not (isinstance(means, ScaledNormal) and isinstance(covariances, InverseWishart)):
            return None
        b, pools = self.layout.b, self.layout.shape[1]
        freedom = covariances.degrees_of_freedom - b + 1
        inflation = (1 + 1 / means.strength[..., None]) / freedom
        factors, log_dets = whiten(inflation[..., None, None] * covariances.scale)
        tables = []
        for pool, columns in enumerate(np.split(np.arange(len(cells)), pools)):
            one = slice(pool, pool + 1)
            shapes = Ellipsoids.of(means.mean[..., columns], factors[:, :, one], log_dets[..., one])
            view = shapes.view(Rows.of(cells[columns], b))
            tables.append(student_log_density(view, view.distances(), freedom[..., pool]))
        return np.sum(tables, axis=0)

    def expected_values(self, values: Parameters) -> Array:
        return values["means"]

    def spreads(self, beliefs: Beliefs) -> list[tuple[Array, Array]]:
        if self.blocks[self.matrices].role is not Role.MAXIMUM:
            return []
        return [(beliefs["means"].mean, beliefs[self.matrices].mean)]

    def embed(self, cells: Array) -> Array:
        points = super().embed(cells)
        if STRUCTURES[self.covariance].across_columns and self.profile.variance.any():
            # The model itself compares columns in their own units.
            points *= np.sqrt(self.profile.variance / self.profile.variance.mean())[:, None]
        return points

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        return values["means"][labels] + self._noise(values, labels, rng)

    def _noise(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        roots = np.linalg.cholesky(values[self.matrices])
        noise = rng.standard_normal((len(labels), self.layout.d))
        for component in range(self.layout.k):
            rows = np.flatnonzero(labels == component)
            if len(rows):
                noise[rows] = times(roots[component % len(roots)], noise[rows])
        return noise


@dataclass(frozen=True)
class LogNormal(Gaussian):
    """ln x ~ N(means[z], covariances[z]). Parameters and priors are on the log scale."""

    name: ClassVar[str] = "log-normal"

    @property
    def domain(self) -> Domain:
        return POSITIVES

    def transform(self, cells: Array, columns: tuple[str, ...]) -> Array:
        return np.log(cells)

    def integrate(self, cells: Array) -> Collapse:
        log_base, terms = super().integrate(logs := np.log(cells))
        return Collapse(log_base - np.nansum(logs, axis=0)[:, None], terms)

    def encode(self, cells: Array) -> Rows:
        return super().encode(np.log(cells))

    def score(self, potential: Any, encoded: Rows) -> Scores:
        table, summarise = super().score(potential, encoded)
        table -= encoded.x.sum(axis=0)
        return Scores(table, summarise)

    def predictive(self, beliefs: Beliefs, cells: Array) -> Array | None:
        table = super().predictive(beliefs, logs := np.log(cells))
        return None if table is None else table - np.nansum(logs, axis=0)

    def sample(self, values: Parameters, labels: Array, rng: Rng) -> Array:
        return np.exp(super().sample(values, labels, rng))
