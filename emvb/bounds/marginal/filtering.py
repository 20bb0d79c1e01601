"""Collapsed SMC: enumeration, pruned at random after each row in a way that leaves it unbiased."""

import numpy as np

from emvb.arrays import Array, Rng
from emvb.bounds.marginal.collapsed import Collapsed, Population, Step
from emvb.bounds.marginal.replicates import (
    ROUND,
    Effort,
    Estimate,
    Replicate,
    Sampler,
    draws_kept,
    equally_weighted,
    replicate,
    resample,
)
from emvb.kernels import particles
from emvb.kernels.simd import LANES, padded
from emvb.problem import Problem

NAME = "collapsed-smc"
#: Roughly the nanoseconds of Python for each row of a replicate.
_ROW_WORK = 4e4
#: The most numbers in one population.
_MOST_CELLS = 2**23


def collapsed_smc(problem: Problem, effort: Effort, rng: Rng) -> Estimate | None:
    """Replicates of the filter, each on its own order of the rows or sequences."""
    model, density = Collapsed(problem), problem.density()
    rows = max(model.open_rows, 1)
    overhead = rows * _ROW_WORK * (1 + len(model.terms)) / 2
    if ROUND * overhead > effort.work:
        return None
    steps, root = model.steps(), model.start()
    neighbours = _neighbours(model.joint.embed(model.data).T[steps.rows[steps.starts]])

    def one(count: int, own: Rng) -> Replicate:
        count = -(-count // LANES) * LANES
        order = steps.in_order(neighbours[_balanced_order(len(neighbours), own)])
        log_evidence, statistics, weights = _filter(model, root, order, count, own)
        chosen = resample(weights, draws_kept(density.size), own)
        draws = density.locate(model.draw(statistics[..., chosen], own))
        return Replicate(log_evidence, count, equally_weighted(draws))

    def run(replicates: int, count: int, own: Rng) -> list[Replicate]:
        return [one(count, own) for _ in range(replicates)]

    most = max(64, min(2**16, _MOST_CELLS // (model.width * model.k)))
    sampler = Sampler(NAME, run, overhead, rows * model.work, min(512, most), 64, most)
    return replicate(sampler, effort, rng)


def _filter(
    model: Collapsed, root: tuple[Population, float], steps: list[Step], count: int, rng: Rng
) -> tuple[float, Array, Array]:
    """ln of the estimate of p(x), and the last particles' statistics and weights."""
    population, log_evidence = root
    log_evidence += model.log_marginal(population.statistics)[0]
    weights = padded(np.ones(1), 0)
    for step, offset in zip(steps, rng.random(len(steps)), strict=True):
        children = model.odds(population, step)
        log_evidence += particles.weigh(children, model.gains(population, step), weights)
        if not np.isfinite(log_evidence):
            return -np.inf, population.statistics, weights
        (parents, labels), room = np.empty((2, count + 1), dtype=np.int64), np.empty(count + 1)
        kept = particles.prune(children, count, offset, parents, labels, room)
        population = model.extend(population, step, parents[:kept], labels[:kept])
        weights = padded(room[:kept], 0)
    return float(log_evidence + np.log(weights.sum())), population.statistics, weights


def _neighbours(points: Array) -> Array:
    """The points (count, dimensions) in the order of a k-d tree's leaves, so near ones adjoin."""
    order = np.arange(len(points))
    for level in range(len(points).bit_length()):
        cells = np.arange(len(points)) * 2**level // len(points)
        starts, own = np.flatnonzero(np.diff(cells, prepend=-1)), points[order]
        widths = np.maximum.reduceat(own, starts) - np.minimum.reduceat(own, starts)
        along = own[np.arange(len(own)), widths.argmax(axis=1)[cells]]
        order = order[np.lexsort((along, cells))]
    return order


def _balanced_order(count: int, rng: Rng) -> Array:
    """A random order of 0 to count − 1, each prefix of which is spread evenly over that range.

    Every prefix of the rows then resembles the whole, so the filter's target drifts less than
    under a plain shuffle. It is van der Corput's sequence with Owen's scrambling.
    """
    levels, keys = count.bit_length(), np.zeros(count, dtype=np.int64)
    for level in range(levels):
        cells = np.arange(count) * 2 ** (level + 1) // count
        keys += (cells % 2 ^ rng.integers(2, size=2**level)[cells // 2]) << level
    return np.argsort(keys)
