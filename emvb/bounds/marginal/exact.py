"""Exact sums over labellings, with θ integrated out."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.special import logsumexp

from emvb.arrays import Array, Rng
from emvb.bounds.marginal.collapsed import Collapsed, Population, Step
from emvb.bounds.marginal.replicates import Estimate, Replicate, draws_kept, equally_weighted
from emvb.problem import Problem

#: Enumeration works on populations of at most about this many numbers.
_MOST_CELLS = 2**18

#: Labellings, and ln of the weight of each: p(z) Π base, times the relabellings it stands for.
type Weighted = tuple[Population, Array]


def enumeration(problem: Problem, name: str, rng: Rng) -> Estimate:
    """Every labelling, depth first. When no label is in doubt this is the closed form."""
    model = Collapsed(problem)
    steps = model.steps().in_order()

    def leaves() -> Iterator[Weighted]:
        stack = [(0, *_root(model))]
        while stack:
            depth, population, logs = stack.pop()
            if depth == len(steps):
                yield population, logs
                continue
            children = _children(model, population, logs, steps[depth])
            pieces = 1 + len(children[0]) * model.width * model.k // _MOST_CELLS
            for piece in np.array_split(np.arange(len(children[0])), pieces):
                parents, labels, logs = (each[piece] for each in children)
                if len(piece):
                    stack.append(
                        (depth + 1, model.extend(population, steps[depth], parents, labels), logs)
                    )

    return _total(problem, model, leaves(), name, rng)


def count_recursion(problem: Problem, name: str, rng: Rng) -> Estimate:
    """Row by row, merging the labellings whose whole-number statistics agree."""
    model = Collapsed(problem)
    population, logs = _root(model)
    # Statistics are compared by a random linear hash, which adds as they do.
    salts = np.random.default_rng(0).integers(
        2**64, size=(model.width + 1, model.k), dtype=np.uint64
    )
    hashes, steps = np.zeros(1, dtype=np.uint64), model.steps().in_order()
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        parents, labels, logs = _children(model, population, logs, step)
        increments = (step.features.astype(np.uint64) * salts[:-1]).sum(axis=0)
        contexts = model.contexts(population, step)[parents]
        hashes = hashes[parents] + increments[labels] + salts[contexts, labels]
        keys = hashes + salts[-1, labels] if following and not following.opens else hashes
        order = np.argsort(keys)
        firsts = np.flatnonzero(np.append(True, np.diff(keys[order]) != 0))
        kept, logs = order[firsts], np.logaddexp.reduceat(logs[order], firsts)
        population, hashes = (
            model.extend(population, step, parents[kept], labels[kept]),
            hashes[kept],
        )
    return _total(problem, model, [(population, logs)], name, rng)


def _root(model: Collapsed) -> Weighted:
    population, log_weight = model.start()
    return population, np.array([log_weight])


def _children(
    model: Collapsed, population: Population, logs: Array, step: Step
) -> tuple[Array, Array, Array]:
    """The parent, label and ln weight of each child that is possible."""
    weights = np.log(model.odds(population, step)[:, : len(logs)]) + step.log_base[:, None] + logs
    labels, parents = np.nonzero(weights > -np.inf)
    return np.ascontiguousarray(parents), np.ascontiguousarray(labels), weights[labels, parents]


def _total(
    problem: Problem, model: Collapsed, leaves: Iterable[Weighted], name: str, rng: Rng
) -> Estimate:
    """Add up p(x, z), and keep a reservoir of labellings drawn in proportion to it."""
    density, total = problem.density(), -np.inf
    reservoir = np.zeros((model.width, model.k, draws_kept(density.size, 1)))
    for (statistics, _), logs in leaves:
        logs = logs + model.log_marginal(statistics[..., : len(logs)])
        if (mass := logsumexp(logs)) > -np.inf:
            total = np.logaddexp(total, mass)
            replaced = np.flatnonzero(rng.random(reservoir.shape[2]) < np.exp(mass - total))
            chances = np.exp(logs - logs.max())
            chosen = rng.choice(len(logs), len(replaced), p=chances / chances.sum())
            reservoir[..., replaced] = statistics[..., chosen]
    draws = equally_weighted(density.locate(model.draw(reservoir, rng)))
    return Estimate(name, float(total), 0.0, replicates=[Replicate(0.0, 1, draws)])
