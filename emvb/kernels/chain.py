"""The E-step for a Markov chain of labels: a table of scores becomes marginals, in place.

Shapes: `table` is (batch, k, rows), with the initial distribution already in each sequence's first
row; `log_transitions` is (batch, k, k); sequence s covers rows edges[s] to edges[s + 1], and has
the frequency of its first row. Each pass returns the rows' log normalisers
ln p(x_t | x_<t) (batch, rows) and the expected transition counts (batch, k, k), and leaves
frequency × marginal in the table. Nothing of size rows × k × k is stored.
"""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.categorical import softmax
from emvb.kernels.simd import LANES, helper, kernel, load, splat, store, total

# With every transition at least this likely, the scaled recursion cannot underflow, and a state
# whose emission was rounded to 0 (below e⁻⁵⁰⁰) was not worth two such detours either.
_FLOOR = 1e-100


def smooth(
    table: Array, log_transitions: Array, edges: Array, frequencies: Array
) -> tuple[Array, Array]:
    """q(z) = p(z | x), by forward-backward.

    The fast recursion raises rarer transitions to `_FLOOR`. If the data then use none of those, its
    answer is exact; if they do, the slower recursion in logs takes over.
    """
    transitions = np.exp(log_transitions)
    raised = transitions < _FLOOR
    scores = table.copy() if raised.any() else table
    normalisers, _, _ = softmax(table, np.zeros(table.shape[:2]), np.ones(table.shape[2]))
    scales, pairs = _scaled(table, np.maximum(transitions, _FLOOR), edges, frequencies)
    normalisers += np.log(scales)
    for s in np.flatnonzero((pairs * raised).sum(axis=(1, 2)) * _FLOOR > 1e-15):
        one = slice(s, s + 1)
        normalisers[one], pairs[one] = _in_logs(
            scores[one], log_transitions[one], edges, frequencies
        )
        table[one], transitions[one] = scores[one], 1.0
    return normalisers, pairs * transitions


@helper
def _combine(rows: Array, start: int, weights: Array, offset: int) -> object:
    """Σ_i weights[offset + i] rows[i, start : start + LANES]."""
    even = odd = splat(0.0)
    k = len(rows)
    for i in range(0, k - 1, 2):
        even += weights[offset + i] * load(rows, (i, start))
        odd += weights[offset + i + 1] * load(rows, (i + 1, start))
    if k % 2:
        even += weights[offset + k - 1] * load(rows, (k - 1, start))
    return even + odd


@kernel
def _scaled(
    table: Array, transitions: Array, edges: Array, frequencies: Array
) -> tuple[Array, Array]:
    """Rabiner's scaled recursion. Returns the scales, and pair counts still to be times A."""
    batch, k, rows = table.shape
    width = -(-k // LANES) * LANES
    scales, pairs = np.ones((batch, rows)), np.zeros((batch, k, width))
    # Row t's values start at t × k. Lanes past k meet zeros in the padded transition matrix.
    longest = np.diff(edges).max()
    emissions, alphas = np.zeros(longest * k + width), np.zeros(longest * k + width)
    into, out_of = np.zeros((k, width)), np.zeros((k, width))
    beta, message = np.empty(width), np.empty(width)
    for s in range(batch):
        for i in range(k):
            for j in range(k):
                out_of[i, j] = into[j, i] = transitions[s, i, j]
        for sequence in range(len(edges) - 1):
            first, length = edges[sequence], edges[sequence + 1] - edges[sequence]
            frequency = frequencies[first]
            for t in range(length):
                for j in range(k):
                    emissions[t * k + j] = table[s, j, first + t]
            for j in range(k):
                alphas[j] = emissions[j]
            for t in range(1, length):
                mass = splat(0.0)
                for j in range(0, width, LANES):
                    joint = _combine(out_of, j, alphas, (t - 1) * k) * load(emissions, (t * k + j,))
                    store(message, (j,), joint)
                    mass += joint
                scale = scales[s, first + t] = total(mass)
                for j in range(0, width, LANES):
                    store(alphas, (t * k + j,), load(message, (j,)) * (1 / scale))
            for j in range(width):
                beta[j] = frequency if j < k else 0.0
            for t in range(length - 1, -1, -1):
                for j in range(k):
                    table[s, j, first + t] = alphas[t * k + j] * beta[j]
                if t == 0:
                    break
                inverse = 1 / scales[s, first + t]
                for j in range(0, width, LANES):
                    evidence = load(emissions, (t * k + j,)) * inverse * load(beta, (j,))
                    store(message, (j,), evidence)
                    for i in range(k):
                        pair = alphas[(t - 1) * k + i] * evidence
                        store(pairs, (s, i, j), load(pairs, (s, i, j)) + pair)
                for i in range(0, width, LANES):
                    store(beta, (i,), _combine(into, i, message, 0))
        for j in range(k):
            for t in range(edges[-1], rows):
                table[s, j, t] = 0.0
    return scales, pairs[:, :, :k]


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
                    state = j if best[j] > best[state] else state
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
