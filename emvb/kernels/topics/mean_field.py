"""The mean-field E-step of latent Dirichlet allocation.

Document d owns the entries `starts[d]:starts[d + 1]` of `words` and `counts`, and stands for
`copies[d]` documents. `odds` is (batch, vocabulary, k): exp E[ln p(word | topic)], up to a factor
for each word. `alpha` is the concentration of the documents' proportions.
"""

import math
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import LANES, exp, helper, kernel, load, log, splat, spread, store, total

# Stirling's series is good to rounding error from here on.
_SHIFT = 8
_MOST_STEPS = 500
#: A fresh start is due after a drift of so many nats. It is tried roughly, to so many words.
_DRIFT, _TRIAL = 0.2, 0.1


@helper
def _raised(x: Any) -> tuple[Any, Any, Any]:
    """y = x + 8, Γ(y) / Γ(x), and ψ(x) − ln y."""
    rising, slope = x, splat(1.0)
    for i in range(1, _SHIFT):
        slope = slope * (x + i) + rising
        rising = rising * (x + i)
    y = x + _SHIFT
    r = 1 / y
    s = r * r
    tail = 1 / 240 - s * (1 / 132 - s * (691 / 32760 - s * (1 / 12)))
    series = s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s * tail)))
    return y, rising, -0.5 * r - series - slope / rising


@helper
def _dirichlet_terms(uses: Any, alpha: float) -> Any:
    """ln Γ(α + n) − n ψ(α + n), less ½ ln 2π."""
    y, rising, rest = _raised(uses + alpha)
    r, log_y = 1 / y, log(y)
    s = r * r
    tail = 1 / 1680 - s * (1 / 1188 - s * (691 / 360360 - s * (1 / 156)))
    series = r * (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s * tail)))
    return (y - 0.5) * log_y - y + series - log(rising) - uses * (log_y + rest)


@helper
def count_log(counts: Any, mass: Any, ratio: Any) -> Any:
    """counts × ln mass. The vector logarithm does not notice a mass of 0, but their ratio does."""
    return counts * log(mass) + 0 * ratio


@kernel
def _climb(
    table: Array, counts: Array, alpha: float, tol: float, work: Array, live: Array
) -> float:
    """Update q(proportions) = Dirichlet(α + n) and q(words' topics) in turn, for one document.

    `table` (k, words) holds its words' odds. The rows of `work` are n, which is the start and the
    result; e = exp ψ(α + n); and for each word, count / Σ_j e_j odds_j. Most topics soon hold next
    to no words. They leave the list of those that are `live`, and row 3 keeps their part of that
    sum. Returns the part of the bound that depends on n, once a step moves less than `tol` words.
    """
    k, size, moved, steps = len(table), len(counts), np.inf, 0
    alive = k
    while True:
        for j in range(0, k, LANES):
            y, _, rest = _raised(load(work, (0, j)) + alpha)
            store(work, (1, j), y * exp(rest))
        is_last = not moved > tol or steps == _MOST_STEPS
        if is_last or steps == 0:
            alive = k
            for j in range(k):
                live[j] = j
            for t in range(0, size, LANES):
                store(work, (3, t), splat(0.0))
        bound = splat(0.0)
        for t in range(0, size, LANES):
            mass = load(work, (3, t))
            for i in range(alive):
                mass += spread(work, (1, live[i])) * load(table, (live[i], t))
            ratio = load(counts, (t,)) / mass
            store(work, (2, t), ratio)
            if is_last:
                bound += count_log(load(counts, (t,)), mass, ratio)
        if is_last:
            for j in range(0, k, LANES):
                terms = _dirichlet_terms(load(work, (0, j)), alpha)
                bound += terms - _dirichlet_terms(splat(0.0), alpha)
            return total(bound)
        moved, steps, kept = 0.0, steps + 1, 0
        for i in range(alive):
            j, share = live[i], splat(0.0)
            for t in range(0, size, LANES):
                share += load(work, (2, t)) * load(table, (j, t))
            uses = work[1, j] * total(share)
            if k * max(uses, work[0, j]) < tol:
                for t in range(0, size, LANES):
                    idle = load(work, (3, t)) + spread(work, (1, j)) * load(table, (j, t))
                    store(work, (3, t), idle)
            else:
                live[kept] = j
                kept += 1
            moved += abs(uses - work[0, j])
            work[0, j] = uses
        alive = kept


@kernel
def infer(
    odds: Array,
    starts: Array,
    words: Array,
    counts: Array,
    copies: Array,
    alpha: float,
    memory: Array,
    tols: Array,
) -> tuple[Array, Array]:
    """Each document's bound (batch, documents), and expected counts shaped like `odds`.

    `memory` is (batch, documents, k + 1), all 0 at first, and is overwritten. It holds how many of
    a document's words each topic explains, from which the next call climbs. With α < 1 a topic
    that a document has dropped never returns that way. So a document also climbs from equal
    shares, and keeps the better end, whenever its bound has drifted from the one after its last
    such try, which is the last entry. A climb ends once a step moves under `tols` (batch,) words.
    """
    batch, vocabulary, k = odds.shape
    documents, widest = len(copies), k
    for d in range(documents):
        widest = max(widest, starts[d + 1] - starts[d])
    widest += -widest % LANES
    table, weights = np.empty((k, widest)), np.empty(widest)
    works, live = np.zeros((2, 4, widest)), np.empty(k, dtype=np.uint64)
    bounds, expected = np.zeros((batch, documents)), np.empty(odds.shape)
    slopes = np.zeros((vocabulary, k + -k % LANES))
    for s in range(batch):
        for d in range(documents):
            first, size, length = starts[d], starts[d + 1] - starts[d], 0.0
            if size == 0:
                continue
            for t in range(size + -size % LANES):
                row = odds[s, words[first + min(t, size - 1)]]
                weights[t] = counts[first + t] if t < size else 0.0
                length += weights[t]
                for j in range(k):
                    table[np.uint64(j), np.uint64(t)] = row[j]
            known = 0.0
            for j in range(k):
                works[0, 0, j], works[1, 0, j] = memory[s, d, j], length / k
                known += memory[s, d, j]
            bound, best, own = np.nan, 0, weights[:size]
            if known > 0:
                bound = _climb(table, own, alpha, tols[s], works[0], live)
            if not abs(bound - memory[s, d, k]) < _DRIFT:
                other = _climb(table, own, alpha, _TRIAL, works[1], live)
                if other > bound or math.isnan(bound):
                    other = _climb(table, own, alpha, tols[s], works[1], live)
                    if other > bound or math.isnan(bound):
                        bound, best = other, 1
                memory[s, d, k] = bound
            bounds[s, d] = bound + math.lgamma(k * alpha) - math.lgamma(k * alpha + length)
            for j in range(k):
                memory[s, d, j] = works[best, 0, j]
            for t in range(size):
                word, ratio = words[first + t], copies[d] * works[best, 2, t]
                for j in range(0, k, LANES):
                    slope = load(slopes, (word, j)) + ratio * load(works, (best, 1, j))
                    store(slopes, (word, j), slope)
        for word in range(vocabulary):
            for j in range(k):
                expected[s, word, j], slopes[word, j] = odds[s, word, j] * slopes[word, j], 0.0
    return bounds, expected
