"""Forecasts and likely paths for coupled chains that have too many joint states to list.

The particle filter moves one chain at a time. It tries all k successors of every particle, merges
those in the same joint state, and thins the rest as Fearnhead and Clifford (2003) do, which keeps
each heavy one and copies none. Its estimate of p(x) is unbiased, so that of ln p(x) errs low. With
room for every joint state it is exact.

To weigh a particle before all its chains have moved, the rest are taken for Gaussian noise. With
k I − couplings = Uᵀ U, U lower triangular, and Uᵀ y = fields + 1, a one-hot s has

    fields · s + ½ sᵀ couplings s = −½ ‖y − U s‖² + ½ ‖y‖² + M (k/2 − 1)

and chain m's part of y − U s involves only the chains up to m.
"""

from typing import NamedTuple

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.factorial.potential import Potential, transform
from emvb.kernels.linalg import whiten
from emvb.kernels.simd import helper, kernel

#: A path is traced back through this many rows at a time.
_MEMORY = 1024
#: Successors that trail the best by this many nats are dropped.
_HOPELESS = 40.0


class Filtered(NamedTuple):
    """The rows' log normalisers (batch, rows), and one particle's path as s (batch, M k, rows)."""

    normalisers: Array
    path: Array


def run(potential: Potential, particles: int, rng: Rng) -> Filtered:
    """Filter every sequence with up to so many particles."""
    chains, k = potential.chains, potential.k
    precision = k * np.eye(chains * k) - potential.couplings
    # The Cholesky factor of the reversed matrix, reversed, is Uᵀ.
    inverse = whiten(precision[..., ::-1, ::-1])[0][..., ::-1, ::-1]
    targets = transform(inverse, potential.patterns, potential.fields + 1)
    moves = np.concatenate([potential.log_transitions, potential.log_initial[:, :, None]], axis=2)
    roots = np.ascontiguousarray((inverse @ precision).mT)
    rows, keys = (potential.patterns, potential.edges), rng.integers(2**63, size=chains)
    misfits, path = _filter(targets, roots, moves, *rows, particles, keys, rng)
    hot = (path[:, :, None] == np.arange(k)[:, None]).reshape(targets.shape).astype(float)
    return Filtered(misfits + np.square(targets).sum(axis=1) / 2 + chains * (k / 2 - 1), hot)


@helper
def _thin(weights: Array, count: int, room: int, uniform: float) -> None:
    """Leave at most `room` of the first `count` weights above 0, with the same expectations.

    Those above the c with Σ min(1, weight / c) = room stay. The rest become c or 0.
    """
    threshold, heavy = np.inf, -1
    while True:
        above, below = 0, 0.0
        for i in range(count):
            above += weights[i] >= threshold
            below += 0.0 if weights[i] >= threshold else weights[i]
        if above == heavy or above >= room or not below > 0:
            break
        threshold, heavy = below / (room - above), above
    credit = uniform * threshold
    for i in range(count):
        if weights[i] < threshold:
            credit += weights[i]
            weights[i] = threshold if credit >= threshold else 0.0
            credit -= weights[i]


@helper
def _merge(weights: Array, codes: Array, count: int, slots: Array) -> int:
    """Give the weight of candidates with equal codes to the heaviest, and count those left."""
    for slot in range(len(slots)):
        slots[slot] = -1
    alive, mask = 0, len(slots) - 1
    for c in range(count):
        if not weights[c] > 0:
            continue
        slot = (codes[c] >> 40) & mask
        while slots[slot] >= 0 and codes[slots[slot]] != codes[c]:
            slot = (slot + 1) & mask
        twin = slots[slot]
        if twin < 0:
            slots[slot] = c
            alive += 1
            continue
        heavier, lighter = (c, twin) if weights[c] > weights[twin] else (twin, c)
        weights[heavier] += weights[lighter]
        weights[lighter] = 0.0
        slots[slot] = heavier
    return alive


@helper
def _trace(history: Array, rows: int, particle: int, path: Array, stop: int) -> None:
    """Write a particle's states in the `rows` rows before `stop`."""
    for back in range(1, rows + 1):
        for m in range(len(path)):
            path[m, stop - back] = history[rows - back, particle, m]
        particle = history[rows - back, particle, len(path)]


@kernel
def _filter(
    targets: Array,
    roots: Array,
    moves: Array,
    patterns: Array,
    edges: Array,
    room: int,
    keys: Array,
    rng: Rng,
) -> tuple[Array, Array]:
    """`roots` holds Uᵀ, and `moves` (batch, M, k + 1, k) has the initial distribution as row k.

    A joint state's code is the sum of its states times the chains' random `keys`, modulo 2⁶⁴.
    """
    (batch, chains, _, k), rows = moves.shape, targets.shape[2]
    normalisers, path = np.zeros((batch, rows)), np.zeros((batch, chains, rows), np.int16)
    # A particle is its chains' states, and then which particle of the row before it came from.
    history = np.zeros((min(rows, _MEMORY), room, chains + 1), np.int16)
    states, now = np.zeros((2, room, chains + 1), np.int16), 0
    logs, weights, gaps = np.empty(room), np.empty(room * k), np.empty(k)
    codes, next_codes = np.zeros(room, np.int64), np.zeros(room * k, np.int64)
    slots = np.empty(1 << int(np.ceil(np.log2(2 * room * k))), np.int32)
    for s in range(batch):
        for sequence in range(len(edges) - 1):
            count, logs[0], held, last = 1, 0.0, 0, edges[sequence + 1]
            for m in range(chains):
                states[now, 0, m] = k
            for t in range(edges[sequence], last):
                pattern = patterns[t]
                for p in range(count):
                    states[now, p, chains] = p
                for m in range(chains):
                    own, top = m * k, -np.inf
                    for p in range(count):
                        for i in range(k):
                            gap = targets[s, own + i, t]
                            for n in range(m):
                                entry = np.uint64(n * k + states[now, p, n])
                                gap -= roots[s, pattern, entry, own + i]
                            gaps[i] = gap
                        for j in range(k):
                            score = logs[p] + moves[s, m, states[now, p, m], j]
                            for i in range(k):
                                score -= (gaps[i] - roots[s, pattern, own + j, own + i]) ** 2 / 2
                            weights[p * k + j], top = score, max(top, score)
                            next_codes[p * k + j] = codes[p] + (j - states[now, p, m]) * keys[m]
                    mass = 0.0
                    for c in range(count * k):
                        lost = weights[c] < top - _HOPELESS
                        weights[c] = 0.0 if lost else np.exp(weights[c] - top)
                        mass += weights[c]
                    normalisers[s, t] += top + np.log(mass)
                    if not mass > 0:
                        states[now, 0, m], count = 0, 1
                        continue
                    if _merge(weights, next_codes, count * k, slots) > room:
                        _thin(weights, count * k, room, rng.random())
                    kept = 0
                    for p in range(count):
                        for j in range(k):
                            if weights[p * k + j] > 0 and kept < room:
                                for n in range(chains + 1):
                                    states[1 - now, kept, n] = states[now, p, n]
                                states[1 - now, kept, m] = j
                                codes[kept] = next_codes[p * k + j]
                                logs[kept] = np.log(weights[p * k + j] / mass)
                                kept += 1
                    now, count = 1 - now, kept
                for p in range(count):
                    for n in range(chains + 1):
                        history[held, p, n] = states[now, p, n]
                held += 1
                if held == len(history) or t == last - 1:
                    chosen = 0
                    for p in range(count):
                        chosen = p if logs[p] > logs[chosen] else chosen
                    _trace(history, held, chosen, path[s], t + 1)
                    held = 0
    return normalisers, path
