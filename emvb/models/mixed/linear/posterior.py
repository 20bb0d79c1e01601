"""The Gaussian posterior of a linear mixed model's effects, written as b = L u with u ~ N(0, I).

The inner grouping's effects are summed out group by group, and the others by one dense Cholesky
factor. Under VB the posterior is that of b given β, so q(β, b) keeps their correlation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emvb.arrays import Array
from emvb.kernels.effects import eliminate, substitute
from emvb.kernels.linalg import diagonal, whiten
from emvb.models.mixed.linear.reduction import Reduced


@dataclass(eq=False)
class Posterior:
    """The effects of one shard, given a batch of θ.

    Attributes:
        inner: The position of the inner grouping.
        roots: For each grouping, L (batch, q, q).
        precision: (batch,) the residuals'.
        last: (batch, p + 1) the mean of (−β, 1), with which γ ends.
        uncertainty: (batch, p, p) the covariance of β, or None if it is a point.
        gram: (batch, p + 1, p + 1) [x y]ᵀ V⁻¹ [x y], where V is the covariance of y given β.
        log_dets: For each grouping, (batch, groups) its groups' shares of ln |V| + n ln precision.
    """

    reduced: Reduced
    inner: int
    roots: Sequence[Array]
    precision: Array
    last: Array
    uncertainty: Array | None

    def __post_init__(self) -> None:
        own, precision = self.reduced, self.precision[:, None, None]
        self._scale = np.sqrt(precision)
        copies, loadings = own.groups[self.inner].copies, self.roots[self.inner] * self._scale
        self._inner = eliminate(own.equations, copies, loadings, len(own.within))
        self.gram = (self._inner.gram + own.within) * precision
        self.log_dets = [self._inner.log_dets] * len(self.roots)
        self._size = len(own.within) - self.last.shape[1]
        if self._size:
            self._eliminate_others()

    @cached_property
    def _others(self) -> list[int]:
        return [g for g in range(len(self.roots)) if g != self.inner]

    def _turned(self, matrix: Array, transposed: bool = False) -> Array:
        """The other groupings' L as a block-diagonal matrix, times (batch, their effects, m)."""
        parts = []
        for g in self._others:
            root, own = self.roots[g][:, None], matrix[:, self.reduced.groups[g].columns]
            blocks = own.reshape(len(own), -1, root.shape[-1], own.shape[-1])
            parts.append(((root.mT if transposed else root) @ blocks).reshape(own.shape))
        return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]

    def _eliminate_others(self) -> None:
        groups, size = self.reduced.groups, self._size
        # A unit's frequency multiplies its whole block of the precision, prior and all.
        copies = np.concatenate(
            [groups[g].copies.repeat(groups[g].grams.shape[1]) for g in self._others]
        )
        half = self._turned(self.gram, transposed=True)
        factor, _ = whiten(self._turned(half[:, :, :size].mT, transposed=True) + np.diag(copies))
        white = factor @ half[:, :, size:]
        self.gram = self.gram[:, size:, size:] - white.mT @ white
        self._pull, self._factor = factor.mT @ white, factor * np.sqrt(copies)
        shares = -2 * np.log(diagonal(self._factor))
        for g in self._others:
            own = shares[:, groups[g].columns]
            self.log_dets[g] = own.reshape(len(own), len(groups[g].copies), -1).sum(axis=2)

    @cached_property
    def distance(self) -> Array:
        """(batch,) E (y − x β)ᵀ V⁻¹ (y − x β)."""
        distance = np.vecdot(self.last, (self.gram @ self.last[:, :, None])[:, :, 0])
        if self.uncertainty is None:
            return distance
        return distance + (self.gram[:, :-1, :-1] * self.uncertainty).sum(axis=(1, 2))

    @cached_property
    def moments(self) -> list[tuple[Array, Array]]:
        """For each grouping, the mean of u (batch, groups, q), and I − its covariance."""
        centre, found = self.last, {}
        spread = np.empty((len(centre), 0, 0)) if self.uncertainty is None else self.uncertainty
        if self._size:
            mean, covariance = self._pull @ self.last[:, :, None], self._factor.mT @ self._factor
            if self.uncertainty is None:
                spread = self._turned(self._turned(covariance).mT)
            else:
                across = self._pull[:, :, :-1] @ spread
                covariance += across @ self._pull[:, :, :-1].mT
                own, across = self._turned(self._turned(covariance).mT), -self._turned(across)
                spread = np.block([[own, across], [across.mT, spread]])
            found = {g: self._blocks(g, mean, covariance) for g in self._others}
            centre = np.concatenate([-self._turned(mean)[:, :, 0], centre], axis=1)
        centre, spread = centre * self._scale[:, 0], np.ascontiguousarray(spread * self._scale**2)
        found[self.inner] = substitute(self.reduced.equations, self._inner, centre, spread)
        return [found[g] for g in range(len(self.roots))]

    def _blocks(self, g: int, mean: Array, covariance: Array) -> tuple[Array, Array]:
        columns, q = self.reduced.groups[g].columns, self.roots[g].shape[1]
        index = np.arange(columns.start, columns.stop).reshape(-1, q)
        return mean[:, index, 0], np.eye(q) - covariance[:, index[:, :, None], index[:, None]]
