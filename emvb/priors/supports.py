"""Where a block's values live, and the free coordinates u that cover that set.

The maps are the ones PyMC uses by default, so a Gaussian fitted here is a PyMC approximation.
Values are (batch, *shape) and coordinates (batch, size).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit, logit

from emvb.arrays import Array
from emvb.kernels.linalg import diagonal, whiten


def flatten(values: Array) -> Array:
    """(batch, ...) as (batch, everything else)."""
    return values.reshape(len(values), math.prod(values.shape[1:]))


@dataclass(frozen=True)
class Support:
    """A set of arrays of one shape."""

    shape: tuple[int, ...]

    #: The least and the greatest value of any one entry.
    limits: ClassVar[tuple[float, float]] = -np.inf, np.inf
    #: Whether `publish` is an invertible linear map that mixes entries, and not only moves them.
    mixes: ClassVar[bool] = False

    @property
    def free_shape(self) -> tuple[int, ...]:
        """The shape that PyMC gives to the free coordinates."""
        return self.shape

    @property
    def size(self) -> int:
        return math.prod(self.free_shape)

    @property
    def public_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def description(self) -> str:
        raise NotImplementedError

    def publish(self, values: Array) -> Array:
        """Values in the shape that users see."""
        return values

    def absorb(self, public: Array) -> Array:
        """The inverse of `publish`."""
        return public

    def deviations(self, belief: Any, variance: Array) -> Array:
        """The published entries' standard deviations, given each stored entry's variance."""
        return self.publish(np.sqrt(variance))

    def contains(self, values: Array) -> bool:
        raise NotImplementedError

    def margin(self, values: Array, unit: Array) -> Array:
        """A unit-free distance from each entry to the edge of the set."""
        return np.full(values.shape, np.inf)

    def interior(self, values: Array, unit: Array) -> Array:
        """The values, moved just off the edge so that they have finite coordinates."""
        return values

    def short_of_edge(self, jump: Array, origin: Array, share: float) -> Array:
        """The jump, with no entry going more than a share of its way from `origin` to the edge."""
        low, high = self.limits
        if low == -np.inf:
            return jump
        return np.minimum(
            np.maximum(jump, origin + share * (low - origin)), origin + share * (high - origin)
        )

    def edge_coordinates(self, values: Array) -> Array:
        """For each entry, a coordinate that keeps its resolution as the entry nears the edge."""
        return np.log(values)

    def constrain(self, u: Array) -> Array:
        raise NotImplementedError

    def unconstrain(self, values: Array) -> Array:
        raise NotImplementedError

    def pull_back(self, values: Array, gradient: Array) -> Array:
        """A gradient with respect to the values, as one with respect to u."""
        raise NotImplementedError

    def log_jacobian(self, values: Array) -> tuple[Array, Array]:
        """ln |d values / d u| and its gradient with respect to u."""
        raise NotImplementedError

    def steps(self, values: Array, unit: Array) -> Array:
        """A change in each coordinate that alters the model appreciably."""
        return np.ones((len(values), self.size))


# Near enough to the edge to change nothing, and far enough from 1 to be differentiated.
_EDGE = 1e-10


class Elementwise(Support):
    """Each entry is `forward` of its own coordinate. Here, any real number."""

    description = "finite"

    def forward(self, u: Array) -> Array:
        return u

    def inverse(self, values: Array) -> Array:
        return values

    def slope(self, values: Array) -> Array:
        """d value / d u."""
        return np.ones_like(values)

    def bend(self, values: Array) -> Array:
        """d ln slope / d u."""
        return np.zeros_like(values)

    def contains(self, values: Array) -> bool:
        return not np.isnan(self.inverse(values)).any()

    def edge_coordinates(self, values: Array) -> Array:
        return self.inverse(values)

    def constrain(self, u: Array) -> Array:
        return self.forward(u.reshape(len(u), *self.shape))

    def unconstrain(self, values: Array) -> Array:
        return flatten(self.inverse(values))

    def pull_back(self, values: Array, gradient: Array) -> Array:
        return flatten(gradient * self.slope(values))

    def log_jacobian(self, values: Array) -> tuple[Array, Array]:
        return flatten(np.log(self.slope(values))).sum(axis=1), flatten(self.bend(values))


class Real(Elementwise):
    def steps(self, values: Array, unit: Array) -> Array:
        return flatten(np.broadcast_to(unit, values.shape))


class Count(Real):
    """A number of things, such as the factors in use. It is reported with no error."""


@dataclass(frozen=True)
class Positive(Elementwise):
    """Positive numbers. A point estimate stops at `ceiling`, where the likelihood is flat."""

    ceiling: float = np.inf
    description = "non-negative"
    limits = 0.0, np.inf

    def forward(self, u: Array) -> Array:
        return np.exp(u)

    def inverse(self, values: Array) -> Array:
        return np.log(values)

    def slope(self, values: Array) -> Array:
        return values

    def bend(self, values: Array) -> Array:
        return np.ones_like(values)

    def margin(self, values: Array, unit: Array) -> Array:
        return np.minimum(values / unit, np.abs(1 - values / self.ceiling))

    def interior(self, values: Array, unit: Array) -> Array:
        return np.where(values > 0, values, _EDGE * unit)


class UnitInterval(Elementwise):
    description = "between 0 and 1"
    limits = 0.0, 1.0

    def forward(self, u: Array) -> Array:
        return expit(u)

    def inverse(self, values: Array) -> Array:
        return logit(values)

    def slope(self, values: Array) -> Array:
        return values * (1 - values)

    def bend(self, values: Array) -> Array:
        return 1 - 2 * values

    def margin(self, values: Array, unit: Array) -> Array:
        return np.minimum(values, 1 - values)

    def interior(self, values: Array, unit: Array) -> Array:
        return np.clip(values, _EDGE, 1 - _EDGE)


class Simplex(Support):
    """Probabilities along the last axis; u holds all but the last of their centred logarithms."""

    description = "non-negative and sum to 1"
    limits = 0.0, 1.0

    @property
    def free_shape(self) -> tuple[int, ...]:
        return *self.shape[:-1], self.shape[-1] - 1

    def absorb(self, public: Array) -> Array:
        totals = public.sum(axis=-1, keepdims=True)
        # Probabilities typed to six digits are meant to sum to 1.
        return public / totals if np.allclose(totals, 1, rtol=0, atol=1e-5) else public

    def contains(self, values: Array) -> bool:
        return bool((values >= 0).all()) and np.allclose(values.sum(axis=-1), 1, rtol=1e-12)

    def margin(self, values: Array, unit: Array) -> Array:
        return np.minimum(values, 1 - values) if self.size else values

    def interior(self, values: Array, unit: Array) -> Array:
        return np.maximum(values, _EDGE)

    def constrain(self, u: Array) -> Array:
        logs = u.reshape(len(u), *self.free_shape)
        logs = np.concatenate([logs, -logs.sum(axis=-1, keepdims=True)], axis=-1)
        odds = np.exp(logs - logs.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    def unconstrain(self, values: Array) -> Array:
        logs = np.log(values)
        return flatten(logs[..., :-1] - logs.mean(axis=-1, keepdims=True))

    def pull_back(self, values: Array, gradient: Array) -> Array:
        scaled = values * gradient
        by_log = scaled - values * scaled.sum(axis=-1, keepdims=True)
        return flatten(by_log[..., :-1] - by_log[..., -1:])

    def log_jacobian(self, values: Array) -> tuple[Array, Array]:
        k = self.shape[-1]
        each = np.log(values).sum(axis=-1) + math.log(k)
        return flatten(each).sum(axis=1), flatten(k * (values[..., -1:] - values[..., :-1]))


@dataclass(frozen=True)
class Covariances(Support):
    """k covariance matrices of d columns, stored as their distinct diagonal blocks.

    The shape is (k or 1, groups or 1, b, b); an axis of length 1 is shared. u holds each block's
    Cholesky factor row by row, with the diagonal in logs.
    """

    k: int
    d: int
    description = "symmetric, positive definite and of the stated covariance type"

    @property
    def b(self) -> int:
        return self.shape[-1]

    @property
    def free_shape(self) -> tuple[int, ...]:
        return *self.shape[:2], self.b * (self.b + 1) // 2

    @property
    def public_shape(self) -> tuple[int, ...]:
        return self.k, self.d, self.d

    @cached_property
    def cells(self) -> tuple[Array, Array]:
        """The (row, column) indices of the diagonal blocks in a d × d matrix."""
        index = np.arange(self.d).reshape(-1, self.b)
        return index[:, :, None], index[:, None, :]

    def pool(self, terms: Array) -> Array:
        """Sum (batch, k, groups, ...) over the components and groups that share a block."""
        shared = tuple(axis + 1 for axis in (0, 1) if self.shape[axis] < terms.shape[axis + 1])
        return terms.sum(axis=shared, keepdims=True) if shared else terms

    def publish(self, values: Array) -> Array:
        public = np.zeros((len(values), *self.public_shape))
        public[..., *self.cells] = values
        return public

    def absorb(self, public: Array) -> Array:
        return public[..., *self.cells][:, : self.shape[0], : self.shape[1]]

    def contains(self, values: Array) -> bool:
        symmetric = np.allclose(values, values.mT, rtol=1e-6, atol=0)
        return symmetric and bool(np.isfinite(whiten(values)[1]).all())

    @cached_property
    def _triangle(self) -> tuple[Array, Array]:
        return np.tril_indices(self.b)

    @cached_property
    def _on_diagonal(self) -> Array:
        return np.eye(self.b, dtype=bool)

    def _by_entry(self, on: Array, off: Array) -> Array:
        """Coordinates that take `on` for the factor's diagonal and `off` below it."""
        return flatten(np.where(self._on_diagonal, on, off)[..., *self._triangle])

    @staticmethod
    def _root(values: Array) -> Array:
        """The Cholesky factor, whose upper triangle is 0 only to rounding."""
        return values @ whiten(values)[0].mT

    def constrain(self, u: Array) -> Array:
        root = np.zeros((len(u), *self.shape))
        root[..., *self._triangle] = u.reshape(len(u), *self.free_shape)
        np.exp(root, out=root, where=self._on_diagonal)
        return root @ root.mT

    def unconstrain(self, values: Array) -> Array:
        root = self._root(values)
        return self._by_entry(np.log(diagonal(root))[..., None], root)

    def pull_back(self, values: Array, gradient: Array) -> Array:
        root = self._root(values)
        by_root = 2 * gradient @ root
        return self._by_entry(by_root * root, by_root)

    def log_jacobian(self, values: Array) -> tuple[Array, Array]:
        powers = np.arange(self.b + 1.0, 1, -1)
        each = self.b * np.log(2) - np.log(diagonal(whiten(values)[0])) @ powers
        return flatten(each).sum(axis=1), self._by_entry(powers, np.zeros_like(values))

    def steps(self, values: Array, unit: Array) -> Array:
        return self._by_entry(np.ones_like(values), diagonal(self._root(values))[..., None])


class Covariance(Covariances):
    """One d × d matrix. Like its inverse Wishart prior, it is stored as (1, 1, d, d)."""

    description = "symmetric and positive definite"

    @classmethod
    def of(cls, d: int) -> "Covariance":
        return cls((1, 1, d, d), 1, d)

    @property
    def public_shape(self) -> tuple[int, ...]:
        return self.d, self.d

    def publish(self, values: Array) -> Array:
        return values[:, 0, 0]

    def absorb(self, public: Array) -> Array:
        return public[:, None, None]
