"""The E-step for a Markov chain of labels: a table of scores becomes marginals, in place.

Shapes: `table` is (batch, k, rows), with the initial distribution already in each sequence's first
row; `log_transitions` is (batch, k, k); sequence s covers rows edges[s] to edges[s + 1], and has
the frequency of its first row. Each pass returns the rows' log normalisers
ln p(x_t | x_<t) (batch, rows) and the expected transition counts (batch, k, k), and leaves
frequency × marginal in the table. Nothing of size rows × k × k is stored.
"""

from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.kernels.categorical import softmax
from emvb.kernels.simd import LANES, helper, kernel, load, splat, spread, store, total

# With every transition at least this likely, the scaled recursion cannot underflow, and a state
# whose emission was rounded to 0 (below e⁻⁵⁰⁰) was not worth two such detours either.
_FLOOR = 1e-100
_TILE = 64


def smooth(
    table: Array, log_transitions: Array, edges: Array, frequencies: Array
) -> tuple[Array, Array]:
    """q(z) = p(z | x), by forward-backward.

    The fast recursion raises rarer transitions to `_FLOOR`. If that changes no row's forecast, its
    answer is exact; if it does, the slower recursion in logs takes over.
    """
    transitions = np.exp(log_transitions)
    raised = transitions < _FLOOR
    scores = table.copy() if raised.any() else table
    normalisers, _, _ = softmax(table, np.zeros(table.shape[:2]), np.ones(table.shape[2]))
    # Large arrays come from NumPy, which asks for huge pages; Numba's cost more to touch than fill.
    scratch = np.empty((2, (np.diff(edges).max() + 1) * table.shape[1] + LANES))
    scales, borrowed = np.ones_like(normalisers), np.zeros(len(table), dtype=bool)
    if raised.any():
        _scaled(table, transitions, edges, frequencies, unraised := scales.copy(), scratch, False)
    floored = np.maximum(transitions, _FLOOR)
    pairs = _scaled(table, floored, edges, frequencies, scales, scratch, True)
    if raised.any():
        borrowed = (unraised < (1 - 1e-13) * scales).any(axis=1)
    normalisers += np.log(scales, out=scales)
    for s in np.flatnonzero(borrowed):
        one = slice(s, s + 1)
        normalisers[one], pairs[one] = _in_logs(
            scores[one], log_transitions[one], edges, frequencies
        )
        table[one], transitions[one] = scores[one], 1.0
    return normalisers, pairs * transitions


@helper
def _combine(rows: Array, start: int, weights: Array, offset: int) -> Any:
    """Σ_i weights[offset + i] rows[i, start : start + LANES]."""
    even = odd = splat(0.0)
    for i in range(0, len(rows), 2):
        even += spread(weights, (offset + i,)) * load(rows, (i, start))
        odd += spread(weights, (offset + i + 1,)) * load(rows, (i + 1, start))
    return even + odd


@helper
def _forward(alphas: Array, emissions: Array, out_of: Array, scales: Array, k: int) -> None:
    """α_t ∝ p(z_t, x_≤t), stored so that it sums to the scale p(x_t | x_<t) of its own row."""
    inverse = 1.0
    for t in range(1, len(scales)):
        mass = splat(0.0)
        for j in range(0, out_of.shape[1], LANES):
            arrival = _combine(out_of, j, alphas, (t - 1) * k)
            joint = arrival * (load(emissions, (t * k + j,)) * inverse)
            store(alphas, (t * k + j,), joint)
            mass += joint
        scales[t] = total(mass)
        inverse = 1 / total(mass)


@helper
def _backward(
    marginals: Array,
    first: int,
    scratch: Array,
    into: Array,
    scales: Array,
    pairs: Array,
    beta: Array,
) -> None:
    """Write α β from column `first` on, and add to the pair counts. `beta[0]` comes in as β_T."""
    (k, width), emissions, alphas, both = pairs.shape, scratch[0], scratch[1], beta.reshape(-1)
    for t in range(len(scales) - 1, -1, -1):
        for j in range(k):
            marginals[j, np.uint64(first + t)] = alphas[np.uint64(t * k + j)] * beta[0, j]
        inverse = 1 / scales[max(t - 1, 0)]
        for j in range(0, width if t else 0, LANES):
            message = load(emissions, (t * k + j,)) * inverse * load(beta, (0, j))
            store(beta, (1, j), message)
            for i in range(k):
                pair = spread(alphas, ((t - 1) * k + i,)) * message
                store(pairs, (i, j), load(pairs, (i, j)) + pair)
        for i in range(0, width, LANES):
            store(beta, (0, i), _combine(into, i, both, width))


@kernel
def _scaled(
    table: Array,
    transitions: Array,
    edges: Array,
    frequencies: Array,
    scales: Array,
    scratch: Array,
    both_ways: bool,
) -> Array:
    """Rabiner's scaled recursion. Fills `scales`, and returns pair counts still to be times A."""
    batch, k, rows = table.shape
    width, even = -(-k // LANES) * LANES, k + k % 2
    pairs, beta = np.zeros((batch, k, width)), np.zeros((2, width))
    into, out_of = np.zeros((even, width)), np.zeros((even, width))
    # Row t's values start at t × k. Lanes past k meet zeros in the padded transition matrix.
    emissions, alphas = scratch[0], scratch[1]
    for s in range(batch):
        for i in range(k):
            for j in range(k):
                out_of[i, j] = into[j, i] = transitions[s, i, j]
        for sequence in range(len(edges) - 1):
            first, last = edges[sequence], edges[sequence + 1]
            for start in range(first, last, _TILE):
                for j in range(k):
                    for t in range(start, min(start + _TILE, last)):
                        emissions[np.uint64((t - first) * k + j)] = table[s, j, np.uint64(t)]
            # What follows the last row and the first α is only ever times zero, but 0 × NaN is NaN.
            store(emissions, ((last - first) * k,), splat(0.0))
            store(alphas, (k,), splat(0.0))
            for j in range(k):
                alphas[j] = emissions[j]
            _forward(alphas, emissions, out_of, scales[s, first:last], k)
            if not both_ways:
                continue
            for j in range(width):
                beta[0, j] = frequencies[first] / scales[s, last - 1] if j < k else 0.0
            _backward(table[s], first, scratch, into, scales[s, first:last], pairs[s], beta)
        for j in range(k):
            for t in range(edges[-1], rows if both_ways else 0):
                table[s, j, t] = 0.0
    return pairs[:, :, :k]


@helper
def _log_sum_exp(left: Array, right: Array) -> float:
    top = -np.inf
    for i in range(len(left)):
        top = max(top, left[i] + right[i])
    mass = 0.0
    for i in range(len(left)):
        gap = left[i] + right[i] - top
        if gap > -50:
            mass += np.exp(gap)
    return top + np.log(mass)


@kernel
def _in_logs(
    table: Array, log_transitions: Array, edges: Array, frequencies: Array
) -> tuple[Array, Array]:
    """The same recursion on logarithms, which no transition matrix can make underflow."""
    batch, k, rows = table.shape
    normalisers, pairs = np.zeros((batch, rows)), np.zeros((batch, k, k))
    alphas, beta, message, zeros = np.empty((rows, k)), np.empty(k), np.empty(k), np.zeros(k)
    for s in range(batch):
        for sequence in range(len(edges) - 1):
            first, last = edges[sequence], edges[sequence + 1]
            for t in range(first, last):
                for j in range(k):
                    arrival = (
                        _log_sum_exp(alphas[t - 1], log_transitions[s, :, j]) if t > first else 0
                    )
                    alphas[t, j] = arrival + table[s, j, t]
                normalisers[s, t] = _log_sum_exp(alphas[t], zeros)
                for j in range(k):
                    alphas[t, j] -= normalisers[s, t]
            beta[:] = 0.0
            for t in range(last - 1, first - 1, -1):
                for j in range(k):
                    message[j] = table[s, j, t] - normalisers[s, t] + beta[j]
                    table[s, j, t] = frequencies[first] * np.exp(alphas[t, j] + beta[j])
                for i in range(k if t > first else 0):
                    beta[i] = _log_sum_exp(log_transitions[s, i], message)
                    for j in range(k):
                        pair = alphas[t - 1, i] + log_transitions[s, i, j] + message[j]
                        pairs[s, i, j] += frequencies[first] * np.exp(pair)
        table[s, :, edges[-1] :] = 0.0
    return normalisers, pairs


@kernel
def decode(
    table: Array, log_transitions: Array, edges: Array, frequencies: Array
) -> tuple[Array, Array]:
    """q(z) = a point mass on the best path, by Viterbi. The normalisers add up to its score."""
    batch, k, rows = table.shape
    normalisers, pairs = np.zeros((batch, rows)), np.zeros((batch, k, k))
    came_from, best, previous = np.zeros((rows, k), np.int32), np.empty(k), np.empty(k)
    for s in range(batch):
        for sequence in range(len(edges) - 1):
            first, last = edges[sequence], edges[sequence + 1]
            state = 0
            for t in range(first, last):
                for j in range(k):
                    best[j] = -np.inf if t > first else 0.0
                for i in range(k if t > first else 0):
                    for j in range(k):
                        arrival = previous[i] + log_transitions[s, i, j]
                        came_from[t, j] = i if arrival > best[j] else came_from[t, j]
                        best[j] = max(best[j], arrival)
                state = 0
                for j in range(k):
                    best[j] += table[s, j, t]
                    table[s, j, t] = 0.0
                    state = j if best[j] > best[state] or np.isnan(best[j]) else state
                normalisers[s, t] = best[state]
                for j in range(k):
                    previous[j] = best[j] - normalisers[s, t]
            for t in range(last - 1, first, -1):
                table[s, state, t] = frequencies[first]
                pairs[s, came_from[t, state], state] += frequencies[first]
                state = came_from[t, state]
            table[s, state, first] = frequencies[first]
        for j in range(k):
            for t in range(edges[-1], rows):
                table[s, j, t] = 0.0
    return normalisers, pairs


@kernel
def walk(initial: Array, transitions: Array, edges: Array, uniforms: Array) -> Array:
    """Simulate the chain from cumulative probabilities, with one uniform number for each row."""
    states = np.empty(len(uniforms), np.int64)
    for sequence in range(len(edges) - 1):
        cumulative = initial
        for t in range(edges[sequence], edges[sequence + 1]):
            state = 0
            while state < len(initial) - 1 and cumulative[state] <= uniforms[t]:
                state += 1
            states[t], cumulative = state, transitions[state]
    return states
