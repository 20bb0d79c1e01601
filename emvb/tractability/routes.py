"""Exact routes and what they cost. `explain` reports these, and `evidence` takes them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from emvb.problem import Problem
from emvb.tractability import graph

#: A route is affordable up to this power of ten in operations, which is a few seconds.
AFFORDABLE = 9.0
#: Quadrature takes about this many nodes along each coordinate.
NODES = 200


@dataclass(frozen=True)
class Route:
    """A way to an exact answer, and the logarithm to base 10 of the operations that it takes."""

    name: str
    log10_operations: float
    formula: str
    reason: str
    linear: bool = False

    @property
    def affordable(self) -> bool:
        """A cost that is linear in the rows is affordable whenever reading them is."""
        return self.linear or self.log10_operations <= AFFORDABLE


def _row_cost(problem: Problem) -> float:
    """Operations to score one row under one component."""
    return problem.model.family.size(len(problem.data.columns))


def latent_route(problem: Problem) -> Route:
    """The route to p(z | x; θ)."""
    joint, rows = problem.joint(), len(problem.data)
    width, k = graph.width(joint), joint.k
    if width is None:
        return _enumeration(problem, "given θ, the labels are still all linked")
    cost = math.log10(rows * (k**width + k * _row_cost(problem)))
    if width == 1:
        reason = f"given θ, no factor links two labels, so each row needs a sum over {k} value(s)"
        return Route("enumeration", cost, f"{rows:,} rows × {k}", reason, linear=True)
    reason = (
        "given θ, each label is linked only to its neighbours, so summing them out in order "
        f"never needs a table of more than {k}^{width} entries"
    )
    return Route("forward-backward", cost, f"{rows:,} rows × {k}^{width}", reason, linear=True)


def posterior_routes(problem: Problem) -> list[Route]:
    """The routes to p(z, θ | x), and so to ln p(x), cheapest first."""
    joint, data, local = problem.joint(), problem.data, latent_route(problem)
    conjugate = [name for name in joint.free if name in joint.conjugate(data)]
    routes = []
    if not joint.free:
        routes.append(replace(local, reason=f"θ is fixed, and {local.reason}"))
    elif len(conjugate) == len(joint.free):
        routes += _collapsed_routes(problem, conjugate)
    if joint.free:
        cost = joint.size * math.log10(NODES) + local.log10_operations
        others = [name for name in joint.free if name not in conjugate]
        obstacle = (
            f"{', '.join(others)} cannot be integrated out in closed form; " if others else ""
        )
        reason = f"{obstacle}with z summed out, an integral of dimension {joint.size} is left"
        routes.append(Route("quadrature", cost, f"{NODES}^{joint.size} nodes", reason))
    return sorted(routes, key=lambda route: route.log10_operations)


def _unknown_labels(problem: Problem) -> float:
    data = problem.data
    return data.n if data.labels is None else float(data.frequencies() @ (data.labels < 0))


def _enumeration(problem: Problem, cause: str) -> Route:
    k, unknown = problem.model.k, _unknown_labels(problem)
    cost = unknown * math.log10(k) + math.log10(20 * k * _row_cost(problem))
    formula = f"{k}^{unknown:,.10g} labellings"
    return Route("enumeration", cost, formula, f"{cause}, which leaves a sum over {formula}")


def _collapsed_routes(problem: Problem, blocks: list[str]) -> list[Route]:
    """Routes that integrate θ out first, which is possible when every block is conjugate."""
    joint, data = problem.joint(), problem.data
    if joint.k == 1 or _unknown_labels(problem) == 0:
        cost = math.log10(len(data) * _row_cost(problem))
        reason = "no label is in doubt and the prior is conjugate, so θ integrates out"
        return [Route("closed form", cost, "one pass over the rows", reason, linear=True)]
    if data.weights is not None and (data.weights % 1).any():
        return []
    if graph.width(joint, blocks) is not None:
        return []
    cause = f"integrating out {', '.join(blocks)} links every label to every other"
    routes = [_enumeration(problem, cause)]
    if (totals := joint.family.count_totals(data)) is not None:
        # One component's statistics are what the others leave over.
        shared = sum(b.support.size for b in joint.structure.blocks.values()) - (joint.k - 1)
        states = (joint.k - 1) * np.log10(totals + 1).sum() + shared * math.log10(data.n + 1)
        reason = (
            f"{cause}, but only through whole-number statistics, which take about "
            f"10^{states:.1f} values in all"
        )
        cost = float(states + math.log10(data.n * joint.k))
        routes.append(
            Route("count recursion", cost, f"{data.n:,.10g} rows × 10^{states:.1f} states", reason)
        )
    return routes
