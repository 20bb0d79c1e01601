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
    """
    Attributes:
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
        own, batch = self.reduced, len(self.last)
        self._scale = np.sqrt(self.precision)[:, None, None]
        lower = np.zeros((batch, *own.within.shape))
        log_dets = np.empty((batch, len(own.roots)))
        self._gains, self._shrinkage = np.empty((2, batch, *own.roots.shape))
        copies, loadings = own.groups[self.inner].copies, self.roots[self.inner] * self._scale
        eliminate(*own[:4], copies, loadings, lower, log_dets, self._gains, self._shrinkage)
        whole = lower + lower.mT + own.within
        whole.reshape(batch, -1)[:, :: len(own.within) + 1] -= diagonal(lower)
        self.gram = whole * self.precision[:, None, None]
        self.log_dets = [log_dets] * len(self.roots)
        self._size = len(own.within) - self.last.shape[1]
        if self._size:
            self._eliminate_others()

    @property
    def _others(self) -> list[int]:
        return [g for g in range(len(self.roots)) if g != self.inner]

    def _turned(self, matrix: Array, transposed: bool = False) -> Array:
        """The other groupings' L as a block-diagonal matrix, times (batch, their effects, m)."""
        parts = []
        for g in self._others:
            root, own = self.roots[g][:, None], matrix[:, self.reduced.groups[g].columns]
            blocks = own.reshape(len(own), -1, root.shape[-1], own.shape[-1])
            parts.append(((root.mT if transposed else root) @ blocks).reshape(own.shape))
        return np.concatenate(parts, axis=1)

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
        batch, size, found = len(self.last), self._size, {}
        centre = self.last
        spread = np.empty((batch, 0, 0)) if self.uncertainty is None else self.uncertainty
        if size:
            mean, covariance = self._pull @ self.last[:, :, None], self._factor.mT @ self._factor
            across = self._pull[:, :, : spread.shape[1]] @ spread
            if self.uncertainty is not None:
                covariance += across @ self._pull[:, :, :-1].mT
            found = {g: self._blocks(g, mean, covariance) for g in self._others}
            centre = np.concatenate([-self._turned(mean)[:, :, 0], centre], axis=1)
            if self.uncertainty is not None:
                across = -self._turned(across)
            spread = np.block(
                [[self._turned(self._turned(covariance).mT), across], [across.mT, spread]]
            )
        means = np.empty(self._gains.shape[:3])
        centre, spread = centre * self._scale[:, 0], np.ascontiguousarray(spread * self._scale**2)
        substitute(*self.reduced[1:4], self._gains, centre, spread, means, self._shrinkage)
        found[self.inner] = means, self._shrinkage
        return [found[g] for g in range(len(self.roots))]

    def _blocks(self, g: int, mean: Array, covariance: Array) -> tuple[Array, Array]:
        columns, q = self.reduced.groups[g].columns, self.roots[g].shape[1]
        index = np.arange(columns.start, columns.stop).reshape(-1, q)
        return mean[:, index, 0], np.eye(q) - covariance[:, index[:, :, None], index[:, None]]
