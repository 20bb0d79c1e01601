"""The inner loops of a particle filter over labellings. Particles run along the last axis.

A particle is the sufficient statistics (width, k) of one labelling of the rows so far. Its first
statistics count the rows that reached each component from each context: see `label_odds`.
"""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import LANES, exp, if_greater, kernel, load, splat, store, total


@kernel
def label_odds(
    statistics: Array, contexts: Array, urns: Array, learned: Array, twins: Array, odds: Array
) -> None:
    """Fill `odds` (k, particles) with p(next label | earlier labels), merging relabellings.

    A particle draws from the urn of its context, which starts as urns[context] and, if
    learned[context] is 1, gains a ball with each draw. Of several empty exchangeable components the
    first stands for all: twins[j] is (the one before j or −1, how many there are from j on).
    """
    k, particles = odds.shape
    for p in range(particles):
        context, balls = contexts[p], 0.0
        for j in range(k):
            balls += urns[context, j] + learned[context] * statistics[context, j, p]
        share = 1 / balls
        for j in range(k):
            odds[j, p] = (urns[context, j] + learned[context] * statistics[context, j, p]) * share
    for j in range(k):
        before = twins[j, 0]
        for p in range(particles):
            own = earlier = 0.0
            for context in range(len(urns)):
                own += statistics[context, j, p]
                earlier += statistics[context, before, p]
            if own == 0:
                odds[j, p] *= twins[j, 1] if before < 0 or earlier > 0 else 0


@kernel
def extend(
    statistics: Array, contexts: Array, row: Array, parents: Array, labels: Array, children: Array
) -> None:
    """Fill `children` with their parents' statistics, plus the row (width, k) under their label."""
    width, k, particles = children.shape
    for i in range(width):
        for j in range(k):
            source, target, step = statistics[i, j], children[i, j], row[i, j]
            for p in range(particles):
                target[p] = source[np.uint64(parents[p])] + step * (labels[p] == j)
    for p in range(particles):
        children[contexts[parents[p]], labels[p], p] += 1


@kernel
def weigh(odds: Array, gains: Array, weights: Array) -> float:
    """Turn `odds` into weights × odds × e^gains, scaled to sum to 1. Returns ln of the scale."""
    k, particles = odds.shape
    top = -np.inf
    for j in range(k):
        for p in range(particles):
            odds[j, p] *= weights[p]
            top = gains[j, p] if gains[j, p] > top and odds[j, p] > 0 else top
    masses = splat(0.0)
    for j in range(k):
        for p in range(0, particles, LANES):
            prior = load(odds, (j, p))
            weight = if_greater(prior, 0.0, prior * exp(load(gains, (j, p)) - top), 0.0)
            store(odds, (j, p), weight)
            masses += weight
    mass = total(masses)
    for j in range(k):
        for p in range(0, particles, LANES):
            store(odds, (j, p), load(odds, (j, p)) * (1 / mass))
    return top + np.log(mass)


@kernel
def prune(
    candidates: Array, most: int, offset: float, parents: Array, labels: Array, weights: Array
) -> int:
    """Keep up to `most` candidates (k, particles), whose weights sum to 1, and return how many.

    This is Fearnhead and Clifford's (2003) resampling: one of weight w survives with probability
    min(w / c, 1) and then has weight max(w, c), so none is ever duplicated. It is unbiased for any
    c, so the search for the c that leaves exactly `most` may stop early. The outputs need room for
    one more than `most`.
    """
    k, particles = candidates.shape
    threshold = 1 / most
    for _ in range(3):
        light = heavy = splat(0.0)
        for j in range(k):
            for p in range(0, particles, LANES):
                candidate = load(candidates, (j, p))
                light += if_greater(candidate, threshold, 0.0, candidate)
                heavy += if_greater(candidate, threshold, 1.0, 0.0)
        threshold = max(total(light) / max(most - total(heavy), 1.0), 1e-300)
    # Siblings are neighbours, so systematic sampling spreads the survivors over the lineages.
    kept, scale = 0, 1 / threshold
    for p in range(particles):
        for j in range(k):
            weight = candidates[j, p]
            parents[kept], labels[kept], weights[kept] = p, j, max(weight, threshold)
            offset += min(weight * scale, 1.0)
            kept = min(int(offset), most)
    return kept
