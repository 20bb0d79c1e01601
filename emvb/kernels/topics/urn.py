"""E-steps of latent Dirichlet allocation with the proportions integrated out.

A document's topics are then draws from a Pólya urn: after i words, of which n_j came from topic
j, the next comes from j with probability (α + n_j) / (k α + i). Document d owns the entries
`starts[d]:starts[d + 1]` of `tokens`, one for each word said. The other arguments and the first two
results are those of `mean_field`. The third is (2, batch, documents, k): E n and E n² at the
end of each document.
"""

from functools import lru_cache
from math import comb, lgamma
from typing import Any

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.simd import (
    LANES,
    helper,
    if_greater,
    kernel,
    load,
    log,
    splat,
    spread,
    store,
    total,
)

# Less probable states are dropped, which keeps denormals out and the backward pass finite.
_NEGLIGIBLE = 1e-200
_BURN_IN = 20


@lru_cache(maxsize=2)
def count_vectors(k: int, longest: int) -> tuple[Array, Array, Array]:
    """Number the ways to share up to `longest` words among k topics.

    A state is the first k − 1 counts. In the combinatorial number system, those that i words can
    reach come first, so one table serves every step.

    Returns:
        sizes: (longest + 1,) how many states i words can reach.
        counts: (states, k), of which the last column is short by the number of words so far.
        successors: (states, k) the state after one more word from each topic.
    """
    ranks = np.array([[comb(s + m, m + 1) for s in range(longest + 2)] for m in range(k - 1)])
    sums = np.zeros((1, 0), dtype=np.int32)
    for m in range(k - 1):
        # The running sums that end in s extend the first C(s + m, m) of the shorter ones.
        reach = [comb(s + m, m) for s in range(longest + 1)]
        last = np.repeat(np.arange(longest + 1, dtype=np.int32), reach)
        sums = np.column_stack([np.concatenate([sums[:size] for size in reach]), last])
    successors = np.empty((len(sums), k), dtype=np.int32)
    successors[:, -1] = np.arange(len(sums))
    for m in reversed(range(k - 1)):
        successors[:, m] = successors[:, m + 1] + np.diff(ranks[m])[sums[:, m]]
    sizes = np.array([comb(i + k - 1, k - 1) for i in range(longest + 1)])
    return sizes, np.diff(sums, prepend=0, append=0).astype(np.int32), successors


@kernel
def count_recursion(
    odds: Array,
    starts: Array,
    tokens: Array,
    copies: Array,
    alpha: float,
    states: tuple[Array, Array, Array],
) -> tuple[Array, Array, Array]:
    """Forward-backward over `count_vectors`: 2 k C(length + k, k) steps for a document.

    The order of the tokens changes nothing but the scaling, for which every stretch of them
    should resemble the whole document.
    """
    sizes, counts, successors = states
    batch, _, k = odds.shape
    offsets = np.zeros(len(sizes) + 1, dtype=np.int64)
    for i in range(len(sizes)):
        offsets[i + 1] = offsets[i] + sizes[i]
    forward, backward = np.empty(offsets[-1]), np.empty((2, sizes[-1]))
    scales, base, shares = np.empty(len(sizes)), np.full(k, alpha), np.empty(k)
    bounds, expected = np.zeros((batch, len(copies))), np.zeros(odds.shape)
    moments = np.zeros((2, batch, len(copies), k))
    for s in range(batch):
        for d in range(len(copies)):
            length = starts[d + 1] - starts[d]
            forward[0] = 1.0
            for i in range(length):
                word, here, after = tokens[starts[d] + i], offsets[i], offsets[i + 1]
                base[k - 1], mass = alpha + i, 0.0
                for state in range(sizes[i + 1]):
                    forward[after + state] = 0.0
                for j in range(k):
                    for state in range(sizes[i]):
                        flow = forward[here + state] * (base[j] + counts[state, j])
                        forward[after + successors[state, j]] += flow * odds[s, word, j]
                for state in range(sizes[i + 1]):
                    mass += forward[after + state]
                scales[i] = 1 / mass
                for state in range(sizes[i + 1]):
                    value = forward[after + state] * scales[i]
                    forward[after + state] = 0.0 if value < _NEGLIGIBLE else value
                bounds[s, d] += np.log(mass / (k * alpha + i))
            for state in range(sizes[length]):
                backward[length % 2, state] = 1.0
                for j in range(k):
                    uses = counts[state, j] + (j == k - 1) * length
                    moments[0, s, d, j] += forward[offsets[length] + state] * uses
                    moments[1, s, d, j] += forward[offsets[length] + state] * uses * uses
            for i in range(length - 1, -1, -1):
                word, now = tokens[starts[d] + i], i % 2
                base[k - 1] = alpha + i
                for j in range(k):
                    shares[j] = 0.0
                for state in range(sizes[i]):
                    ahead, past = 0.0, forward[offsets[i] + state] * scales[i]
                    if past != 0:
                        for j in range(k):
                            flow = (base[j] + counts[state, j]) * odds[s, word, j]
                            flow *= backward[1 - now, successors[state, j]]
                            shares[j] += past * flow
                            ahead += flow
                    backward[now, state] = ahead * scales[i]
                for j in range(k):
                    expected[s, word, j] += copies[d] * shares[j]
    return bounds, expected, moments


@helper
def _redraw(labels: Any, uniforms: Any, odds: Array, word: int, alpha: float, work: Array) -> Any:
    """A word's new topic in each lane, and its odds. `work[0]` (k, lanes) counts the topics'
    words, and `work[1]` is left with the probabilities of the draw."""
    k, mass, reached = odds.shape[1], splat(0.0), if_greater(labels, 0.5, 1.0, 0.0)
    for j in range(k):
        passed = if_greater(labels, j + 1.5, 1.0, 0.0)
        others, reached = load(work, (0, j, 0)) - (reached - passed), passed
        weight = (others + alpha) * spread(odds, (word, j))
        store(work, (0, j, 0), others)
        store(work, (1, j, 0), weight)
        mass += weight
    labels, chosen, reached, inverse = splat(0.0), splat(0.0), splat(1.0), 1 / mass
    for j in range(k):
        chance = load(work, (1, j, 0)) * inverse
        uniforms -= chance
        passed = if_greater(0.0, uniforms, 0.0, j < k - 1)
        store(work, (0, j, 0), load(work, (0, j, 0)) + (reached - passed))
        store(work, (1, j, 0), chance)
        chosen += (reached - passed) * spread(odds, (word, j))
        labels, reached = labels + reached, passed
    return labels, chosen


@kernel
def gibbs(
    odds: Array,
    starts: Array,
    tokens: Array,
    copies: Array,
    alpha: float,
    labels: Array,
    sweeps: int,
    rng: Rng,
) -> tuple[Array, Array, Array]:
    """Redraw each word's topic given the others, and average the probabilities over `sweeps`.

    `labels` (batch, tokens) holds the chains: topics counted from 1, or 0 before the first draw.
    Each chain branches into one for each lane, of which the first is kept. The branches' uniform
    numbers lie evenly apart, so that their errors tend to cancel. In place of a bound stands the
    mean of ln p(words, topics), with `odds` for probabilities.
    """
    batch, _, k = odds.shape
    totals, expected = np.zeros((batch, len(copies))), np.zeros(odds.shape)
    moments, longest = np.zeros((2, batch, len(copies), k)), 0
    for d in range(len(copies)):
        longest = max(longest, starts[d + 1] - starts[d])
    rising, offsets = np.zeros(longest + 1), np.zeros(LANES)
    for n in range(longest):
        rising[n + 1] = lgamma(alpha + n + 1) - lgamma(alpha)
    for lane in range(LANES):
        offsets[lane] = lane / LANES
    branches, work = np.zeros((longest, LANES)), np.zeros((2, k, LANES))
    share = 1 / (sweeps * LANES)
    for s in range(batch):
        own = odds[s]
        for d in range(len(copies)):
            first, length, joint = starts[d], starts[d + 1] - starts[d], 0.0
            if length == 0:
                continue
            for j in range(k):
                store(work, (0, j, 0), splat(0.0))
            for t in range(length):
                store(branches, (t, 0), splat(labels[s, first + t]))
                if labels[s, first + t] > 0:
                    at = 0, int(labels[s, first + t]) - 1, 0
                    store(work, at, load(work, at) + 1)
            for sweep in range(0 if labels[s, first] > 0 else -_BURN_IN, sweeps):
                logs, weight = splat(0.0), copies[d] * share * (sweep >= 0)
                for t in range(length):
                    word, uniforms = tokens[first + t], load(offsets, (0,)) + rng.random()
                    uniforms = if_greater(1.0, uniforms, uniforms, uniforms - 1)
                    new, chosen = _redraw(load(branches, (t, 0)), uniforms, own, word, alpha, work)
                    store(branches, (t, 0), new)
                    logs += log(chosen) + 0 * load(work, (1, 0, 0))
                    for j in range(k):
                        expected[s, np.uint64(word), j] += weight * total(load(work, (1, j, 0)))
                if sweep < 0:
                    continue
                joint += total(logs)
                for j in range(k):
                    uses = load(work, (0, j, 0))
                    moments[0, s, d, j] += share * total(uses)
                    moments[1, s, d, j] += share * total(uses * uses)
                    for lane in range(LANES):
                        joint += rising[int(work[0, j, lane])]
            for t in range(length):
                labels[s, first + t] = branches[t, 0]
            totals[s, d] = share * joint + lgamma(k * alpha) - lgamma(k * alpha + length)
    return totals, expected, moments
