"""Binomial rows with logits η = offset + Σ terms: loadings · u[level], where every u ~ N(0, I)."""

from collections.abc import Callable, Sequence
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
    """A sparse matrix Z: each row's level (rows,) of `count`, and loadings (batch, rows, d).

    Attributes:
        parents: The positions of any terms that it is nested in.
    """

    levels: Array
    count: int  # type: ignore[assignment]
    loadings: Array
    parents: tuple[int, ...] = ()

    @property
    def d(self) -> int:
        return self.loadings.shape[-1]

    def to_rows(self, effects: Array) -> Array:
        """Z effects: (batch, count, d, m) becomes (batch, rows, m)."""
        return to_rows(self.levels, self.loadings, effects)

    def to_levels(self, values: Array) -> Array:
        """Zᵀ values: (batch, rows, m) becomes (batch, count, d, m)."""
        return to_levels(self.levels, self.count, self.loadings, values)

    def gram(self, weights: Array) -> Array:
        """(batch, count, d, d) the diagonal blocks of Zᵀ diag(weights) Z."""
        return self.to_levels(self.loadings * weights[..., None])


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


class Inferred(NamedTuple):
    """q(u). The bound is the sum of `by_row` and `by_level`, short of binomial coefficients.

    Attributes:
        by_row: (batch, rows).
        by_level: (batch, count) for each term.
        moments: Of each term's u.
        residuals: (batch, rows) the bound's slope in a row's offset: y − n E p, if it is exact.
        curvatures: (batch, rows) minus the slope of that: n E p (1 − p).
        precisions: (batch, rows) −2 × its slope in `noise`. Only a looser bound makes this differ.
        skews: (batch, rows) the slope of that in the offset: n E p (1 − p) (1 − 2p).
    """

    by_row: Array
    by_level: list[Array]
    moments: list[Moments]
    residuals: Array
    curvatures: Array
    precisions: Array
    skews: Array


class System:
    """own + Zᵀ diag(weights) Z over all the terms, where `own` has a block for each level.

    By default `own` is I, and this is the precision of u in the linear model that fits locally.

    Attributes:
        inverses: (batch, count, d, d) of each term's diagonal blocks.
    """

    def __init__(
        self, terms: Sequence[Term], weights: Array, own: Sequence[Array] | None = None
    ) -> None:
        self.terms, self.weights = terms, weights[..., None]
        self.own = own or [np.eye(term.d) for term in terms]
        grams = (term.gram(weights) for term in terms)
        self.inverses = [invert(gram + own) for gram, own in zip(grams, self.own, strict=True)]

    def solve(self, sides: Sequence[Array]) -> list[Array]:
        return solve(self._multiply, self.inverses, sides)

    def absorb(self, x: Array) -> list[Array]:
        """How far the effects move to make up for each column of x (rows, p) in the offsets."""
        weighted = np.multiply(self.weights, x, order="C")
        return self.solve([term.to_levels(weighted) for term in self.terms])

    def _multiply(self, vectors: Sequence[Array]) -> list[Array]:
        rows = self.weights * spread(self.terms, vectors)
        parts = zip(self.terms, self.own, vectors, strict=True)
        return [term.to_levels(rows) + own @ vector for term, own, vector in parts]


def solve(
    multiply: Callable[[Sequence[Array]], list[Array]],
    inverses: Sequence[Array],
    sides: Sequence[Array],
) -> list[Array]:
    """A positive definite system with m right-hand sides, (batch, count, d, m) for each term.

    With one term it is block diagonal. With more, conjugate gradients take few steps, since only
    the directions that trade one term's effects against another's are far from the blocks.
    """
    direction = list(map(np.matmul, inverses, sides))
    if len(sides) == 1:
        return direction
    found, rest = [np.zeros_like(side) for side in sides], list(sides)
    first = size = _dot(rest, direction)
    for _ in range(_MOST_STEPS):
        if not (going := size > _SHRINKAGE**2 * first).any():
            break
        image = multiply(direction)
        length = np.where(going, size / _dot(direction, image), 0)
        found, rest = _add(found, length, direction), _add(rest, -length, image)
        smoothed, before = list(map(np.matmul, inverses, rest)), size
        size = _dot(rest, smoothed)
        direction = _add(smoothed, np.where(going, size / before, 0), direction)
    return found


def spread(terms: Sequence[Term], effects: Sequence[Array]) -> Array:
    """(batch, rows, m) the sum over terms of Z effects."""
    first, *others = map(Term.to_rows, terms, effects)
    return sum(others, first)


def _dot(left: Sequence[Array], right: Sequence[Array]) -> Any:
    products = (np.einsum("bgim,bgim->bm", *pair) for pair in zip(left, right, strict=True))
    return np.sum(list(products), axis=0)[:, None, None]


def _add(vectors: Sequence[Array], length: Array, steps: Sequence[Array]) -> list[Array]:
    return [vector + length * step for vector, step in zip(vectors, steps, strict=True)]
