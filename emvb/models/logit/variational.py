"""The best q(u) = Π levels N(m, C Cᵀ) under one of the `softplus` bounds A(μ, v).

    F = Σ rows [y μ − n A(μ, v)] − Σ levels KL(q ‖ N(0, I))

A row with loadings a has μ = offset + Σ a · m and v = noise + Σ |Cᵀ a|². F is concave in all the
means and triangular factors together, so Newton's method finds its maximum from anywhere.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import diagonal, whiten
from emvb.kernels.softplus import Bound, Expansion
from emvb.models.logit.predictor import Effects, Predictor, System, Term
from emvb.priors import Moments

#: A step that promises fewer nats than this is the last. It leaves about the square of them.
_LAST_STEP = 1e-6
_MOST_STEPS, _HALVINGS = 100, 30


class _State(NamedTuple):
    """For each term, [m | C] as (batch, count, d, 1 + d) and its image on the rows; and F there."""

    factors: list[Array]
    images: list[Array]
    expansion: Expansion
    by_row: Array
    by_level: list[Array]
    value: Array


@cache
def _entries(d: int) -> tuple[Array, ...]:
    """The indices of the entries of [m | C] that are not 0."""
    return np.tril_indices(d, 1, d + 1)


def memory_size(count: int, d: int) -> int:
    """How many numbers describe q for one term."""
    return count * d * (d + 1)


def maximise(bound: Bound, predictor: Predictor, memory: Array | None = None) -> Effects:
    """Start from the q in `memory` (batch, size), if it holds one, and leave the new q there."""
    state = _evaluate(bound, predictor, _start(predictor, memory))
    for _ in range(_MOST_STEPS):
        steps, promised = _newton(predictor, state)
        length = np.ones((len(promised), 1, 1, 1))
        for _ in range(_HALVINGS):
            moved = [now + length * step for now, step in zip(state.factors, steps, strict=True)]
            trial = _evaluate(bound, predictor, moved)
            if not (fell := ~(trial.value >= state.value) & (promised > _LAST_STEP)).any():
                break
            length[fell] /= 2
        state, gain = trial, trial.value - state.value
        if not ((promised > _LAST_STEP) & (gain > 0)).any():
            break
    if memory is not None:
        memory[:] = np.concatenate([each.reshape(len(each), -1) for each in state.factors], axis=1)
    moments = [Moments(f[..., 0], f[..., 1:] @ f[..., 1:].mT) for f in state.factors]
    n, at = predictor.trials, state.expansion
    residuals = predictor.successes - n * at.by_mean
    return Effects(
        state.by_row,
        state.by_level,
        moments,
        residuals,
        n * at.by_mean_twice,
        2 * n * at.by_variance,
    )


def _start(predictor: Predictor, memory: Array | None) -> list[Array]:
    """With no memory, Böhning's covariance: no bound has a smaller one."""
    factors, end = [], 0
    for term in predictor.terms:
        own = np.full((len(predictor.offsets), term.count, term.d, 1 + term.d), np.nan)
        if memory is not None:
            own = memory[:, end : (end := end + own[0].size)].reshape(own.shape)
        if np.isnan(own).any():
            # Whitening in reverse order gives a lower triangular root of the inverse.
            root = whiten(term.precision(predictor.trials / 4)[..., ::-1, ::-1])[0].mT
            cold = np.concatenate([np.zeros_like(root[..., :1]), root[..., ::-1, ::-1]], axis=-1)
            own = np.where(np.isnan(own).any(axis=(1, 2, 3), keepdims=True), cold, own)
        factors.append(own)
    return factors


def _evaluate(bound: Bound, predictor: Predictor, factors: list[Array]) -> _State:
    images = list(map(Term.to_rows, predictor.terms, factors))
    mean, variance = predictor.offsets, predictor.noise
    for image in images:
        mean = mean + image[..., 0]
        variance = variance + np.einsum("bri,bri->br", image[..., 1:], image[..., 1:])
    expansion = bound(mean, variance)
    by_row = predictor.successes * mean - predictor.trials * expansion.value
    by_level = [
        np.log(diagonal(f[..., 1:])).sum(axis=-1)
        + (f.shape[2] - np.einsum("bgij,bgij->bg", f, f)) / 2
        for f in factors
    ]
    value = sum(terms.sum(axis=1) for terms in (by_row, *by_level))
    return _State(factors, images, expansion, by_row, by_level, value)


def _newton(predictor: Predictor, state: _State) -> tuple[list[Array], Array]:
    """Each term's step, and twice the rise in F that they promise.

    The μ and the v of all the rows are stacked, so that the chain rule is one sparse product.
    """
    n, at = predictor.trials, state.expansion
    pulls = np.concatenate([predictor.successes - n * at.by_mean, -n * at.by_variance], axis=1)
    twice, both, by_variance_twice = ((n * each)[..., None] for each in at[3:])
    left, right, own, slopes = [], [], [], []
    for term, factor, image in zip(predictor.terms, state.factors, state.images, strict=True):
        i, j = _entries(term.d)
        loadings, values = term.loadings[..., i], factor[..., i, j]
        of_mean, of_variance = loadings * (j == 0), loadings * image[..., j] * (2.0 * (j > 0))
        bent = [
            twice * of_mean + both * of_variance,
            both * of_mean + by_variance_twice * of_variance,
        ]
        stacked = Term(np.tile(term.levels, 2), term.count, np.hstack([of_mean, of_variance]))
        left.append(stacked)
        right.append(stacked._replace(loadings=np.hstack(bent)))

        entropy = np.where(j == i + 1, 1 / values, 0)
        slopes.append(stacked.to_levels(pulls[..., None]) + (entropy - values)[..., None])
        # v is a quadratic in each column of C.
        precision = term.precision(2 * n * at.by_variance)[..., i[:, None], i]
        extra = np.eye(len(i)) * ((j == 0) + entropy**2)[..., None]
        own.append(precision * ((j[:, None] == j) & (j > 0)) + extra)

    steps, promised = [], np.zeros(len(pulls))
    solutions = System(left, right, own).solve(slopes)
    for factor, slope, solution in zip(state.factors, slopes, solutions, strict=True):
        steps.append(np.zeros_like(factor))
        steps[-1][..., *_entries(factor.shape[2])] = solution[..., 0]
        promised += (slope * solution).sum(axis=(1, 2, 3))
    return steps, promised
