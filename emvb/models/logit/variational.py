"""The best Gaussian q(u) = N(m, C Cᵀ) under one of the `softplus` bounds A(μ, v).

    F = Σ rows [y μ − n A(μ, v)] − KL(q ‖ N(0, I))

C is lower triangular. A level's effects have entries in their own columns and in those of the
levels that they are nested in, which loses nothing unless terms are crossed. A row with loadings a
sees μ = offset + a · m and v = noise + |Cᵀ a|², so all it needs is its image s = aᵀ [m | C], which
has one slot for μ and one for each of its effects. F is concave in m and C together, so Newton's
method finds its maximum from anywhere.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.levels import to_levels, to_rows
from emvb.kernels.linalg import diagonal, invert, outer, whiten
from emvb.kernels.softplus import Bound, Expansion, chain_rule
from emvb.models.logit.predictor import Inferred, Predictor, Term, solve, spread
from emvb.priors import Moments

#: A step leaves about the square of each level's gain, and is the last if that is this share of F.
#: The error in the statistics is the root of it.
_LEFT_OVER = 1e-17
_MOST_STEPS, _HALVINGS = 100, 30

#: For each term, its d and the positions of the terms that it is nested in.
type Structure = tuple[tuple[int, tuple[int, ...]], ...]


class _Pattern(NamedTuple):
    """One level's rows of [m | C], with its own columns first, as a (d, columns) matrix.

    Attributes:
        slots: (columns,) the slot that each adds to.
        i, j: The indices of the entries that are not 0.
    """

    slots: Array
    i: Array
    j: Array

    def matrix(self, entries: Array) -> Array:
        """From (batch, count, entries)."""
        matrix = np.zeros((*entries.shape[:2], self.i[-1] + 1, len(self.slots)))
        matrix[..., self.i, self.j] = entries
        return matrix


class _State(NamedTuple):
    """Each term's rows of [m | C] (batch, count, d, columns), the images, and F there."""

    factors: list[Array]
    images: Array
    expansion: Expansion
    by_row: Array
    by_level: list[Array]
    value: Array


@cache
def _patterns(structure: Structure) -> list[_Pattern]:
    starts, patterns = list(accumulate((d for d, _ in structure), initial=1)), []
    for t, (d, parents) in enumerate(structure):
        slots = np.concatenate([[0], *(np.arange(starts[s], starts[s + 1]) for s in (t, *parents))])
        rows, columns = np.indices((d, len(slots)))
        patterns.append(_Pattern(slots, *np.nonzero((columns <= rows + 1) | (columns > d))))
    return patterns


def memory_size(counts: Sequence[int], structure: Structure) -> int:
    """How many numbers describe q, for terms of so many levels."""
    return sum(n * len(p.i) for n, p in zip(counts, _patterns(structure), strict=True))


def maximise(bound: Bound, predictor: Predictor, memory: Array | None = None) -> Inferred:
    """Start from the q in `memory` (batch, size), if it holds one, and leave the new q there."""
    patterns = _patterns(tuple((term.d, term.parents) for term in predictor.terms))
    evaluate = partial(_evaluate, bound, predictor, patterns)
    state = evaluate(_start(predictor, patterns, memory))
    for _ in range(_MOST_STEPS):
        steps, left_over = _newton(predictor, patterns, state)
        going, length = (
            left_over > _LEFT_OVER * (1 - state.value),
            np.ones((len(left_over), 1, 1, 1)),
        )
        for _ in range(_HALVINGS):
            trial = evaluate([f + length * s for f, s in zip(state.factors, steps, strict=True)])
            if not (fell := going & ~(trial.value >= state.value)).any():
                break
            length[fell] /= 2
        state, before = trial, state.value
        if not (going & (state.value > before)).any():
            break
    if memory is not None:
        entries = (f[..., p.i, p.j] for f, p in zip(state.factors, patterns, strict=True))
        memory[:] = np.hstack([own.reshape(len(own), -1) for own in entries])
    moments = [Moments(f[..., 0], f[..., 1:] @ f[..., 1:].mT) for f in state.factors]
    n, at = predictor.trials, state.expansion
    slopes = predictor.successes - n * at.by_mean, n * at.by_mean_twice
    by_noise = 2 * n * at.by_variance, 2 * n * at.by_both
    return Inferred(state.by_row, state.by_level, moments, *slopes, *by_noise)


def _start(predictor: Predictor, patterns: list[_Pattern], memory: Array | None) -> list[Array]:
    """With no memory, Böhning's covariance: no bound has a smaller one."""
    factors, end = [], 0
    for term, pattern in zip(predictor.terms, patterns, strict=True):
        entries = np.full((len(predictor.offsets), term.count, len(pattern.i)), np.nan)
        if memory is not None:
            entries = memory[:, end : (end := end + entries[0].size)].reshape(entries.shape)
        factors.append(own := pattern.matrix(entries))
        if (blank := np.isnan(entries).any(axis=(1, 2))).any():
            # Whitening in reverse order gives a lower triangular root of the inverse.
            precision = np.eye(term.d) + term.gram(predictor.trials / 4)[blank]
            root = whiten(precision[..., ::-1, ::-1])[0].mT
            own[blank] = 0
            own[blank, ..., 1 : 1 + term.d] = root[..., ::-1, ::-1]
    return factors


def _images(terms: Sequence[Term], patterns: list[_Pattern], factors: Sequence[Array]) -> Array:
    """(batch, rows, slots)."""
    if len(terms) == 1:
        return terms[0].to_rows(factors[0])
    slots = 1 + sum(term.d for term in terms)
    widened = [np.zeros((*factor.shape[:3], slots)) for factor in factors]
    for wide, pattern, factor in zip(widened, patterns, factors, strict=True):
        wide[..., pattern.slots] = factor
    return spread(terms, widened)


def _evaluate(
    bound: Bound, predictor: Predictor, patterns: list[_Pattern], factors: list[Array]
) -> _State:
    images = _images(predictor.terms, patterns, factors)
    mean, variance = predictor.offsets + images[..., 0], predictor.noise
    for slot in range(1, images.shape[2]):
        variance = variance + images[..., slot] ** 2
    expansion = bound(mean, variance)
    by_row = predictor.successes * mean - predictor.trials * expansion.value
    by_level = [
        np.log(diagonal(f[..., 1:])).sum(axis=-1)
        + (f.shape[2] - np.einsum("bgij,bgij->bg", f, f)) / 2
        for f in factors
    ]
    value = sum((terms.sum(axis=1) for terms in by_level), by_row.sum(axis=1))
    return _State(factors, images, expansion, by_row, by_level, value)


def _newton(
    predictor: Predictor, patterns: list[_Pattern], state: _State
) -> tuple[list[Array], Array]:
    """Each term's step, and roughly what is left to gain after them."""
    terms, (batch, rows, size) = predictor.terms, state.images.shape
    pulls, bends = chain_rule(predictor.successes, predictor.trials, state.images, state.expansion)
    slopes, diagonals, inverses = [], [], []
    for term, (slots, i, j), factor in zip(terms, patterns, state.factors, strict=True):
        values, slot = factor[..., i, j], slots[j]
        entropy = 1 / np.where(j == i + 1, values, np.inf)
        slopes.append((term.to_levels(pulls)[..., i, slot] + entropy - values)[..., None])
        diagonals.append((1 + entropy**2)[..., None])
        pairs = outer(term.loadings, term.loadings).reshape(batch, rows, -1)
        sums = to_levels(term.levels, term.count, pairs, bends.reshape(batch, rows, -1))
        blocks = sums[..., i[:, None] * term.d + i, slot[:, None] * size + slot]
        inverses.append(invert(blocks + diagonals[-1] * np.eye(len(i))))

    def matrices(vectors: Sequence[Array]) -> list[Array]:
        return [p.matrix(vector[..., 0]) for p, vector in zip(patterns, vectors, strict=True)]

    def multiply(vectors: Sequence[Array]) -> list[Array]:
        bent = to_rows(np.arange(rows), _images(terms, patterns, matrices(vectors)), bends)
        return [
            term.to_levels(bent)[..., p.i, p.slots[p.j], None] + own * vector
            for term, p, own, vector in zip(terms, patterns, diagonals, vectors, strict=True)
        ]

    steps = solve(multiply, inverses, slopes)
    gains = np.hstack([(a * b).sum(axis=(2, 3)) for a, b in zip(slopes, steps, strict=True)])
    return matrices(steps), (gains**2).sum(axis=1)
