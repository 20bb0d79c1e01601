"""Starts for a state-space model: guess the states from windows of rows, and regress on them."""

from collections.abc import Collection, Iterator
from itertools import count

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.data.profile import Profile
from emvb.kernels.kalman import System
from emvb.kernels.linalg import diagonal
from emvb.layouts import edges_of
from emvb.models.state_space.chain import noise_of
from emvb.models.state_space.frames import reframe
from emvb.models.state_space.posteriors import links

#: How many times longer than it must be each window is.
_WINDOWS = (1, 4, 2, 8)


def starts(
    data: Data, profile: Profile, guess: System, free: Collection[str], rng: Rng
) -> Iterator[System]:
    """Endless systems, each a batch of one, in the frame that the fixed blocks of `guess` imply."""
    k = guess.drift.shape[1]
    if "loadings" not in free:
        yield from _persistent(guess, rng)
    for system in _subspace(data, profile, k, rng):
        axes = np.linalg.cholesky(guess.state_covariance)
        system = reframe(system, np.linalg.inv(axes), axes)
        shift = np.zeros((1, k))
        if "offsets" not in free:
            scale = np.sqrt(noise_of(profile))
            towards = np.linalg.pinv(system.loadings / scale[:, None])
            shift = np.matvec(towards, (guess.offsets - system.offsets) / scale)
        elif "drift" not in free:
            towards = np.linalg.pinv(np.eye(k) - system.transition)
            shift = np.matvec(towards, system.drift - guess.drift)
        system = reframe(system, np.eye(k), np.eye(k), shift)
        yield system._replace(initial_covariance=guess.initial_covariance)


def _persistent(guess: System, rng: Rng) -> Iterator[System]:
    """Given loadings say what the states are, so only their persistence and noise are guessed."""
    k = guess.drift.shape[1]
    scales = np.sqrt(diagonal(guess.state_covariance[0]))
    for attempt in count():
        wobble = min(attempt, 3) / 3
        mixing = wobble * 0.2 * rng.standard_normal((k, k)) * scales[:, None] / scales
        yield guess._replace(
            transition=((0.9, 0.4, 0.7, -0.4)[attempt % 4] * np.eye(k) + mixing / np.sqrt(k))[None],
            state_covariance=guess.state_covariance * rng.lognormal(-2 * wobble, wobble),
        )


def _subspace(data: Data, profile: Profile, k: int, rng: Rng) -> Iterator[System]:
    """Systems with Q = I that start at 0, each a batch of one.

    Principal components of the recent rows find the strong states. Their canonical correlations
    with the coming rows find the persistent ones (Akaike, 1975; Larimore, 1990). Later starts
    weight the columns at random.
    """
    noise, edges = noise_of(profile), edges_of(data)
    rows = np.column_stack([_filled(column) for column in data.values.T - profile.mean[:, None]])
    rows /= np.sqrt(noise)
    roots = np.sqrt(data.frequencies() / data.n)[:, None]
    leading = _leading(roots * rows, 2 * k + 4)
    first, last = edges[:-1].repeat(np.diff(edges)), edges[1:].repeat(np.diff(edges)) - 1

    def window(series: Array, lags: Array) -> Array:
        index = np.clip(np.arange(len(rows))[:, None] + lags, first[:, None], last[:, None])
        return series[index].reshape(len(rows), -1)

    for attempt in count():
        series = rows @ leading
        if attempt >= 4:
            series = series * rng.lognormal(0, 1.5, series.shape[1])
        lags = np.arange(-(-k // series.shape[1]) * _WINDOWS[attempt // 2 % 4] + attempt % 2)
        past = window(series, -lags)
        if attempt % 2:
            past, future = (_whitened(each, roots) for each in (past, window(series, lags + 1)))
            states = past @ _leading((roots * future).T @ (roots * past), k)
        else:
            states = past @ _leading(roots * past, k)
        states = states / np.maximum(np.linalg.norm(roots * states, axis=0), 1e-100)
        if attempt >= 8 or len(rows) < 4 * k:
            states = states + 0.3 * rng.standard_normal(states.shape)
        system = _regress(rows, states, roots, edges)
        yield system._replace(
            loadings=system.loadings * np.sqrt(noise)[:, None],
            offsets=profile.mean + system.offsets * np.sqrt(noise),
            observation_variances=system.observation_variances * noise,
        )


def _filled(column: Array) -> Array:
    """The column with straight lines across its gaps."""
    seen = np.flatnonzero(~np.isnan(column))
    return (
        np.interp(np.arange(len(column)), seen, column[seen])
        if len(seen)
        else np.zeros(len(column))
    )


def _leading(table: Array, most: int) -> Array:
    """The first right singular vectors, with signs that do not depend on rounding."""
    vectors = np.linalg.eigh(table.T @ table)[1][:, ::-1][:, :most]
    return vectors * np.where(np.cos(np.arange(len(vectors))) @ vectors < 0, -1, 1)


def _whitened(table: Array, roots: Array) -> Array:
    """Uncorrelated columns, of variance 1 except where there was little to begin with."""
    gram = (roots * table).T @ (roots * table)
    ridge = 1e-2 + 1e-12 * np.trace(gram)
    return table @ np.linalg.inv(np.linalg.cholesky(gram + ridge * np.eye(len(gram)))).T


def _regress(rows: Array, states: Array, roots: Array, edges: Array) -> System:
    """Least squares, as if the states were known."""
    k, linked = states.shape[1], links(edges)[:, None]
    regressors = np.column_stack([np.ones(len(states)), states])

    def fit(responses: Array, weights: Array) -> tuple[Array, Array]:
        weighted = weights * regressors
        gram = weighted.T @ weighted + 1e-10 * np.eye(k + 1)
        coefficients = np.linalg.solve(gram, weighted.T @ (weights * responses))
        return coefficients.T[None], weights * (responses - regressors @ coefficients)

    outputs, errors = fit(rows, roots)
    dynamics, shocks = fit(np.roll(states, -1, axis=0), roots * linked)
    covariance = shocks.T @ shocks
    axes = np.linalg.cholesky(covariance + (1e-4 * np.trace(covariance) + 1e-12) * np.eye(k))
    system = System(
        initial_mean=np.average(states[edges[:-1]], 0, roots[edges[:-1], 0] ** 2)[None],
        initial_covariance=np.eye(k)[None],
        transition=dynamics[..., 1:],
        drift=dynamics[..., 0],
        state_covariance=(axes @ axes.T)[None],
        loadings=outputs[..., 1:],
        offsets=outputs[..., 0],
        # States made of the rows flatter them.
        observation_variances=np.square(errors).sum(axis=0)[None] + 0.05,
    )
    return reframe(system, axes[None], np.linalg.inv(axes)[None], system.initial_mean)
