"""x_t ~ N(Bᵀ φ(s_t), Σ): as a quadratic in the chains' one-hot vectors s, and its statistics.

Missing cells are integrated out given the states. A row that lacks some has the precision
Σ_oo⁻¹ on the rest, and its residual e is completed by E[e | e_o] = Σ Σ_oo⁻¹ e_o. The same holds
under VB with E[Σ⁻¹]⁻¹ for Σ. A row with no cells says nothing, and is not counted.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.factorial.potential import Expectations, by_row, correlate, transform
from emvb.kernels.linalg import invert, whiten
from emvb.models.factorial.design import Design
from emvb.priors.matrix_normal import MatrixNormal
from emvb.priors.normal import LOG_TWO_PI


class Rows(NamedTuple):
    """Cells (d, rows) with 0 where missing, each row's pattern, and the patterns (patterns, d)."""

    cells: Array
    patterns: Array
    seen: Array

    @classmethod
    def of(cls, cells: Array) -> "Rows":
        seen = ~np.isnan(cells)
        if seen.all():
            return cls(cells, np.zeros(cells.shape[1], dtype=np.intp), seen.T[:1])
        packed = np.ascontiguousarray(np.packbits(seen, axis=0).T)
        codes = packed.view(f"V{packed.shape[1]}")[:, 0]
        _, first, patterns = np.unique(codes, return_index=True, return_inverse=True)
        return cls(np.where(seen, cells, 0.0), patterns, seen.T[first])


@dataclass(frozen=True)
class Sums:
    """Expected sums over rows, with residuals e = x − originᵀ φ about the E-step's coefficients.

    Attributes:
        gram, cross, scatter: Σ φ φᵀ, Σ φ eᵀ and Σ e eᵀ, each with a batch axis.
    """

    origin: Array
    gram: Array
    cross: Array
    scatter: Array

    def __add__(self, other: "Sums") -> "Sums":
        sums = self.gram + other.gram, self.cross + other.cross, self.scatter + other.scatter
        return Sums(self.origin, *sums)

    @property
    def count(self) -> Array:
        return self.gram[:, 0, 0]

    def scatter_about(self, coefficients: Array) -> Array:
        shift = coefficients - self.origin
        half = shift.mT @ (self.cross - self.gram @ shift / 2)
        return self.scatter - half - half.mT


@dataclass(frozen=True, eq=False)
class Emission:
    """Some rows under a batch of beliefs about B and Σ. Arrays are (batch, patterns, ...)."""

    design: Design
    coefficients: Any
    covariance: Any
    rows: Rows

    @cached_property
    def _effects(self) -> Array:
        """(batch, 1, M k, d)."""
        return (self.design.deviations.T @ self.coefficients.mean)[:, None]

    @cached_property
    def _residuals(self) -> Array:
        """(batch, d, rows) the cells less the average of all the joint states' means."""
        residuals = self.rows.cells - (self.design.average @ self.coefficients.mean)[..., None]
        if not self.rows.seen.all():
            residuals *= by_row(self.rows.seen.T, self.rows.patterns)
        return residuals

    @cached_property
    def _spread(self) -> Array:
        return invert(self.covariance.precision[:, 0])

    @cached_property
    def _observed(self) -> tuple[Array, Array]:
        """Σ_oo⁻¹ with zeros around it, and ln |Σ_oo|."""
        seen, log_det = self.rows.seen, self.covariance.whitened[1][:, 0]
        if seen.all():
            return self.covariance.precision[:, 0], log_det
        both = seen[:, :, None] & seen[:, None, :]
        factors, log_dets = whiten(np.where(both, self._spread, np.eye(seen.shape[1])))
        # Under VB, E ln |Σ| exceeds ln |E[Σ⁻¹]⁻¹| by the same amount for every row that counts.
        log_dets += (log_det - whiten(self._spread)[1]) * seen.any(axis=1)
        return factors.mT @ factors * both, log_dets

    def quadratic(self) -> tuple[Array, Array, Array]:
        """E ln p(x_t | s) = constants + fields · s + ½ sᵀ couplings s, shaped as a `Potential`."""
        (precisions, log_dets), (_, patterns, seen) = self._observed, self.rows
        pulls = transform(precisions, patterns, self._residuals)
        fields = self._effects[:, 0] @ pulls
        couplings = -self._effects @ precisions @ self._effects.mT
        by_pattern = -(log_dets + seen.sum(axis=1) * LOG_TWO_PI) / 2
        if isinstance(self.coefficients, MatrixNormal):
            # Uncertainty about B takes off (d/2) φᵀ gram⁻¹ φ.
            root, counted = self.coefficients.whitened[0], seen.shape[1] * seen.any(axis=1)
            middle, rest = root @ self.design.average, root @ self.design.deviations
            by_pattern -= counted * np.square(middle).sum(axis=1)[:, None] / 2
            fields -= rest.mT @ middle[..., None] * by_row(counted, patterns)
            couplings -= (rest.mT @ rest)[:, None] * counted[:, None, None]
        distances = np.einsum("bit,bit->bt", pulls, self._residuals)
        return by_row(by_pattern, patterns) - distances / 2, fields, couplings

    def sums(self, expected: Expectations, frequencies: Array) -> Sums:
        (_, patterns, seen), effects, features = self.rows, self._effects, self.design.features
        weighted = self._residuals * frequencies
        products = expected.products * seen.any(axis=1)[:, None, None]
        with_states = correlate(expected.marginals, weighted, patterns, len(seen))
        explained = products @ effects
        half = effects.mT @ (with_states - explained / 2)
        scatter = correlate(self._residuals, weighted, patterns, len(seen)) - half - half.mT
        cross = with_states - explained
        if not seen.all():
            completion = self._spread @ self._observed[0]
            counts = products.sum(axis=(2, 3), keepdims=True) / self.design.chains**2
            unknown = self._spread - completion @ self._spread
            cross = cross @ completion.mT
            scatter = completion @ scatter @ completion.mT + counts * unknown
        gram, scatter = features @ products.sum(axis=1) @ features.T, scatter.sum(axis=1)
        cross = features @ cross.sum(axis=1)
        return Sums(self.coefficients.mean, gram, cross, (scatter + scatter.mT) / 2)
