"""Filtering and smoothing over all k^M joint states, moving one chain at a time.

A joint state is a (head, tail) pair, stored at head × width + tail. The tail is the last few chains
merged into one, so that it fills whole lanes; the head is the others. The smoother needs only the
filtered α: γ_t−1 = α_t−1 × A (γ_t / Aᵀ α_t−1).

Each recursion comes in a scaled form, and in a much slower one on logarithms.
"""

from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import (
    LANES,
    exp,
    helper,
    if_greater,
    kernel,
    load,
    splat,
    spread,
    store,
    total,
)


class Scores(NamedTuple):
    """Row t scores a joint state head[t] + tail[t] + joint[patterns[t]].

    The shapes are (batch, rows, heads), (batch, rows, width) and (batch, patterns, heads × width).
    The same three arrays hold the slopes of ln p(x) in these scores, which are marginals.
    """

    head: Array
    tail: Array
    joint: Array


class Moves(NamedTuple):
    """Transition matrices, or counts: (batch, head chains, k, k) and (batch, tails, width)."""

    head: Array
    tail: Array


class Stretch(NamedTuple):
    """Consecutive rows: their patterns, and whether each opens or closes a sequence."""

    patterns: Array
    opens: Array
    closes: Array
    frequencies: Array


@helper
def _move_chain(work: Array, source: int, target: int, matrices: Array, m: int, step: int) -> None:
    """work[target] = work[source] with chain m, whose states lie `step` apart, moved on."""
    k = matrices.shape[1]
    for block in range(0, work.shape[1], k * step):
        for j in range(k):
            for at in range(block, block + step, LANES):
                arrival = spread(matrices, (m, 0, j)) * load(work, (source, at))
                arrival += spread(matrices, (m, 1, j)) * load(work, (source, at + step))
                for i in range(2, k):
                    arrival += spread(matrices, (m, i, j)) * load(work, (source, at + i * step))
                store(work, (target, at + j * step), arrival)


@helper
def _move_tail(work: Array, source: int, target: int, matrix: Array) -> None:
    tails, width = matrix.shape
    for block in range(0, work.shape[1], width):
        for j in range(0, width, LANES):
            arrival = splat(0.0)
            for i in range(tails):
                arrival += spread(work, (source, block + i)) * load(matrix, (i, j))
            store(work, (target, block + j), arrival)


@kernel
def forward(scores: Scores, moves: Moves, rows: Stretch, floor: float, alphas: Array) -> Array:
    """Fill alphas[:, 1:] from alphas[:, 0], and return the log normalisers (batch, rows).

    Every joint state's forecast is raised by `floor`.
    """
    head, tail, joint = scores
    (batch, length, heads), width, size = head.shape, tail.shape[2], joint.shape[2]
    normalisers, work, tops = np.empty((batch, length)), np.zeros((2, size)), np.empty(LANES)
    for s in range(batch):
        chains, merged = moves.head[s], moves.tail[s]
        for at in range(0, size, LANES):
            store(work, (0, at), load(alphas, (s, 0, at)))
        for t in range(length):
            # A plain 0 would have Numba compile the helpers a second time, for that constant.
            source, step, pattern = np.intp(0), size, rows.patterns[t]
            for m in range(len(chains)):
                step //= chains.shape[1]
                _move_chain(work, source, 1 - source, chains, m, step)
                source = 1 - source
            _move_tail(work, source, 1 - source, merged)
            best = splat(-np.inf)
            for h in range(heads):
                for j in range(0, width, LANES):
                    score = spread(head, (s, t, h)) + load(tail, (s, t, j))
                    score += load(joint, (s, pattern, h * width + j))
                    store(work, (source, h * width + j), score)
                    best = if_greater(score, best, score, best)
            store(tops, (0,), best)
            top = tops[0]
            for j in range(1, LANES):
                top = max(top, tops[j])
            mass = splat(0.0)
            for at in range(0, size, LANES):
                forecast = splat(1.0) if rows.opens[t] else load(work, (1 - source, at)) + floor
                alpha = forecast * exp(load(work, (source, at)) - top)
                store(work, (0, at), alpha)
                mass += alpha
            normalisers[s, t], inverse = top + np.log(total(mass)), 1 / total(mass)
            for at in range(0, size, LANES):
                alpha = load(work, (0, at)) * inverse
                store(work, (0, at), alpha)
                store(alphas, (s, t + 1, at), alpha)
    return normalisers


@helper
def _count_chain(work: Array, before: int, after: int, counts: Array, m: int, step: int) -> None:
    k = counts.shape[1]
    for i in range(k):
        for j in range(k):
            count = splat(0.0)
            for block in range(0, work.shape[1], k * step):
                for at in range(block, block + step, LANES):
                    left = load(work, (before, at + i * step))
                    count += left * load(work, (after, at + j * step))
            counts[m, i, j] += total(count)


@helper
def _count_tail(work: Array, before: int, after: int, counts: Array) -> None:
    tails, width = counts.shape
    for block in range(0, work.shape[1], width):
        for j in range(0, width, LANES):
            message = load(work, (after, block + j))
            for i in range(tails):
                count = load(counts, (i, j)) + spread(work, (before, block + i)) * message
                store(counts, (i, j), count)


@kernel
def backward(
    marginals: Scores,
    counts: Moves,
    moves: Moves,
    reverse: Moves,
    rows: Stretch,
    floor: float,
    alphas: Array,
    gammas: Array,
) -> None:
    """Add to the marginals and to the counts, which are still to be times A.

    `gammas` (batch, states) comes in as frequency × the last row's joint marginal, unless that row
    closes a sequence, and goes out as that of the row before the first.
    """
    head, tail, joint = marginals
    (batch, length, heads), width, size = head.shape, tail.shape[2], joint.shape[2]
    depth, k = moves.head.shape[1], moves.head.shape[2]
    # Row m of `work` is α with m chains moved on. The backward message alternates in the last two.
    work = np.zeros((depth + 3, size))
    for s in range(batch):
        chains, chains_back, chain_counts = moves.head[s], reverse.head[s], counts.head[s]
        merged, merged_back, merged_counts = moves.tail[s], reverse.tail[s], counts.tail[s]
        for t in range(length - 1, -1, -1):
            for at in range(0, size if rows.closes[t] else 0, LANES):
                store(gammas, (s, at), load(alphas, (s, t + 1, at)) * rows.frequencies[t])
            pattern = rows.patterns[t]
            for h in range(heads):
                mass = splat(0.0)
                for j in range(0, width, LANES):
                    at = h * width + j
                    gamma = load(gammas, (s, at))
                    store(joint, (s, pattern, at), load(joint, (s, pattern, at)) + gamma)
                    store(tail, (s, t, j), load(tail, (s, t, j)) + gamma)
                    store(work, (0, at), load(alphas, (s, t, at)))
                    mass += gamma
                head[s, t, h] = total(mass)
            if rows.opens[t]:
                continue
            step, source, target = size, depth + 1, depth + 2
            for m in range(depth):
                step //= k
                _move_chain(work, m, m + 1, chains, m, step)
            _move_tail(work, depth, source, merged)
            for at in range(0, size, LANES):
                store(
                    work, (source, at), load(gammas, (s, at)) / (load(work, (source, at)) + floor)
                )
            _count_tail(work, depth, source, merged_counts)
            _move_tail(work, source, target, merged_back)
            for m in range(depth - 1, -1, -1):
                source, target = target, source
                _count_chain(work, m, source, chain_counts, m, step)
                _move_chain(work, source, target, chains_back, m, step)
                step *= k
            for at in range(0, size, LANES):
                store(gammas, (s, at), load(work, (0, at)) * load(work, (target, at)))


def _log_stages(log_alpha: Array, log_moves: Moves) -> tuple[list[Array], Array]:
    """For a batch of one, each move's ln p(before, after) on (outer, k, k, inner), and the last."""
    stages, outer = [], 1
    for matrix in (*log_moves.head[0], log_moves.tail[0]):
        stage = log_alpha.reshape(outer, matrix.shape[1], 1, -1)[:, : len(matrix)]
        stages.append(stage + matrix[..., None])
        log_alpha, outer = np.logaddexp.reduce(stages[-1], axis=1), outer * len(matrix)
    return stages, log_alpha.ravel()


def forward_in_logs(scores: Scores, log_moves: Moves, rows: Stretch, log_alphas: Array) -> Array:
    """`forward` for a batch of one."""
    head, tail, joint = (array[0] for array in scores)
    normalisers = np.empty((1, len(head)))
    for t, pattern in enumerate(rows.patterns):
        logs = (head[t, :, None] + tail[t]).ravel() + joint[pattern]
        if not rows.opens[t]:
            logs += _log_stages(log_alphas[0, t], log_moves)[1]
        normalisers[0, t] = np.logaddexp.reduce(logs)
        log_alphas[0, t + 1] = logs - normalisers[0, t]
    return normalisers


def backward_in_logs(
    marginals: Scores,
    counts: Moves,
    log_moves: Moves,
    rows: Stretch,
    log_alphas: Array,
    gammas: Array,
) -> None:
    """`backward` for a batch of one. These counts are complete, and `gammas` are not logarithms."""
    head, tail, joint = (array[0] for array in marginals)
    gamma, tallies = gammas[0], (*counts.head[0], counts.tail[0])
    for t in reversed(range(len(head))):
        if rows.closes[t]:
            gamma = rows.frequencies[t] * np.exp(log_alphas[0, t + 1])
        joint[rows.patterns[t]] += gamma
        table = gamma.reshape(head.shape[1], -1)
        head[t], tail[t] = table.sum(axis=1), table.sum(axis=0)
        if rows.opens[t]:
            continue
        stages, _ = _log_stages(log_alphas[0, t], log_moves)
        for stage, tally in zip(stages[::-1], tallies[::-1], strict=True):
            pairs = np.exp(stage - np.logaddexp.reduce(stage, axis=1, keepdims=True))
            pairs *= gamma.reshape(len(stage), 1, stage.shape[2], -1)
            tally[...] += pairs.sum(axis=(0, 3))
            before = np.zeros_like(pairs[:, 0])
            before[:, : len(tally)] = pairs.sum(axis=2)
            gamma = before.ravel()
    gammas[0] = gamma
