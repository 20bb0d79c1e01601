"""Exact routes to p(z, θ | x) and their costs. `explain` reports them and `evidence` takes them."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from emvb.arrays import Array
from emvb.data import Data
from emvb.elimination import (
    CLOSED_FORM,
    COUNT_RECURSION,
    ENUMERATION,
    QUADRATURE,
    Route,
    tables_formed,
)
from emvb.graph import Factor
from emvb.layouts import edges_of
from emvb.models.labels import LabelJoint
from emvb.priors import Role
from emvb.problem import Problem

#: Quadrature takes about this many nodes along each coordinate, and √n more.
NODES = 100
#: The operations that it takes to visit one row, however few the labellings.
_STEP = 5e4
_LEAST_STEPS = 40


def _row_cost(joint: LabelJoint) -> float:
    """Operations to score one row under one component."""
    return joint.family.size(len(joint.profile.columns))


def _largest_table(joint: LabelJoint, data: Data, integrated: Collection[str] = ()) -> int:
    """The most labels in one table, once some blocks of θ are integrated out and the rest held.

    Integrating a block out joins all the factors that it is in.
    """
    graph = joint.graph(data)

    def joined(factor: Factor) -> Factor:
        blocks = [factor.name] if factor.name in joint.blocks else joint.family.blocks
        links = {name: np.unique(each)[None] for name, each in factor.links.items()}
        return factor._replace(links=links) if set(blocks) & set(integrated) else factor

    return max(map(len, tables_formed(graph._replace(factors=list(map(joined, graph.factors))))))


def posterior_routes(problem: Problem) -> list[Route]:
    """The routes to p(z, θ | x), and so to ln p(x), cheapest first. Point blocks are held."""
    problem = _holding_points(problem)
    joint = problem.joint()
    if not joint.free:
        local = problem.route
        return [replace(local, reason=f"θ is fixed, and {local.reason}")]
    if not problem.summable:
        reason = f"even z alone is out of reach: {problem.route.reason}"
        cost = problem.route.log10_operations + joint.size * math.log10(NODES)
        formula = f"{NODES}^{joint.size:,} values of θ"
        return [Route(problem.route.name, cost, formula, reason, open=False)]
    routes = [*_collapsed_routes(problem), _quadrature(problem)]
    return sorted(routes, key=lambda route: (not route.affordable, route.log10_operations))


def _holding_points(problem: Problem) -> Problem:
    """The problem with its point blocks fixed, at any values, since no cost depends on them."""
    joint = problem.joint()
    blocks = {name: joint.blocks[name] for name in joint.named(Role.MAXIMUM)}
    return problem.holding({n: b.support.publish(b.guess)[0] for n, b in blocks.items()})


def _not_conjugate(problem: Problem) -> str | None:
    if not isinstance(joint := problem.joint(), LabelJoint):
        return None
    conjugate = joint.conjugate(problem.data)
    others = [name for name in joint.free if name not in conjugate]
    return f"{', '.join(others)} cannot be integrated out in closed form" if others else None


def obstacle_to_labellings(problem: Problem) -> str | None:
    """Why ln p(x) is not a sum over labellings with θ integrated out; or None if it is."""
    data = problem.data
    if not problem.joint().has_labels:
        return "the model has no label for each row"
    if data.weights is not None and (data.weights[_in_doubt(problem)] % 1).any():
        return "a row whose weight is not a whole number has no labelling"
    return _not_conjugate(problem)


def _in_doubt(problem: Problem) -> Array:
    """For each row, whether its label is unknown."""
    labels, several = problem.data.labels, problem.joint().k > 1
    return np.full(len(problem.data), several) if labels is None else (labels < 0) & several


def _steps(problem: Problem) -> float:
    """The rows that a sum over labellings visits one by one: in a chain, the known ones too."""
    data = problem.data
    return data.n if problem.model.sequential else float(data.frequencies() @ _in_doubt(problem))


def _state_cost(joint: LabelJoint) -> float:
    """Operations to copy one labelling's statistics."""
    counts = sum(block.guess.size for block in joint.structure.blocks.values())
    return counts + joint.k * (joint.width + _row_cost(joint))


def node_cost(problem: Problem) -> float:
    """Operations to find p(x, θ) at one node of a quadrature."""
    if not isinstance(joint := problem.joint(), LabelJoint):
        return 100 * joint.size + joint.work(problem.condensed)
    links = joint.k ** _largest_table(joint, problem.data)
    return 100 * joint.size + len(problem.condensed) * 3 * (links + joint.k * _row_cost(joint))


def _quadrature(problem: Problem) -> Route:
    # The posterior narrows as 1 / √n, and along a curved ridge if the model is not identified.
    joint = problem.joint()
    size, nodes = joint.size, NODES + round(math.sqrt(problem.data.n))
    reason = f"with z summed out, an integral of dimension {size} is left"
    if obstacle := _not_conjugate(problem):
        reason = f"{obstacle}; {reason}"
    cost = size * math.log10(nodes) + math.log10(node_cost(problem))
    # The boxes are laid round the modes and their relabellings, and would miss any other copies.
    plain = not (joint.log_copies or joint.redundant or joint.without_evidence)
    return Route(QUADRATURE, cost, f"{nodes}^{size} nodes", reason, open=plain)


def _enumeration(problem: Problem, joint: LabelJoint, cause: str) -> Route:
    k, unknown = joint.k, float(problem.data.frequencies() @ _in_doubt(problem))
    # Each labelling is carried through the known rows that follow it in a chain.
    steps = _steps(problem)
    each = _state_cost(joint) * (25 + 3 * (steps - unknown))
    cost = np.logaddexp(unknown * math.log(k) + math.log(each), math.log(_STEP * steps + 1))
    formula = f"{k}^{unknown:,.10g} labellings"
    reason = f"{cause}, which leaves a sum over {formula}"
    return Route(ENUMERATION, float(cost) / math.log(10), formula, reason)


def _collapsed_routes(problem: Problem) -> list[Route]:
    """Routes that integrate θ out first, which is possible when every block is conjugate."""
    joint, data = problem.joint(), problem.data
    if not isinstance(joint, LabelJoint) or obstacle_to_labellings(problem):
        return []
    if not _in_doubt(problem).any():
        cost = math.log10(len(data) * _row_cost(joint))
        reason = "no label is in doubt and the prior is conjugate, so θ integrates out"
        return [Route(CLOSED_FORM, cost, "one pass over the rows", reason, linear=True)]
    widened = _largest_table(joint, data, joint.free) > _largest_table(joint, data)
    linked = "every label to every other" if widened else "the labels"
    cause = f"integrating out {', '.join(joint.free)} links {linked}"
    routes = [_enumeration(problem, joint, cause)]
    if (totals := joint.family.count_totals(data)) is not None:
        routes.append(_count_recursion(problem, joint, totals, cause))
    cheapest = min(routes, key=lambda route: route.log10_operations)
    return [route for route in routes if route.affordable or route is cheapest]


def _count_recursion(problem: Problem, joint: LabelJoint, totals: Array, cause: str) -> Route:
    data, k, steps = problem.data, joint.k, _steps(problem)
    # One component's statistics are what the others leave over.
    ranges = [*np.repeat(totals + 1, k - 1)]
    if problem.model.sequential:
        # The moves between states, the first and last state of each sequence, and the latest one.
        sequences = data.frequencies(edges_of(data)[:-1]).sum()
        ranges += [data.n + 1] * (k - 1) ** 2 + [sequences + 1] * (2 * k - 2)
    states = float(np.log10(ranges).sum())
    reason = (
        f"{cause}, but only through whole-number statistics, which take about "
        f"10^{states:.1f} values in all"
    )
    # Half of the ranges is reached on average, and too many states at once would not fit in memory.
    each = max(steps, _LEAST_STEPS) * k * (20 + _state_cost(joint)) / 2
    cost = np.logaddexp(states * math.log(10) + math.log(each), math.log(2 * _STEP * steps))
    formula = f"{steps:,.10g} rows × 10^{states:.1f} states"
    return Route(COUNT_RECURSION, float(cost) / math.log(10), formula, reason)
