"""Backwards: the moments of the states and of both noises, given all the rows."""

from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.kalman.conditioning import deflate, dot, multiply, observe, room, settle
from emvb.kernels.kalman.filtering import Path, System
from emvb.kernels.simd import kernel


class Spread(NamedTuple):
    """Covariances under q(x), summed over rows with their weights.

    That of a noise term comes less its prior covariance, R or Q. The difference is what moves the
    variance, and would be lost in the sum when the variance is near 0.
    """

    outputs: Array  # (batch, d, k + 1, k + 1) of (x_t, v_tj), where the cell is seen
    dynamics: Array  # (batch, 2k, 2k) of (x_t, w_t), where a row follows
    start: Array  # (batch, k, k) of x_1, whole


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
        *room(d, k),
    )
    return shocks, spread


@kernel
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


@kernel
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


@kernel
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
