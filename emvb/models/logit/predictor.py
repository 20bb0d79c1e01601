"""Binomial rows with logits η = offset + Σ terms: loadings · u[level], where every u ~ N(0, I)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.levels import to_levels, to_rows
from emvb.kernels.linalg import invert
from emvb.priors import Moments

#: Conjugate gradients stop once the error, in the system's own norm, has shrunk by this much.
_SHRINKAGE = 1e-4
_MOST_STEPS = 300


class Term(NamedTuple):
    """A sparse matrix Z: each row's level (rows,), out of `count`, and loadings (batch, rows, d)."""

    levels: Array
    count: int  # type: ignore[assignment]
    loadings: Array

    @property
    def d(self) -> int:
        return self.loadings.shape[-1]

    def to_rows(self, effects: Array) -> Array:
        """Z effects: (batch, count, d, m) becomes (batch, rows, m)."""
        return to_rows(self.levels, self.loadings, effects)

    def to_levels(self, values: Array) -> Array:
        """Zᵀ values: (batch, rows, m) becomes (batch, count, d, m)."""
        return to_levels(self.levels, self.count, self.loadings, values)

    def weighted(self, weights: Array) -> "Term":
        return self._replace(loadings=self.loadings * weights[..., None])

    def precision(self, weights: Array) -> Array:
        """(batch, count, d, d) the diagonal blocks of I + Zᵀ diag(weights) Z."""
        return np.eye(self.d) + self.to_levels(self.loadings * weights[..., None])


class Predictor(NamedTuple):
    """
    Attributes:
        successes, trials: (rows,).
        offsets: (batch, rows).
        noise: The variance of the offsets, where they are uncertain.
    """

    successes: Array
    trials: Array
    offsets: Array
    terms: Sequence[Term]
    noise: Any = 0.0


class Effects(NamedTuple):
    """q(u). The bound is the sum of `by_row` and `by_level`, short of binomial coefficients.

    Attributes:
        by_row: (batch, rows).
        by_level: (batch, count) for each term.
        moments: Of each term's u.
        residuals: (batch, rows) the bound's slope in a row's offset: y − n E p, if it is exact.
        curvatures: (batch, rows) minus the slope of that: n E p (1 − p).
        precisions: (batch, rows) −2 × its slope in `noise`. Only a looser bound makes this differ.
    """

    by_row: Array
    by_level: list[Array]
    moments: list[Moments]
    residuals: Array
    curvatures: Array
    precisions: Array


@dataclass(frozen=True, eq=False)
class System:
    """A positive definite matrix over the levels of all the terms: leftᵀ right + own.

    `own` has a block for each level, and so has the whole matrix if there is only one term.
    """

    left: Sequence[Term]
    right: Sequence[Term]
    own: Sequence[Array]

    @classmethod
    def weighted(cls, terms: Sequence[Term], weights: Array) -> "System":
        """I + Zᵀ diag(weights) Z: the precision of u in the linear model that fits locally."""
        return cls(terms, [t.weighted(weights) for t in terms], [np.eye(t.d) for t in terms])

    @cached_property
    def inverses(self) -> list[Array]:
        """(batch, count, d, d) of each term's diagonal blocks."""
        parts = zip(self.left, self.right, self.own, strict=True)
        return [invert(left.to_levels(right.loadings) + own) for left, right, own in parts]

    def solve(self, sides: Sequence[Array]) -> list[Array]:
        """For m right-hand sides, as (batch, count, d, m) for each term.

        Preconditioned conjugate gradients take few steps here: only the directions that trade one
        term's effects against another's are far from the diagonal blocks.
        """
        direction = self._precondition(sides)
        if len(sides) == 1:
            return direction
        found, rest = [np.zeros_like(side) for side in sides], list(sides)
        first = size = _dot(rest, direction)
        for _ in range(_MOST_STEPS):
            if not (going := size > _SHRINKAGE**2 * first).any():
                break
            image = self._multiply(direction)
            length = np.where(going, size / _dot(direction, image), 0)
            found, rest = _add(found, length, direction), _add(rest, -length, image)
            smoothed, before = self._precondition(rest), size
            size = _dot(rest, smoothed)
            direction = _add(smoothed, np.where(going, size / before, 0), direction)
        return found

    def _precondition(self, vectors: Sequence[Array]) -> list[Array]:
        return list(map(np.matmul, self.inverses, vectors))

    def _multiply(self, vectors: Sequence[Array]) -> list[Array]:
        rows = spread(self.right, vectors)
        parts = zip(self.left, self.own, vectors, strict=True)
        return [left.to_levels(rows) + own @ vector for left, own, vector in parts]


def spread(terms: Sequence[Term], effects: Sequence[Array]) -> Array:
    """(batch, rows, m) the sum over terms of Z effects."""
    first, *others = map(Term.to_rows, terms, effects)
    return sum(others, first)


def _dot(left: Sequence[Array], right: Sequence[Array]) -> Any:
    products = (np.einsum("bgim,bgim->bm", *pair) for pair in zip(left, right, strict=True))
    return sum(products)[:, None, None]


def _add(vectors: Sequence[Array], length: Array, steps: Sequence[Array]) -> list[Array]:
    return [vector + length * step for vector, step in zip(vectors, steps, strict=True)]
