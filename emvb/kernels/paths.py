"""Recursions along a path of Gaussian states, other than the Kalman filter's.

Sequence s covers rows edges[s] to edges[s + 1].
"""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import invert_cholesky
from emvb.kernels.simd import kernel


@kernel
def add_products(
    states: Array,
    errors: Array,
    shocks: Array,
    origins: Array,
    edges: Array,
    weights: Array,
    outputs: Array,
    dynamics: Array,
    start: Array,
) -> None:
    """Fill in Σ z zᵀ, for z = (1, x_t, v_tj), for (1, x_t, w_t) and for (1, x_1 − origin).

    Args:
        states, errors, shocks: x (batch, rows, k), v (batch, rows, d) with NaN for an empty cell,
            and w (batch, rows, k), which is not read in a sequence's last row.
        origins: (batch, k).
        weights: One for each sequence.
        outputs, dynamics, start: Zeros, (batch, d, k + 2, k + 2), (batch, 2k + 1, 2k + 1) and
            (batch, k + 1, k + 1).
    """
    k, d = states.shape[2], errors.shape[2]
    z, complete = np.ones(2 * k + 1), np.empty((k + 1, k + 1))
    for m in range(len(states)):
        # Rows with no empty cell share the products that do not involve v.
        complete.fill(0.0)
        for s in range(len(weights)):
            weight = weights[s]
            for i in range(k):
                z[1 + i] = states[m, edges[s], i] - origins[m, i]
            for i in range(k + 1):
                for c in range(k + 1):
                    start[m, i, c] += weight * z[i] * z[c]
            for t in range(edges[s], edges[s + 1]):
                for i in range(k):
                    z[1 + i], z[1 + k + i] = states[m, t, i], shocks[m, t, i]
                for i in range(2 * k + 1 if t + 1 < edges[s + 1] else 0):
                    for c in range(i + 1):
                        dynamics[m, i, c] += weight * z[i] * z[c]
                seen = 0
                for j in range(d):
                    error = errors[m, t, j]
                    if not np.isnan(error):
                        seen += 1
                        outputs[m, j, k + 1, k + 1] += weight * error * error
                        for c in range(k + 1):
                            outputs[m, j, k + 1, c] += weight * error * z[c]
                for i in range(k + 1 if seen == d else 0):
                    for c in range(i + 1):
                        complete[i, c] += weight * z[i] * z[c]
                for j in range(d if seen < d else 0):
                    for i in range(0 if np.isnan(errors[m, t, j]) else k + 1):
                        for c in range(i + 1):
                            outputs[m, j, i, c] += weight * z[i] * z[c]
        for j in range(d):
            for i in range(k + 2):
                for c in range(i + 1):
                    outputs[m, j, i, c] += complete[i, c] if i <= k else 0.0
                    outputs[m, j, c, i] = outputs[m, j, i, c]
        for i in range(2 * k + 1):
            for c in range(i):
                dynamics[m, c, i] = dynamics[m, i, c]


@kernel
def factorise(blocks: Array, coupling: Array, linked: Array) -> tuple[Array, Array]:
    """Write a Gaussian with a block-tridiagonal precision as x_t = G_t x_t+1 + W_tᵀ ε_t.

    Args:
        blocks: (batch, rows, k, k) the diagonal blocks, which become the W_t.
        coupling: (batch, k, k) minus the block at (t + 1, t).
        linked: (rows,) whether that block is there.

    Returns:
        The G_t, and each row's share (batch, rows) of the precision's log determinant.
    """
    size, n, k, _ = blocks.shape
    gains, log_dets, half = np.zeros_like(blocks), np.empty((size, n)), np.empty((k, k))
    for m in range(size):
        for t in range(n):
            log_dets[m, t] = invert_cholesky(blocks[m, t], k)
            for i in range(k if linked[t] else 0):
                for j in range(k):
                    half[i, j] = 0.0
                    for c in range(i + 1):
                        half[i, j] += blocks[m, t, i, c] * coupling[m, j, c]
                for j in range(k):
                    for c in range(k):
                        gains[m, t, j, c] += blocks[m, t, i, j] * half[i, c]
                        blocks[m, t + 1, j, c] -= half[i, j] * half[i, c]
    return gains, log_dets


@kernel
def unwind(gains: Array, values: Array, covariances: bool) -> None:
    """From the last row back, X_t += G_t X_t+1 or, for `covariances`, X_t += G_t X_t+1 G_tᵀ."""
    size, n, k, width = values.shape
    carried = np.empty(width)
    for m in range(size):
        for t in range(n - 2, -1, -1):
            for i in range(k):
                carried.fill(0.0)
                for c in range(k):
                    for j in range(width):
                        carried[j] += gains[m, t, i, c] * values[m, t + 1, c, j]
                for j in range(width):
                    if covariances:
                        for c in range(k):
                            values[m, t, i, j] += carried[c] * gains[m, t, j, c]
                    else:
                        values[m, t, i, j] += carried[j]


@kernel
def walk(transition: Array, states: Array, linked: Array) -> None:
    """x_t+1 += A x_t wherever `linked[t]`, in (rows, k) states that come in as their inputs."""
    for t in range(len(states)):
        for i in range(len(transition) if linked[t] else 0):
            for c in range(len(transition)):
                states[t + 1, i] += transition[i, c] * states[t, c]
