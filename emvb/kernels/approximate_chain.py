"""Approximate E-steps for a Markov chain of labels: draws, and a q that factorises over time.

Shapes and results are those of `kernels.chain`: a table of scores (batch, k, rows) becomes
frequency × marginal in place, and each pass returns a term for each row and the transition counts.
"""

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.categorical import share_out
from emvb.kernels.chain import decode, smooth
from emvb.kernels.simd import helper, kernel

# A scaled forecast below this may have lost terms to underflow, and is redone in logs.
_SAFE = 1e-250
# Log probabilities below this stand for ln 0.
_RULED_OUT = -1e50
# A row that moves less than this changes its neighbours' best bound by about its square.
_SETTLED = 1e-6


@helper
def _normalise(logs: Array, shares: Array) -> float:
    """Write the softmax of `logs` to `shares`, and return ln Σ exp."""
    top = logs[0]
    for j in range(1, len(logs)):
        top = max(top, logs[j])
    mass = 0.0
    for j in range(len(logs)):
        shares[j] = 1.0 if logs[j] == top else np.exp(logs[j] - top)
        mass += shares[j]
    for j in range(len(logs)):
        shares[j] /= mass
    return top + np.log(mass)


@kernel
def draw(
    table: Array, log_transitions: Array, edges: Array, frequencies: Array, paths: Array, rng: Rng
) -> tuple[Array, Array]:
    """q(z) = draws from p(z | x), by forward filtering and backward sampling.

    Sequence i gets `paths[i]` of them. Only the number of paths in each state matters, so they go
    backwards together as multinomial counts, at a cost that does not grow with their number.
    The rows' terms are the exact log normalisers.
    """
    batch, k, rows = table.shape
    normalisers, pairs = np.zeros((batch, rows)), np.zeros((batch, k, k))
    # On the way forward, the table's scores give way to the logarithms of `alphas`.
    transitions, alphas = np.empty((k, k)), np.empty((rows, k))
    logs, shares, terms = np.empty(k), np.empty(k), np.empty(k)
    here, before, counts = np.zeros(k, np.int64), np.zeros(k, np.int64), np.zeros(k, np.int64)
    for s in range(batch):
        for i in range(k):
            for j in range(k):
                transitions[i, j] = np.exp(log_transitions[s, i, j])
        for sequence in range(len(edges) - 1):
            first, last = edges[sequence], edges[sequence + 1]
            for t in range(first, last):
                for j in range(k):
                    arrival = 0.0 if t > first else 1.0
                    for i in range(k if t > first else 0):
                        arrival += alphas[t - 1, i] * transitions[i, j]
                    for i in range(k if arrival < _SAFE else 0):
                        terms[i] = table[s, i, t - 1] + log_transitions[s, i, j]
                    forecast = _normalise(terms, shares) if arrival < _SAFE else np.log(arrival)
                    logs[j] = table[s, j, t] + forecast
                normalisers[s, t] = _normalise(logs, shares)
                for j in range(k):
                    alphas[t, j], table[s, j, t] = shares[j], logs[j] - normalisers[s, t]
            weight = frequencies[first] / paths[sequence] if np.isfinite(shares[0]) else np.nan
            share_out(paths[sequence], shares, here, rng)
            for t in range(last - 1, first - 1, -1):
                for j in range(k):
                    table[s, j, t], before[j] = weight * here[j], 0
                for j in range(k if t > first else 0):
                    if not here[j]:
                        continue
                    arrival = 0.0
                    for i in range(k):
                        arrival += alphas[t - 1, i] * transitions[i, j]
                    for i in range(k):
                        shares[i] = alphas[t - 1, i] * transitions[i, j] / arrival
                        terms[i] = table[s, i, t - 1] + log_transitions[s, i, j]
                    if arrival < _SAFE:
                        _normalise(terms, shares)
                    share_out(here[j], shares, counts, rng)
                    for i in range(k):
                        before[i] += counts[i]
                        pairs[s, i, j] += weight * counts[i]
                for j in range(k):
                    here[j] = before[j]
        for j in range(k):
            for t in range(edges[-1], rows):
                table[s, j, t] = 0.0
    return normalisers, pairs


def factorise(
    table: Array,
    log_transitions: Array,
    edges: Array,
    frequencies: Array,
    marginals: Array,
    sweeps: int,
    afresh: bool = False,
) -> tuple[Array, Array]:
    """q(z) = Π_t q_t(z_t), by coordinate ascent from `marginals`, which are updated in place.

        ln q_t(j) = score_t(j) + Σ_i q_t−1(i) ln A_ij + Σ_i q_t+1(i) ln A_ji + constant

    That has many local optima, since it cannot change a run of rows at once. So it also starts from
    the best path and from the exact marginals, and keeps the best of the three: always if `afresh`,
    and otherwise where `marginals` are NaN or impossible. The rows' terms add up to the bound.
    """
    # An M-step rounds counts below 1e-16 to a probability of 0, so q must let go of them too.
    for s in np.flatnonzero((log_transitions < _RULED_OUT).any(axis=(1, 2))):
        marginals[s][marginals[s] < 1e-7] = 0.0
    terms, pairs = _ascend(table, log_transitions, edges, frequencies, marginals, sweeps)
    again = np.flatnonzero(~(terms > _RULED_OUT).all(axis=1) | afresh)
    for solve in (decode, smooth) if len(again) else ():
        chain = log_transitions[again], edges
        solve(q := table[again], *chain, np.ones_like(frequencies))
        own, counts = _ascend(table[again], *chain, frequencies, q, sweeps)
        better = ~(own @ frequencies <= terms[again] @ frequencies)
        to = again[better]
        terms[to], pairs[to], marginals[to] = own[better], counts[better], q[better]
    np.multiply(marginals, frequencies, out=table)
    return terms, pairs


@kernel
def _ascend(
    table: Array,
    log_transitions: Array,
    edges: Array,
    frequencies: Array,
    marginals: Array,
    sweeps: int,
) -> tuple[Array, Array]:
    """Sweep to and fro, visiting only the rows beside one that has just moved.

    Those lie on two stacks, one for this sweep and one for the way back, so the rest cost nothing.
    """
    batch, k, rows = table.shape
    terms, pairs = np.zeros((batch, rows)), np.zeros((batch, k, k))
    logs, shares = np.empty(k), np.empty(k)
    stacks = np.empty((2, rows), np.int64)
    for s in range(batch):
        if np.isnan(marginals[s, 0, 0]):
            terms[s, 0] = np.nan
            continue
        for sequence in range(len(edges) - 1):
            first, last = edges[sequence], edges[sequence + 1]
            ahead = last - first
            for place in range(ahead):
                stacks[0, place] = last - 1 - place
            for sweep in range(sweeps):
                way, step, behind = sweep % 2, 1 - 2 * (sweep % 2), 0
                while ahead:
                    ahead -= 1
                    t = stacks[way, ahead]
                    for j in range(k):
                        score = table[s, j, t]
                        for i in range(k if t > first else 0):
                            score += marginals[s, i, t - 1] * log_transitions[s, i, j]
                        for i in range(k if t < last - 1 else 0):
                            score += marginals[s, i, t + 1] * log_transitions[s, j, i]
                        logs[j] = score
                    _normalise(logs, shares)
                    change = 0.0
                    for j in range(k):
                        change += abs(shares[j] - marginals[s, j, t])
                        marginals[s, j, t] = shares[j]
                    if not change > _SETTLED:
                        continue
                    if first <= t - step < last:
                        stacks[1 - way, behind] = t - step
                        behind += 1
                    is_next = ahead > 0 and stacks[way, ahead - 1] == t + step
                    if first <= t + step < last and not is_next:
                        stacks[way, ahead] = t + step
                        ahead += 1
                if not behind:
                    break
                ahead = behind
            for t in range(first, last):
                for j in range(k):
                    share = marginals[s, j, t]
                    if share != 0:
                        terms[s, t] += share * (table[s, j, t] - np.log(share))
                    for i in range(k if t > first else 0):
                        pair = marginals[s, i, t - 1] * share
                        terms[s, t] += pair * log_transitions[s, i, j]
                        pairs[s, i, j] += frequencies[first] * pair
    return terms, pairs
