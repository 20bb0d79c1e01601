"""Coefficients are stored for orthonormal columns, and published for the user's own.

A slope on a predictor far from 0 is almost perfectly correlated with the intercept, and in the
user's columns a covariance of the two would lose all its digits.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from emvb.arrays import Array
from emvb.data.scatter import Scatter
from emvb.kernels.linalg import diagonal
from emvb.priors import InverseWishart, Normal, Point
from emvb.priors.supports import Covariance, Real

#: A variance that is a share s of the sampling variance keeps s² of its complete information.
#: Below this share, the curvature of the likelihood in it could not be told from none.
_UNSEEN = 2e-3


def eigen(matrices: Array) -> tuple[Array, Array]:
    """Eigenvalues and axes. A member of the batch that has failed does not stop the others."""
    return np.linalg.eigh(np.where(np.isfinite(matrices), matrices, 0))


@dataclass(frozen=True, eq=False)
class Basis:
    """The columns (x − origin) @ turn, which have mean square 1 and are orthogonal.

    The origin is 0 unless the first column of x is an intercept, which stays as it is.
    """

    origin: Array
    turn: Array

    @classmethod
    def of(cls, scatter: Scatter, has_intercept: bool) -> "Basis":
        origin, products = scatter.about_origin(has_intercept)
        root = np.linalg.qr(products, mode="r")
        return cls(origin, np.linalg.inv(root * np.sign(root.diagonal())[:, None]))

    @classmethod
    def unpack(cls, packed: Array) -> "Basis":
        return cls(packed[0], packed[1:])

    def pack(self) -> Array:
        return np.concatenate([self.origin[None], self.turn])

    def columns(self, x: Array) -> Array:
        """(rows, p) in column-major order."""
        return (self.turn.T @ (x - self.origin).T).T

    @cached_property
    def matrix(self) -> Array:
        """Takes stored coefficients to the user's."""
        matrix = self.turn.copy()
        matrix[0] -= self.origin @ self.turn
        return matrix

    @cached_property
    def inverse(self) -> Array:
        return np.linalg.inv(self.matrix)


@dataclass(frozen=True)
class Coefficients(Real):
    """Vectors (..., p) of coefficients."""

    basis: Basis = field(compare=False)
    mixes: ClassVar[bool] = True

    def publish(self, values: Array) -> Array:
        return values @ self.basis.matrix.T

    def absorb(self, public: Array) -> Array:
        return public @ self.basis.inverse.T

    def deviations(self, belief: Any, variance: Array) -> Array:
        if not isinstance(belief, Normal):
            return np.sqrt(variance)
        matrix = self.basis.matrix
        return np.sqrt(diagonal(matrix @ belief.covariance[..., 0, :, :] @ matrix.T))


@dataclass(frozen=True)
class EffectCovariance(Covariance):
    """The covariance of some coefficients. When it is singular, all of it counts as on the edge.

    Attributes:
        resolution: The sampling variance of a typical group's own estimate of its effect.
    """

    basis: Basis = field(compare=False)
    resolution: float
    mixes: ClassVar[bool] = True

    def publish(self, values: Array) -> Array:
        return self.basis.matrix @ values[:, 0, 0] @ self.basis.matrix.T

    def absorb(self, public: Array) -> Array:
        return (self.basis.inverse @ public @ self.basis.inverse.T)[:, None, None]

    def deviations(self, belief: Any, variance: Array) -> Array:
        if isinstance(belief, Point):
            return variance[:, 0, 0]
        scale = self.publish(belief.scale)
        return np.sqrt(InverseWishart(belief.degrees_of_freedom[:, 0, 0], scale).variance)

    def is_singular(self, values: Array) -> Array:
        """(batch,) whether any combination of the effects has next to no variance."""
        return eigen(values[:, 0, 0])[0][:, 0] < _UNSEEN * self.resolution

    def margin(self, values: Array, unit: Array) -> Array:
        margins = np.where(self.is_singular(values), 0, np.inf)
        return np.broadcast_to(margins[:, None, None, None, None], values.shape)

    def interior(self, values: Array, unit: Array) -> Array:
        return values * (1 + 1e-10 * np.eye(self.b) * (self.margin(values, unit) == 0))

    def short_of_edge(self, jump: Array, origin: Array, share: float) -> Array:
        """A line through singular matrices leaves the set at once, so eigenvalues are raised."""
        (sizes, before), (axes, _) = eigen(np.array([jump, origin]))
        sizes = np.maximum(sizes, np.maximum((1 - share) * before, 1e-14 * sizes[..., -1:]))
        return axes * sizes[..., None, :] @ axes.mT

    def edge_coordinates(self, values: Array) -> Array:
        root = self._root(values)
        logs = np.log(diagonal(root))[..., None]
        return np.where(np.eye(self.b, dtype=bool), logs, (root + root.mT) / self.resolution**0.5)

    def steps(self, values: Array, unit: Array) -> Array:
        sd = np.sqrt(diagonal(values) + self.resolution)
        return self._by_entry(np.ones_like(values), sd[..., None])
