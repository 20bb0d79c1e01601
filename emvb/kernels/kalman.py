"""The E-step for a Gaussian chain: the Kalman filter, and the disturbance smoother.

    x_1 ~ N(m, P),    x_t+1 = A x_t + b + w_t,    y_t = C x_t + c + v_t,
    w_t ~ N(0, Q),    v_t ~ N(0, diag(R))

Cells are taken one at a time (Durbin and Koopman, 2012, section 6.4), so no matrix is inverted or
is larger than k × k, an empty cell is simply skipped, and any variance may be 0.

Covariances do not depend on the cells' values. Once they stop changing they are computed once for
a whole *run* of rows, which lasts until the pattern of empty cells changes or the sequence ends.

`rows` is (rows, d) with NaN for an empty cell. Sequence s covers rows edges[s] to edges[s + 1].
"""

from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.conditioning import bare_kernel, deflate, dot, multiply, observe, settle


class System(NamedTuple):
    """A batch of parameters, each contiguous."""

    initial_mean: Array  # m (batch, k)
    initial_covariance: Array  # P (batch, k, k)
    transition: Array  # A (batch, k, k)
    drift: Array  # b (batch, k)
    state_covariance: Array  # Q (batch, k, k)
    loadings: Array  # C (batch, d, k)
    offsets: Array  # c (batch, d)
    observation_variances: Array  # R (batch, d)


class Path(NamedTuple):
    """What `forward` leaves given the rows before each row, and `backward` makes it given all."""

    states: Array  # (batch, rows, k) the mean of x_t
    errors: Array  # (batch, rows, d) each cell's innovation, and then the mean of v_t
    covariances: Array  # (batch, runs, k, k) of x_t
    firsts: Array  # (batch, rows) whether a run starts here


class Spread(NamedTuple):
    """Covariances under q(x), summed over rows with their weights.

    That of a noise term comes less its prior covariance, R or Q. The difference is what moves the
    variance, and would be lost in the sum when the variance is near 0.
    """

    outputs: Array  # (batch, d, k + 1, k + 1) of (x_t, v_tj), where the cell is seen
    dynamics: Array  # (batch, 2k, 2k) of (x_t, w_t), where a row follows
    start: Array  # (batch, k, k) of x_1, whole


def forward(
    system: System, rows: Array, edges: Array, every_row: bool = False
) -> tuple[Array, Path]:
    """ln p(y_t | y_<t) (batch, rows), and the forecasts. `every_row` makes each row a run."""
    (size, d, k), n = system.loadings.shape, len(rows)
    # Room for a run at every row costs nothing until it is written to.
    states, errors, covariances = map(np.empty, [(size, n, k), (size, n, d), (size, n, k, k)])
    path = Path(states, errors, covariances, np.empty((size, n), dtype=bool))
    normalisers = np.empty((size, n))
    _forward(*system, rows, edges, every_row, *path, normalisers, *_room(d, k))
    return normalisers, path


def backward(system: System, path: Path, edges: Array, weights: Array) -> tuple[Array, Spread]:
    """Smooth the path in place. Returns the mean of w_t (batch, rows, k), and the covariances.

    `weights` has one entry for each sequence.
    """
    size, d, k = system.loadings.shape
    shapes = (size, d, k + 1, k + 1), (size, 2 * k, 2 * k), (size, k, k)
    shocks, spread = np.empty_like(path.states), Spread(*map(np.zeros, shapes))
    matrices = system.transition, system.state_covariance, system.loadings
    _backward(
        *matrices,
        system.observation_variances,
        edges,
        weights,
        *path,
        shocks,
        *spread,
        *_room(d, k),
    )
    return shocks, spread


def _room(d: int, k: int) -> tuple[Array, Array, Array]:
    """Some k × k matrices, the gains of a row's cells, and some rows of k."""
    return np.zeros((8, k, k)), np.zeros((d, k + 1)), np.zeros((2, 1, k))


@bare_kernel
def _forward(
    initial_mean: Array,
    initial_covariance: Array,
    transitions: Array,
    drift: Array,
    state_covariance: Array,
    all_loadings: Array,
    offsets: Array,
    noise: Array,
    rows: Array,
    edges: Array,
    every_row: bool,
    all_states: Array,
    all_errors: Array,
    covariances: Array,
    firsts: Array,
    normalisers: Array,
    square: Array,
    gains: Array,
    vectors: Array,
) -> None:
    size, d, k = all_loadings.shape
    ahead, now, work, mean = square[0], square[1], square[2], vectors[0]
    for m in range(size):
        transition, loadings = transitions[m], all_loadings[m]
        states, errors, run, height = all_states[m], all_errors[m], 0, 0.0
        for s in range(len(edges) - 1):
            settle(ahead, initial_covariance[m])
            for i in range(k):
                states[edges[s], i] = initial_mean[m, i]
            settled = False
            for t in range(edges[s], edges[s + 1]):
                for j in range(d if settled else 0):
                    settled &= np.isnan(rows[t, j]) == np.isnan(rows[t - 1, j])
                firsts[m, t] = not settled
                if not settled:
                    for i in range(k):
                        for c in range(k):
                            covariances[m, run, i, c] = now[i, c] = ahead[i, c]
                    run += 1
                    height = observe(now, loadings, noise[m], rows[t], gains, work)
                    multiply(transition, now, work)
                    for i in range(k):
                        for c in range(i + 1):
                            now[i, c] = dot(work, i, transition, c) + state_covariance[m, i, c]
                    settled = settle(ahead, now) and not every_row

                distance = 0.0
                for i in range(k):
                    mean[0, i] = states[t, i]
                for j in range(d):
                    error = rows[t, j] - offsets[m, j] - dot(loadings, j, mean, 0)
                    errors[t, j] = error
                    if not np.isnan(rows[t, j]):
                        distance += error * error * gains[j, k]
                        for i in range(k):
                            mean[0, i] += gains[j, i] * error
                normalisers[m, t] = height - distance / 2
                for i in range(k if t + 1 < edges[s + 1] else 0):
                    states[t + 1, i] = drift[m, i] + dot(transition, i, mean, 0)


@bare_kernel
def _add_dynamics(
    sums: Array, weight: float, state: Array, carried: Array, noise: Array, curvature: Array
) -> None:
    """Add Cov(x_t, w_t), given V_t, P_t|t Aᵀ, Q and N_t+1."""
    k = len(state)
    for i in range(k):
        for j in range(k):
            sums[i, j] += weight * state[i, j]
        for c in range(k):
            taken = weight * dot(noise, i, curvature, c)
            for j in range(k):
                sums[k + i, k + j] -= taken * noise[j, c]
                sums[j, k + i] = sums[k + i, j] = sums[k + i, j] - taken * carried[j, c]


@bare_kernel
def _unobserve(
    curvature: Array,
    state: Array,
    covariance: Array,
    loadings: Array,
    noise: Array,
    row: Array,
    gains: Array,
    weight: float,
    sums: Array,
    work: Array,
) -> None:
    """Take N and P back through a row's cells, adding each one's Cov(x_t, v_tj).

    Each term carries R as a factor, so it keeps its relative accuracy as R goes to 0.
    """
    k = len(state)
    for j in range(len(row) - 1, -1, -1):
        if np.isnan(row[j]):
            continue
        precision = gains[j, k]
        for i in range(k):
            work[0, i] = dot(curvature, i, gains, j)
            precision += work[0, i] * gains[j, i]
        sums[j, k, k] -= weight * noise[j] ** 2 * precision
        for i in range(k):
            sums[j, i, k] += weight * noise[j] * (dot(covariance, i, work, 0) - gains[j, i])
            sums[j, k, i] = sums[j, i, k]
            for c in range(k):
                sums[j, i, c] += weight * state[i, c]
                covariance[i, c] += gains[j, i] * gains[j, c] / gains[j, k]
        deflate(curvature, loadings, gains, j, gains[j, k], work)


@bare_kernel
def _backward(
    transitions: Array,
    state_covariance: Array,
    all_loadings: Array,
    noise: Array,
    edges: Array,
    weights: Array,
    all_states: Array,
    all_errors: Array,
    covariances: Array,
    firsts: Array,
    shocks: Array,
    outputs: Array,
    dynamics: Array,
    start: Array,
    square: Array,
    gains: Array,
    vectors: Array,
) -> None:
    """r and N are the slope and curvature of ln p(later cells) in the state's forecast."""
    size, d, k = all_loadings.shape
    reverse, filtered, state, carried = square[0], square[1], square[2], square[3]
    later, curvature, covariance, work = square[4], square[5], square[6], square[7]
    slope, slope_later = vectors[0], vectors[1]
    for m in range(size):
        loadings, shock_covariance = all_loadings[m], state_covariance[m]
        states, errors, run = all_states[m], all_errors[m], 0
        for t in range(len(states)):
            run += firsts[m, t]
        for i in range(k):
            for c in range(k):
                reverse[i, c] = transitions[m, c, i]
        for s in range(len(edges) - 2, -1, -1):
            for i in range(k):
                slope_later[0, i] = 0.0
                for c in range(k):
                    later[i, c] = 0.0
            end = edges[s + 1]
            for first in range(edges[s + 1] - 1, edges[s] - 1, -1):
                if not firsts[m, first]:
                    continue
                run -= 1
                settle(filtered, covariances[m, run])
                observe(filtered, loadings, noise[m], errors[first], gains, work)
                multiply(filtered, transitions[m], carried)

                left, settled = end - first, False
                while left:
                    repeats = left if settled else 1
                    weight = weights[s] * repeats
                    multiply(reverse, later, work)
                    multiply(work, reverse, curvature)
                    multiply(filtered, curvature, work)
                    for i in range(k):
                        for c in range(i + 1):
                            state[i, c] = state[c, i] = filtered[i, c] - dot(work, i, filtered, c)
                    if first + left < edges[s + 1]:
                        _add_dynamics(dynamics[m], weight, state, carried, shock_covariance, later)
                    settle(covariance, filtered)
                    _unobserve(
                        curvature, state, covariance, loadings, noise[m], errors[first], gains,
                        weight, outputs[m], work,
                    )  # fmt: skip
                    settled = settle(later, curvature)
                    left -= repeats
                settle(covariances[m, run], state)

                for t in range(end - 1, first - 1, -1):
                    for i in range(k):
                        shocks[m, t, i] = dot(shock_covariance, i, slope_later, 0)
                        slope[0, i] = dot(reverse, i, slope_later, 0)
                    for i in range(k):
                        states[t, i] += dot(filtered, i, slope, 0)
                    for j in range(d - 1, -1, -1):
                        innovation = errors[t, j]
                        if not np.isnan(innovation):
                            pull = innovation * gains[j, k] - dot(slope, 0, gains, j)
                            errors[t, j] = noise[m, j] * pull
                            for i in range(k):
                                states[t, i] += gains[j, i] * innovation
                                slope[0, i] += loadings[j, i] * pull
                    for i in range(k):
                        slope_later[0, i] = slope[0, i]
                end = first
            for i in range(k):
                for c in range(k):
                    start[m, i, c] += weights[s] * state[i, c]
