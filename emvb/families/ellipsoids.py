"""What the Gaussian and Student-t families share: distances and moments, around missing cells."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, gammaln

from emvb.arrays import Array
from emvb.kernels import gaussian, missing
from emvb.kernels.linalg import outer
from emvb.priors.normal import grouped

_NO_HOLES = np.empty((0, 3), dtype=np.int64)
_ZERO = np.zeros(1)


class Rows(NamedTuple):
    """Cells (d, rows) with zero for the missing ones, where those are, and how many to a row."""

    x: Array
    gaps: missing.Gaps | None
    missing: Array

    @classmethod
    def of(cls, cells: Array, b: int) -> "Rows":
        holes = np.isnan(cells)
        if not holes.any():
            return cls(cells, None, _ZERO)
        return cls(np.where(holes, 0.0, cells), missing.find_gaps(cells, b), holes.sum(axis=0))


@dataclass(frozen=True)
class Moments:
    """Weighted sums about `origin`, the means at the E-step, so that no digits cancel later.

    With r the responsibility, w the weight (r itself for a Gaussian) and c = x − origin:

    Attributes:
        origin: (batch, k, d).
        count: Σ r, (batch, k).
        mass: Σ w, (batch, k).
        first: Σ w c, (batch, k, d).
        second: Σ w c cᵀ, (batch, k, groups, b, b).
    """

    origin: Array
    count: Array
    mass: Array
    first: Array
    second: Array

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.origin,
            self.count + other.count,
            self.mass + other.mass,
            self.first + other.first,
            self.second + other.second,
        )

    def scatter_about(self, means: Array) -> Array:
        """Σ w (x − means)(x − means)ᵀ."""
        b = self.second.shape[-1]
        shift = grouped(means - self.origin, b)
        cross = outer(grouped(self.first, b) - self.mass[..., None, None] / 2 * shift, shift)
        return self.second - (cross + cross.mT)


@dataclass(frozen=True)
class Ellipsoids:
    """Every component's centre and whitening factor, laid out for the kernels.

    Attributes:
        origin: (batch, k, d) the centres.
        factors: (batch × k, groups, b, b), with shared blocks written out.
        log_dets: (batch, k or 1) ln |Σ| of the whole d × d matrix.
    """

    origin: Array
    factors: Array
    log_dets: Array

    @classmethod
    def of(cls, means: Array, factors: Array, log_dets: Array) -> "Ellipsoids":
        b = factors.shape[-1]
        groups = means.shape[-1] // b
        unshared = np.empty((*means.shape[:2], groups, b, b))
        unshared[...] = factors
        whole = log_dets.sum(axis=-1) * (groups // log_dets.shape[-1])
        return cls(np.ascontiguousarray(means), unshared.reshape(-1, groups, b, b), whole)

    @cached_property
    def precisions(self) -> Array:
        return self.factors.mT @ self.factors

    def view(self, rows: Rows) -> "View":
        means = self.origin.reshape(len(self.factors), -1)
        if rows.gaps is None:
            return View(self, rows, means, _NO_HOLES, np.empty((len(means), 0)), _ZERO)
        fills, corrections = missing.impute(rows.gaps, means, self.precisions, rows.x.shape[1])
        corrections = corrections.reshape(*self.origin.shape[:2], -1)
        return View(self, rows, means, rows.gaps.holes, fills, corrections)


class View(NamedTuple):
    """Some rows as each component sees them, with its own expectation in each missing cell."""

    ellipsoids: Ellipsoids
    rows: Rows
    means: Array
    holes: Array
    fills: Array
    corrections: Array

    def half_distances(self, offsets: Array | float) -> Array:
        """(batch, k, rows) offsets − ½ the squared Mahalanobis distance of the observed cells."""
        each = np.empty(self.ellipsoids.origin.shape[:2])
        each[...] = offsets
        table = np.empty((each.size, self.rows.x.shape[1]))
        gaussian.half_distances(
            table,
            self.rows.x,
            self.means,
            self.ellipsoids.factors,
            each.ravel(),
            self.holes,
            self.fills,
        )
        return table.reshape(*each.shape, -1)

    def distances(self) -> Array:
        return -2 * self.half_distances(0.0)

    @property
    def observed(self) -> Array:
        """The number of observed cells in each row, or (1,) if all rows are complete."""
        return len(self.rows.x) - self.rows.missing

    def moments(self, responsibilities: Array, stretch: Array | None = None) -> Moments:
        """Moments with weights w = responsibilities × stretch."""
        origin, factors = self.ellipsoids.origin, self.ellipsoids.factors
        lead, r = origin.shape[:2], responsibilities.reshape(len(factors), -1)
        weights = r if stretch is None else r * stretch.reshape(r.shape)
        mass, first, second = gaussian.moments(
            self.rows.x, self.means, weights, factors.shape[-1], self.holes, self.fills
        )
        if self.rows.gaps is not None:
            missing.add_uncertainty(second, self.rows.gaps, self.ellipsoids.precisions, r)
        count = mass if stretch is None else r.sum(axis=1)
        return Moments(
            origin,
            count.reshape(lead),
            mass.reshape(lead),
            first.reshape(origin.shape),
            second.reshape(*lead, *second.shape[1:]),
        )


def student_log_density(view: View, distances: Array, freedom: Array) -> Array:
    """(batch, k, rows) the multivariate t density of each row's observed cells."""
    nu, p = freedom[..., None], np.arange(len(view.rows.x) + 1)
    # ln Γ((ν + p)/2) − ln Γ(ν/2), in a form that keeps its digits when ν is large.
    halves = np.maximum(p, 1) / 2
    by_size = (p > 0) * (gammaln(halves) - betaln(nu / 2, halves)) - p / 2 * np.log(nu * np.pi)
    constant = by_size[..., view.observed.astype(int)] - view.ellipsoids.log_dets[..., None] / 2
    return constant + view.corrections - (nu + view.observed) / 2 * np.log1p(distances / nu)
