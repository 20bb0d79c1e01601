"""The E-step: the Gaussian posterior of each row's factors, and the sums that the M-step needs.

With τ = E[1/ψ], residuals r = x − E[mean] and sums over a row's observed columns j,

    P = I + Σ_j τ_j E[w_j w_jᵀ],    E[z] = P⁻¹ Σ_j τ_j r_j E[w_j].

Cov(z) is P⁻¹ or, if q is factorised, diag(1 / P_cc). Complete rows all have the same P.

A noise variance can come within 1e-7 of 0, so nothing here is a difference of terms in 1/ψ: the
bound and the sums are all formed from the errors e = r − W E[z].
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import diagonal, outer, whiten
from emvb.priors import Normal
from emvb.priors.normal import LOG_TWO_PI


class Rows(NamedTuple):
    """Cells (rows, d), with 0 in the holes; and 1 where they are `seen`, or None if all are."""

    cells: Array
    seen: Array | None

    @classmethod
    def of(cls, values: Array) -> "Rows":
        cells = np.asarray(values, dtype=float)
        holes = np.isnan(cells)
        return cls(np.where(holes, 0, cells), 1.0 - holes) if holes.any() else cls(cells, None)


@dataclass(frozen=True, eq=False)
class Sums:
    """Weighted sums over the rows that have each column. Here y = (1, z) and e = x − origin · y.

    Attributes:
        origin: (batch, d, 1 + k) the mean and loadings at the E-step.
        factorised: Whether q was.
        second: (batch, d or 1, 1 + k, 1 + k) Σ E[y yᵀ].
        total: (batch, 1 + k, 1 + k) the same over all the rows.
        cross: (batch, d, 1 + k) Σ E[e y].
        misfit, hidden: (batch, d) Σ E[e]² and Σ Var(e).
    """

    origin: Array
    factorised: bool
    second: Array
    total: Array
    cross: Array
    misfit: Array
    hidden: Array

    def __add__(self, other: "Sums") -> "Sums":
        names = "second", "total", "cross", "misfit", "hidden"
        return replace(self, **{name: getattr(self, name) + getattr(other, name) for name in names})

    @property
    def count(self) -> Array:
        """(batch, d or 1)."""
        return self.second[..., 0, 0]

    def slope(self, weights: Array) -> Array:
        """Σ E[(x − weights · y) y], for any mean and loadings (batch, d, 1 + k)."""
        return self.cross - times(self.second, weights - self.origin)

    def squares(self, weights: Array) -> Array:
        """Σ E[(x − weights · y)²]."""
        gain = np.vecdot(weights - self.origin, self.cross + self.slope(weights))
        return self.misfit + self.hidden - gain


def side_by_side(mean: Any, loadings: Any) -> Array:
    return np.concatenate([mean.mean[..., None], loadings.mean], axis=2)


class Scores:
    """q(z) for some rows, under a batch of beliefs.

    Attributes:
        means: (batch, rows, k).
        errors: (batch, rows, d), and 0 in the holes.
        bounds: (batch, rows) each row's E ln p(x, z | θ) + H[q].
    """

    def __init__(
        self, rows: Rows, mean: Any, loadings: Any, noise: Any, factorised: bool = False
    ) -> None:
        self._seen, self._factorised = rows.seen, factorised
        self._mean, self._loadings = mean, loadings
        w, (batch, _, k) = loadings.mean, loadings.mean.shape
        tau = np.broadcast_to(noise.mean_inverse.reshape(batch, -1), mean.mean.shape)
        pull = tau[..., None] * w
        # What the loadings' own uncertainty adds to the prior's precision.
        spread = np.eye(k)
        if isinstance(loadings, Normal):
            spread = spread + self._over_columns(
                tau[..., None, None] * loadings.covariance[:, :, 0]
            )
        signal = (w.mT @ pull)[:, None] if rows.seen is None else self._over_columns(outer(w, pull))
        self._precision = spread + signal
        self._root, log_det = whiten(self._precision)
        if factorised:
            log_det = np.log(diagonal(self._precision)).sum(axis=-1)

        residuals = self._masked(rows.cells - mean.mean[:, None])
        self.means = times(self._root.mT, times(self._root, residuals @ pull))
        fitted = self.means @ w.mT
        self.errors = self._masked(np.subtract(residuals, fitted, out=residuals))
        self._squares = np.square(self.errors, out=fitted)
        constants = LOG_TWO_PI + noise.mean_log.reshape(batch, -1) + tau * mean.variance
        shrunk = times(spread, self.means) if spread.ndim > 2 else self.means
        distances = np.matvec(self._squares, tau) + np.vecdot(self.means, shrunk)
        self.bounds = -(self._over_columns(constants) + log_det + distances) / 2

    def _masked(self, table: Array) -> Array:
        return table if self._seen is None else np.multiply(table, self._seen, out=table)

    def _over_columns(self, terms: Array) -> Array:
        """(batch, d, ...) summed over each row's observed columns, as (batch, rows or 1, ...)."""
        if self._seen is None:
            return terms.sum(axis=1, keepdims=True)
        return _mixed(self._seen, terms)

    @cached_property
    def covariances(self) -> Array:
        """(batch, rows or 1, k, k)."""
        if self._factorised:
            return np.eye(self.means.shape[-1]) / diagonal(self._precision)[..., None]
        return self._root.mT @ self._root

    def sums(self, weights: Array) -> Sums:
        """The statistics of q, with each row counted `weights` times."""
        y = np.concatenate([np.ones((*self.means.shape[:2], 1)), self.means], axis=2)
        weighted, w = y * weights[:, None], self._loadings.mean
        if self._seen is None:
            second, spread = (y.mT @ weighted)[:, None], weights.sum() * self.covariances
        else:
            # One more column, which every row has, gives the total.
            shares = np.vstack([self._seen.T * weights, weights])
            second, spread = _mixed(shares, outer(y, y)), _mixed(shares, self.covariances)
        second[..., 1:, 1:] += spread
        d = w.shape[1]
        cross, leak = self.errors.mT @ weighted, times(spread[:, :d], w)
        cross[..., 1:] -= leak
        return Sums(
            origin=side_by_side(self._mean, self._loadings),
            factorised=self._factorised,
            second=second[:, :d],
            total=second[:, -1],
            cross=cross,
            misfit=weights @ self._squares,
            hidden=np.vecdot(w, leak),
        )


def times(matrices: Array, vectors: Array) -> Array:
    """(batch, m or 1, k, k) times (batch, m, k). A shared matrix makes it one fast product."""
    return vectors @ matrices[:, 0].mT if matrices.shape[1] == 1 else np.matvec(matrices, vectors)


def _mixed(shares: Array, terms: Array) -> Array:
    """(m, n) times (batch, n, ...)."""
    return (shares @ terms.reshape(*terms.shape[:2], -1)).reshape(len(terms), -1, *terms.shape[2:])
