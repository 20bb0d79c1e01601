"""The optima that the routes start from, and VB's bound, which they must not fall below."""

import math
from dataclasses import replace
from itertools import combinations, permutations

import numpy as np

from emvb.arrays import Array, Rng
from emvb.bounds.marginal.coordinates import CALL_WORK
from emvb.fitting.optima import adopted, ascent_for
from emvb.inference.density import Density
from emvb.inference.em import Ascent
from emvb.inference.gaussian_q import GaussianQ, laplace
from emvb.inference.loop import Runs, Stopping
from emvb.inference.optimum import Optimum
from emvb.inference.race import AGREEMENT
from emvb.inference.search import climb, search
from emvb.inference.starts import Starts
from emvb.inference.states import States
from emvb.inference.sweep import Sweep
from emvb.methods import METHODS, objection
from emvb.priors import Beliefs, Role
from emvb.problem import Problem

_RESTARTS = 20
_MOST_ITERATIONS = 200
#: A mode that is this many nats below the best is left out.
_NEGLIGIBLE = 20.0
_MOST_MODES = 6
_MOST_ORDERS = 720


def best_optimum(problem: Problem, role: Role, work: float, rng: Rng) -> Optimum:
    """The best that a search of about `work` nanoseconds finds."""

    def stopping(ascent: Ascent, runs: int) -> Stopping:
        return Stopping(int(np.clip(work / (runs * ascent.work), 10, _MOST_ITERATIONS)), 1e-3)

    ascent = _ascent(problem, role)
    whole, restarts = ascent.sweep, min(ascent.sweep.joint.restarts, _RESTARTS)
    if len(whole.data) <= 2 * whole.joint.search_rows or restarts == 1:
        return search(ascent, stopping(ascent, 10), restarts, rng)
    # The few iterations that all the rows can afford would leave a search unfinished.
    part = Sweep(
        whole.joint,
        whole.data.subsample(whole.joint.subsample, whole.joint.search_rows, rng),
        whole.threads,
    )
    found = search(rough := replace(ascent, sweep=part), stopping(rough, 20), restarts, rng)
    return climb(ascent, found.beliefs, stopping(ascent, 3))


def _ascent(problem: Problem, role: Role) -> Ascent:
    """The loop that gives the blocks a role, with the E-step that VB would take."""
    return ascent_for(problem.collapsed, replace(METHODS["vb"], role=role))


def climbing_role(problem: Problem) -> Role:
    """VB, whose centres keep off the edges; or else MAP; and failing that, maximum likelihood."""
    methods = METHODS["vb"], METHODS["map"]
    return next((m.role for m in methods if not objection(m, problem.collapsed)), Role.MAXIMUM)


def variational_optimum(problem: Problem, work: float, rng: Rng) -> Optimum | None:
    """VB's fit, if it is affordable and its ELBO bounds ln p(x) itself."""
    problem, vb = problem.collapsed, METHODS["vb"]
    if problem.joint(Role.POSTERIOR).named(Role.MAXIMUM) or objection(vb, problem):
        return None
    if 100 * ascent_for(problem, vb).work > work:
        return None
    return best_optimum(problem, Role.POSTERIOR, work, rng)


def laplace_work(density: Density) -> float:
    """Roughly the nanoseconds that one Laplace approximation takes."""
    return (3 * density.size + 10) * density.work + density.size**3


def find_modes(problem: Problem, work: float, rng: Rng) -> list[GaussianQ]:
    """Laplace approximations at the best optimum and, as `work` allows, at its rivals."""
    density, role = problem.density(), climbing_role(problem)
    best = best_optimum(problem, role, work / 2, rng)
    ascent = _ascent(problem, role)

    pivot = adopted(problem, ascent, best.beliefs)

    def located(beliefs: Beliefs) -> Array:
        nearest = density.joint.nearest(adopted(problem, ascent, beliefs), pivot)
        return density.coordinates(nearest)[0]

    centres, values = [located(best.beliefs)], [best.value]
    iterations = work / 4 / (3 * _RESTARTS * density.work + CALL_WORK)
    if iterations >= 20 and density.joint.restarts > 1:
        states = States(ascent)
        stopping = Stopping(int(min(iterations, _MOST_ITERATIONS)), AGREEMENT / 10)
        runs = Runs(states, Starts.of(states, rng).fresh(_RESTARTS), stopping)
        runs.complete()
        for run in np.argsort(-runs.value):
            value = runs.value[run]
            if value > best.value - _NEGLIGIBLE and np.abs(values - value).min() > AGREEMENT:
                centres.append(located(states.unpack(runs.state[[run]])))
                values.append(value)
    room = int(np.clip(work / 4 / laplace_work(density), 1, _MOST_MODES))
    return [_polished(density, centre, work / 4 / room) for centre in centres[:room]]


def twin_orders(density: Density, centre: Array) -> list[Array] | None:
    """Relabellings that only a fixed block tells apart, and that fit nearly as well as `centre`.

    Each is a mode of its own. None if there are too many to list.
    """
    k, classes = density.joint.k, density.joint.classes
    if len(classes) == 1:
        return []
    if listed := math.factorial(k) <= _MOST_ORDERS:
        orders = np.array(list(permutations(range(k))))[1:]
        for members in classes:
            orders = orders[(np.diff(orders[:, members], axis=1) > 0).all(axis=1)]
    else:
        swaps = [(i, j) for a, b in combinations(classes, 2) for i in a for j in b]
        orders = np.tile(np.arange(k), (len(swaps), 1))
        for order, (i, j) in zip(orders, swaps, strict=True):
            order[i], order[j] = j, i
    heights = density(density.relabel(np.tile(centre, (len(orders), 1)), orders))
    near = list(orders[heights > density(centre[None]) - 2 * _NEGLIGIBLE])
    return near if listed or not near else None


def twins(density: Density, mode: GaussianQ, work: float) -> list[GaussianQ] | None:
    """Laplace approximations at a mode's `twin_orders` and `mirrors`, if `work` allows."""
    orders, others = twin_orders(density, mode.mean), mirrors(density, mode.mean)
    if orders is None or others is None:
        return None
    centres = [*(density.relabel(mode.mean[None], order[None])[0] for order in orders), *others]
    if len(centres) * laplace_work(density) > work:
        return None
    return [_polished(density, centre, work / len(centres)) for centre in centres]


def mirrors(density: Density, centre: Array) -> list[Array] | None:
    """The copies of a mode by any symmetry that the model does not declare."""
    found = density.joint.mirrors(
        density.points(centre[None]), density.sweep.data, np.random.default_rng(0)
    )
    return None if found is None else [density.coordinates(each)[0] for each in found]


def _polished(density: Density, centre: Array, work: float) -> GaussianQ:
    """Newton's method, from an optimum of θ to the mode in u, which the Jacobian shifts."""
    lengths = np.append(0.5 ** np.arange(6), 0)[:, None]
    for _ in range(int(np.clip(work / laplace_work(density), 1, 20))):
        q = laplace(density, centre)
        (value,), (slope,) = density.value_and_gradient(centre[None])
        trials = centre + lengths * np.nan_to_num(q.root @ (slope @ q.root))
        heights = density(trials)
        centre = trials[np.argmax(heights)]
        if not heights.max() > value + 0.1:
            break
    return GaussianQ(centre, q.root)
