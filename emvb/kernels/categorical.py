"""The E-step for independent labels: a table of scores becomes responsibilities, in place.

Shapes: `table` is (batch, k, rows), `log_weights` (batch, k), `frequencies` (rows,).
Each kernel returns the rows' log normalisers (batch, rows), their weighted sum (batch,) and the
expected counts (batch, k), and leaves frequency × responsibility in the table.
"""

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.simd import LANES, exp, helper, if_greater, kernel, load, log, splat, store, total

_TILE = 256
# Up to this many draws are cheaper one by one than by binomial splitting.
_FEW = 8


@kernel
def softmax(table: Array, log_weights: Array, frequencies: Array) -> tuple[Array, Array, Array]:
    """q(z) = p(z | x): the normaliser is ln Σ_j exp(score_j + log weight_j)."""
    batch, k, rows = table.shape
    normalisers = np.empty((batch, rows))
    bounds, counts = np.zeros(batch), np.zeros((batch, k))
    sums = np.empty(_TILE)
    # Short separate loops over a tile let the processor overlap the long exp and log chains.
    for s in range(batch):
        for start in range(0, rows, _TILE):
            stop = min(start + _TILE, rows)
            for t in range(start, stop, LANES):
                top = splat(-np.inf)
                for j in range(k):
                    score = load(table, (s, j, t)) + log_weights[s, j]
                    top = if_greater(top, score, top, score)
                store(normalisers, (s, t), top)
                store(sums, (t - start,), splat(0.0))
            for j in range(k):
                for t in range(start, stop, LANES):
                    score = load(table, (s, j, t)) + log_weights[s, j]
                    odds = exp(score - load(normalisers, (s, t)))
                    store(table, (s, j, t), odds)
                    store(sums, (t - start,), load(sums, (t - start,)) + odds)
            bound = splat(0.0)
            for t in range(start, stop, LANES):
                mass, frequency = load(sums, (t - start,)), load(frequencies, (t,))
                normaliser = load(normalisers, (s, t)) + log(mass)
                store(normalisers, (s, t), normaliser)
                store(sums, (t - start,), frequency / mass)
                bound += frequency * normaliser
            bounds[s] += total(bound)
            for j in range(k):
                count = splat(0.0)
                for t in range(start, stop, LANES):
                    responsibility = load(table, (s, j, t)) * load(sums, (t - start,))
                    store(table, (s, j, t), responsibility)
                    count += responsibility
                counts[s, j] += total(count)
    return normalisers, bounds, counts


@kernel
def hardmax(table: Array, log_weights: Array, frequencies: Array) -> tuple[Array, Array, Array]:
    """q(z) = a point mass on the best label, the first of a tie: the normaliser is its score."""
    batch, k, rows = table.shape
    normalisers = np.empty((batch, rows))
    bounds, counts = np.zeros(batch), np.zeros((batch, k, LANES))
    for s in range(batch):
        bound = splat(0.0)
        for t in range(0, rows, LANES):
            top, best, spoilt = splat(-np.inf), splat(0.0), splat(0.0)
            for j in range(k):
                score = load(table, (s, j, t)) + log_weights[s, j]
                best = if_greater(score, top, j, best)
                top = if_greater(top, score, top, score)
                spoilt += if_greater(np.inf, score, 0.0, np.nan)
            top += spoilt
            frequency = load(frequencies, (t,))
            for j in range(k):
                chosen = if_greater((best - j) * (best - j), 0.0, 0.0, frequency)
                store(table, (s, j, t), chosen)
                store(counts, (s, j, 0), load(counts, (s, j, 0)) + chosen)
            store(normalisers, (s, t), top)
            bound += frequency * top
        bounds[s] = total(bound)
    return normalisers, bounds, counts.sum(axis=2)


@helper
def share_out(draws: int, shares: Array, counts: Array, rng: Rng) -> None:
    """counts ~ Multinomial(draws, shares)."""
    k = len(shares)
    for j in range(k):
        counts[j] = 0
    if draws <= _FEW:
        for _ in range(draws):
            uniform, j = rng.random() - shares[0], 0
            while uniform >= 0 and j < k - 1:
                j += 1
                uniform -= shares[j]
            counts[j] += 1
        return
    for j in range(k):
        rest = 0.0
        for i in range(j + 1, k):
            rest += shares[i]
        counts[j] = rng.binomial(draws, shares[j] / (shares[j] + rest)) if rest > 0 else draws
        draws -= counts[j]


@kernel
def draw(table: Array, frequencies: Array, draws: Array, rng: Rng) -> Array:
    """Turn what `softmax` leaves into the shares of each row's draws, and return the counts."""
    batch, k, rows = table.shape
    counts, shares, drawn = np.zeros((batch, k)), np.empty(k), np.zeros(k, np.int64)
    for s in range(batch):
        for t in range(rows):
            if not (frequencies[t] > 0 and table[s, 0, t] >= 0):
                continue
            for j in range(k):
                shares[j] = table[s, j, t] / frequencies[t]
            share_out(draws[t], shares, drawn, rng)
            for j in range(k):
                table[s, j, t] = frequencies[t] * drawn[j] / draws[t]
                counts[s, j] += table[s, j, t]
    return counts
