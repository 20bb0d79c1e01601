"""The E-step for each family of q(x), on one shard.

p(x | y) is Gaussian, with a block-tridiagonal precision Λ. The best q that is independent across
some partition of x has the exact mean, and the entries of Λ within each part as its precision.
So a family is only a mask on Λ, and needs no iteration. Since tr(Λ Cov q) is the size of x,

    F = ln p(y, E x) + ½ ln |2π Cov q|

and by Fischer's inequality F can only fall as more of Λ is masked.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels import kalman, paths
from emvb.kernels.kalman import Spread, System
from emvb.kernels.linalg import diagonal, invert, outer, whiten
from emvb.models.state_space.statistics import Means, Statistics, summarise
from emvb.priors.normal import LOG_TWO_PI
from emvb.protocols import DRAWS

#: For each family, whether q links a state to the next, and its coordinates to each other.
LINKS = {
    "time": (False, True),
    "coordinates": (True, False),
    "mean-field": (False, False),
    DRAWS: (True, True),
}
#: Draws are made this many numbers at a time.
_DRAWN = 2**20

#: Each row's share of F (batch, rows), and what computes the statistics.
type Posterior = tuple[Array, Callable[[], Statistics]]


class Series:
    """Whole sequences.

    Attributes:
        rows: (rows, d), with NaN for an empty cell.
        edges: Where each sequence starts, and where the last one ends.
        weights: The frequency of each sequence.
    """

    def __init__(self, rows: Array, edges: Array, weights: Array) -> None:
        self.rows, self.edges, self.weights = rows, edges, weights

    @cached_property
    def linked(self) -> Array:
        return links(self.edges)

    @cached_property
    def seen(self) -> Array:
        return 1.0 - np.isnan(self.rows)

    @cached_property
    def frequencies(self) -> Array:
        return self.weights.repeat(np.diff(self.edges))


def links(edges: Array) -> Array:
    """(rows,) whether each row has another after it in its sequence."""
    linked = np.ones(edges[-1], dtype=bool)
    linked[edges[1:] - 1] = False
    return linked


def exact(system: System, series: Series) -> Posterior:
    """q(x) = p(x | y). The smoother runs only if the statistics are asked for."""
    normalisers, path = kalman.forward(system, series.rows, series.edges)
    smoothed: list[Statistics] = []

    def statistics() -> Statistics:
        if not smoothed:
            means, spread = _smooth(system, series, path)
            smoothed.append(summarise(system, means, spread, series.edges, series.weights, False))
        return smoothed[0]

    return normalisers, statistics


def _smooth(system: System, series: Series, path: kalman.Path) -> tuple[Means, Spread]:
    shocks, spread = kalman.backward(system, path, series.edges, series.weights)
    return Means(path.states, path.errors, shocks), spread


class _Chain(NamedTuple):
    """q(x) about its mean, as δ_t = G_t δ_t+1 + W_tᵀ ε_t. See `paths.factorise`."""

    roots: Array
    gains: Array
    log_dets: Array

    def covariances(self) -> Array:
        """(batch, rows, k, k) Cov(x_t)."""
        paths.unwind(self.gains, covariances := self.roots.mT @ self.roots, True)
        return covariances


def restricted(system: System, series: Series, family: str) -> Posterior:
    """The best q(x) in one of the factorised families."""
    means, chain = _mode(system, series), _factorise(system, series, family)
    entropy = (means.states.shape[-1] * LOG_TWO_PI - chain.log_dets) / 2

    def statistics() -> Statistics:
        covariances = chain.covariances()
        spread = _spread(system, series, covariances, chain.gains[:, :-1] @ covariances[:, 1:])
        return summarise(system, means, spread, series.edges, series.weights, not LINKS[family][1])

    return _log_joint(system, series, means) + entropy, statistics


def drawn(system: System, series: Series, draws: int, rng: Rng) -> Posterior:
    """Exact draws of x, by sampling backwards. F is the average of ln p(y, x) over them."""
    means, chain = _mode(system, series), _factorise(system, series, DRAWS)
    shift, second = np.zeros_like(means.states), np.zeros_like(chain.gains)
    lagged, shares = np.zeros_like(second[:, 1:]), _log_joint(system, series, means)
    step = max(_DRAWN // shift.size, 1)
    for done in range(0, draws, step):
        noise = rng.standard_normal((*shift.shape, min(step, draws - done)))
        paths.unwind(chain.gains, deviations := chain.roots.mT @ noise, False)
        shares -= np.square(noise).sum(axis=(2, 3)) / (2 * draws)
        shift += deviations.sum(axis=-1) / draws
        second += deviations @ deviations.mT / draws
        lagged += deviations[:, :-1] @ deviations[:, 1:].mT / draws

    def statistics() -> Statistics:
        moved = Means(
            means.states + shift,
            means.errors - shift @ system.loadings.mT,
            means.shocks + np.roll(shift, -1, axis=1) - shift @ system.transition.mT,
        )
        own, next_ = second - outer(shift, shift), lagged - outer(shift[:, :-1], shift[:, 1:])
        spread = _spread(system, series, own, next_)
        return summarise(system, moved, spread, series.edges, series.weights, False)

    return shares, statistics


def row_moments(system: System, series: Series, family: str) -> tuple[Array, Array]:
    """For one θ, the means and variances (rows, k + 2d) of the state and the signal under q, and
    of each row's forecast."""
    _, path = kalman.forward(system, series.rows, series.edges, every_row=True)
    states, covariances, loadings = path.states[0], path.covariances[0], system.loadings[0]
    pairs = outer(loadings, loadings).reshape(len(loadings), -1).T

    def signal() -> tuple[Array, Array]:
        return system.offsets + states @ loadings.T, covariances.reshape(len(states), -1) @ pairs

    forecast, error = signal()
    kalman.backward(system, path, series.edges, series.weights)
    if not all(LINKS.get(family, ())):
        covariances[:] = _factorise(system, series, family).covariances()[0]
    smoothed, spread = signal()
    variances = diagonal(covariances), spread, error + system.observation_variances
    return np.hstack([states, smoothed, forecast]), np.hstack(variances)


def _mode(system: System, series: Series) -> Means:
    return _smooth(system, series, kalman.forward(system, series.rows, series.edges)[1])[0]


def _factorise(system: System, series: Series, family: str) -> _Chain:
    over_time, over_coordinates = LINKS[family]
    size, d, k = system.loadings.shape
    shock, linked = invert(system.state_covariance), series.linked
    coupling = shock @ system.transition
    each = outer(system.loadings / system.observation_variances[..., None], system.loadings)
    blocks = (series.seen @ each.reshape(size, d, -1)).reshape(size, -1, k, k)
    blocks += linked[:, None, None] * (system.transition.mT @ coupling)[:, None]
    blocks[:, 1:] += linked[:-1, None, None] * shock[:, None]
    blocks[:, series.edges[:-1]] += invert(system.initial_covariance)[:, None]
    mask = np.ones((k, k)) if over_coordinates else np.eye(k)
    blocks *= mask
    return _Chain(blocks, *paths.factorise(blocks, coupling * mask, linked & over_time))


def _log_joint(system: System, series: Series, means: Means) -> Array:
    """(batch, rows) ln p(y_t, x_t | x_t−1) along the mean path."""

    def log_normal(residuals: Array, covariance: Array) -> Array:
        factor, log_det = whiten(covariance)
        distance = np.square(residuals @ factor.mT).sum(axis=-1)
        return -(distance + log_det[:, None] + residuals.shape[-1] * LOG_TWO_PI) / 2

    noise, firsts = system.observation_variances[:, None], series.edges[:-1]
    cells = means.errors**2 / noise + np.log(noise) + LOG_TWO_PI
    shares = np.roll(log_normal(means.shocks, system.state_covariance), 1, axis=1)
    starts = means.states[:, firsts] - system.initial_mean[:, None]
    shares[:, firsts] = log_normal(starts, system.initial_covariance)
    return shares - np.where(series.seen, cells, 0).sum(axis=-1) / 2


def _spread(system: System, series: Series, covariances: Array, lagged: Array) -> Spread:
    """From each row's Cov(x_t) and Cov(x_t, x_t+1)."""
    size, d, k = system.loadings.shape

    def total(weights: Array, terms: Array) -> Array:
        return (weights @ terms.reshape(size, -1, k * k)).reshape(size, *weights.shape[:-1], k, k)

    cells = series.seen.T * series.frequencies
    maps = np.concatenate(
        [np.broadcast_to(np.eye(k), (size, d, k, k)), -system.loadings[:, :, None]], 2
    )
    outputs = maps @ total(cells, covariances) @ maps.mT
    outputs[..., k, k] -= cells.sum(axis=1) * system.observation_variances

    steps = (series.frequencies * series.linked)[:-1]
    before, after = total(steps, covariances[:, :-1]), total(steps, covariances[:, 1:])
    across, maps = total(steps, lagged), np.tile(np.eye(2 * k), (size, 1, 1))
    maps[:, k:, :k] = -system.transition
    dynamics = maps @ np.block([[before, across], [across.mT, after]]) @ maps.mT
    dynamics[:, k:, k:] -= steps.sum() * system.state_covariance
    return Spread(outputs, dynamics, total(series.weights, covariances[:, series.edges[:-1]]))
