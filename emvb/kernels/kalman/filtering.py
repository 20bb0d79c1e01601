"""Forwards: the forecast of each state, and the density of each row, given the rows before it."""

from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.kalman.conditioning import dot, multiply, observe, room, settle
from emvb.kernels.simd import kernel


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


def forward(
    system: System, rows: Array, edges: Array, every_row: bool = False
) -> tuple[Array, Path]:
    """ln p(y_t | y_<t) (batch, rows), and the forecasts. `every_row` makes each row a run."""
    (size, d, k), n = system.loadings.shape, len(rows)
    # Room for a run at every row costs nothing until it is written to.
    states, errors, covariances = map(np.empty, [(size, n, k), (size, n, d), (size, n, k, k)])
    path = Path(states, errors, covariances, np.empty((size, n), dtype=bool))
    normalisers = np.empty((size, n))
    _forward(*system, rows, edges, every_row, *path, normalisers, *room(d, k))
    return normalisers, path


@kernel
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
