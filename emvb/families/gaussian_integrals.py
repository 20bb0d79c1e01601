"""A Gaussian's means and covariances integrated out. See `integrals` for the interface.

Rows are measured from each component's prior mean, in units that make a reference covariance I.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import gammaln

from emvb.arrays import Array, Rng
from emvb.families.integrals import Collapse, Term
from emvb.kernels.linalg import outer, whiten
from emvb.kernels.predictives import student_gains
from emvb.kernels.simd import LANES
from emvb.priors import Block, InverseWishart, Point, Role
from emvb.priors.normal import LOG_TWO_PI, grouped, times
from emvb.priors.supports import Covariances, flatten


def collapse(blocks: Mapping[str, Block], layout: Covariances, cells: Array) -> Collapse:
    """The rows' features. A group of correlated columns must be whole or wholly missing."""
    means, covariances = blocks["means"], blocks["covariances"]
    known_means, known_covariances = (b.role is Role.FIXED for b in (means, covariances))
    centres = means.guess[0] if known_means else means.prior.mean
    factors, log_dets = whiten(
        covariances.guess[0] if known_covariances else covariances.prior.scale
    )
    roots = np.linalg.inv(factors)
    y = grouped(times(factors, np.nan_to_num(cells.T[:, None] - centres)), layout.b)
    seen = np.broadcast_to(
        ~np.isnan(grouped(cells.T[:, None], layout.b)[..., :1]), y[..., :1].shape
    )

    if known_covariances:
        precision = means.prior.given(Point(covariances.guess[0])).precision
        strengths, axes = np.linalg.eigh(roots.mT @ precision @ roots)
        strengths = np.broadcast_to(strengths, y.shape[1:]).reshape(centres.shape)
        turned = (y[..., None, :] @ axes)[..., 0, :]
        pieces = [
            each.reshape(len(y), *centres.shape) for each in np.broadcast_arrays(seen, turned)
        ]
        integral = NormalMeans(centres, roots @ axes, strengths)
        term = Term(("means",), integral, np.concatenate(pieces, axis=2).mT)
        base = seen[..., 0] * (log_dets + layout.b * LOG_TWO_PI) + (y**2).sum(axis=-1)
        return Collapse(-base.sum(axis=2) / 2, [term])

    squares = outer(y, y)[..., *np.tril_indices(layout.b)]
    features = np.concatenate([seen, y, squares], axis=-1).reshape(*y.shape[:2], -1).mT
    blur = 0.0 if known_means else 1 / float(means.prior.strength[0])
    freedom = float(covariances.prior.degrees_of_freedom.flat[0])
    both = NormalWishart(layout, centres, roots, blur, freedom)
    base = seen[..., 0] * (log_dets + layout.b * np.log(np.pi))
    return Collapse(-base.sum(axis=2) / 2, [Term(("means", "covariances"), both, features)])


@dataclass(frozen=True, eq=False)
class NormalMeans:
    """means = centres + roots m, where each m ~ N(0, 1 / strength) is seen with unit noise.

    The statistics are each column's count, and then its sum.
    """

    centres: Array
    roots: Array
    strengths: Array

    @property
    def work(self) -> float:
        return 30 * self.centres.shape[1]

    def _each(self, statistics: Array) -> Array:
        counts, sums = np.split(statistics, 2)
        strengths = self.strengths.T[..., None]
        return (sums**2 / (strengths + counts) - np.log1p(counts / strengths)).sum(axis=0) / 2

    def log_marginal(self, statistics: Array) -> Array:
        return self._each(statistics).sum(axis=0)

    def add_gains(self, statistics: Array, row: Array, gains: Array) -> None:
        gains += self._each(statistics + row[..., None]) - self._each(statistics)

    def draw(self, statistics: Array, rng: Rng) -> Sequence[Array]:
        counts, sums = np.split(statistics.T, 2, axis=2)
        precision = self.strengths + counts
        return (self.centres + times(self.roots, rng.normal(sums / precision, precision**-0.5)),)


@dataclass(frozen=True, eq=False)
class NormalWishart:
    """Σ ~ inverse Wishart(freedom, roots rootsᵀ) and means ~ N(centres, blur × Σ).

    For each group of columns, the statistics are the count, Σ y and the lower triangle of Σ y yᵀ.
    """

    layout: Covariances
    centres: Array
    roots: Array
    blur: float
    freedom: float

    @property
    def work(self) -> float:
        b = self.layout.b
        return self.layout.d / b * (12 + b * b + b**3 / 20)

    def _by_group(self, statistics: Array) -> Array:
        return statistics.reshape(self.layout.d // self.layout.b, -1, *statistics.shape[1:])

    def _posterior(self, statistics: Array) -> tuple[Array, Array, InverseWishart]:
        """Each group's count and sum, and the distribution of Σ in the features' units."""
        b, terms = self.layout.b, self._by_group(statistics).transpose(3, 2, 0, 1)
        counts, sums = terms[..., 0], terms[..., 1 : b + 1]
        squares, (i, j) = np.empty((*sums.shape, b)), np.tril_indices(b)
        squares[..., i, j] = squares[..., j, i] = terms[..., b + 1 :]
        scatter = squares - outer(self._shrink(counts) * sums, sums)
        return counts, sums, self._prior.updated(*map(self.layout.pool, (counts, scatter)))

    @property
    def _prior(self) -> InverseWishart:
        return InverseWishart(np.array(self.freedom), np.eye(self.layout.b))

    def _shrink(self, counts: Array) -> Array:
        """A mean's posterior covariance, as a multiple of Σ."""
        return (self.blur / (1 + self.blur * counts))[..., None]

    def log_marginal(self, statistics: Array) -> Array:
        counts, _, posterior = self._posterior(statistics)
        spread = flatten(posterior.log_normaliser - self._prior.log_normaliser).sum(axis=1)
        # The base has π where the density has 2π, as a Student's t does.
        location = flatten(np.log1p(self.blur * counts) + counts * np.log(2)).sum(axis=1)
        return spread - self.layout.b / 2 * location

    def add_gains(self, statistics: Array, row: Array, gains: Array) -> None:
        layout, terms = self.layout, self._by_group(statistics)
        b, tied, pooled = layout.b, layout.k // layout.shape[0], len(terms) // layout.shape[1]
        # Every particle has seen the same cells, so the first bounds all the counts.
        most = int(terms[:, 0, :, 0].sum(axis=1).max() + 1) * pooled + b
        halves = _log_gamma_halves(self.freedom + 1 - b, 1 << most.bit_length())
        work, row = np.empty((b + 1, b + 1, LANES)), self._by_group(row)
        student_gains(terms, row, b, self.blur, self.freedom, halves, tied, pooled, work, gains)

    def draw(self, statistics: Array, rng: Rng) -> Sequence[Array]:
        counts, sums, posterior = self._posterior(statistics)
        spread, shrink = posterior.sample(rng), self._shrink(counts)
        root = spread @ whiten(spread)[0].mT
        noise = (root @ rng.standard_normal(sums.shape)[..., None])[..., 0]
        shift = (shrink * sums + np.sqrt(shrink) * noise).reshape(-1, *self.centres.shape)
        return self.centres + times(self.roots, shift), self.roots @ spread @ self.roots.mT


@lru_cache(maxsize=32)
def _log_gamma_halves(start: float, size: int) -> Array:
    return gammaln((start + np.arange(size)) / 2)
