"""Which route to take."""

import math
from collections.abc import Callable

from emvb.arrays import Rng
from emvb.bounds.marginal import exact, filtering, importance, tempering
from emvb.bounds.marginal.quadrature import quadrature
from emvb.bounds.marginal.replicates import Effort, Estimate
from emvb.data.columns import suggestion
from emvb.errors import InputError
from emvb.priors.block import guesses
from emvb.priors.distribution import reveal
from emvb.problem import Problem
from emvb.tractability import routes

EXACT = {
    routes.CLOSED_FORM: exact.enumeration,
    routes.ENUMERATION: exact.enumeration,
    routes.COUNT_RECURSION: exact.count_recursion,
    routes.QUADRATURE: quadrature,
}
STOCHASTIC: dict[str, Callable[[Problem, Effort, Rng], Estimate | None]] = {
    filtering.NAME: filtering.collapsed_smc,
    tempering.NAME: tempering.tempered_smc,
    importance.NAME: importance.importance,
}

#: From this many observations the modes are often Gaussian, so importance sampling goes first.
_LARGE = 2000
#: The share of the remaining work that a route may take while others wait their turn.
_TURN = 0.7


def attempts(problem: Problem, method: str | None, effort: Effort, rng: Rng) -> list[Estimate]:
    """The estimates of the routes that were tried, best first."""
    if method not in (None, *EXACT, *STOCHASTIC):
        hint = suggestion(str(method), [*EXACT, *STOCHASTIC])
        raise InputError(f"there is no route {method!r} to the evidence{hint}")
    affordable = [route.name for route in routes.posterior_routes(problem) if route.affordable]
    if not problem.joint().free:
        return [Estimate(affordable[0], _log_likelihood(problem), 0.0)]
    if method in EXACT and method not in affordable:
        raise InputError(f"{method} does not apply here, or costs too much; leave out `method`")
    if method == filtering.NAME and (obstacle := routes.obstacle_to_labellings(problem)):
        raise InputError(f"{method} does not apply, because {obstacle}; use {tempering.NAME}")

    found: list[Estimate] = []
    names = [method] if method else [*affordable[:1], *_stochastic_routes(problem)]
    for name in names:
        turn = effort if name == names[-1] else effort.share(_TURN)
        estimate = (
            EXACT[name](problem, name, rng)
            if name in EXACT
            else STOCHASTIC[name](problem, turn, rng)
        )
        if estimate is not None:
            found.append(estimate)
            effort = effort.after(estimate.work)
            if not estimate.doubts and estimate.log_evidence_se <= effort.target_se:
                break
    if not found:
        doubt = "no route fits within the budget; raise `budget`"
        return [Estimate(method or "none", math.nan, math.nan, (doubt,))]
    return sorted(found, key=lambda each: (bool(each.doubts), each.log_evidence_se))


def _stochastic_routes(problem: Problem) -> list[str]:
    names = [filtering.NAME] if routes.obstacle_to_labellings(problem) is None else []
    names.append(tempering.NAME)
    return [importance.NAME, *names] if problem.data.n >= _LARGE else [*names, importance.NAME]


def _log_likelihood(problem: Problem) -> float:
    """With every block fixed, there is nothing to integrate."""
    sweep = problem.density().sweep
    infer = sweep.joint.local_step(guesses(sweep.joint.blocks))
    return float(reveal(sweep.total(lambda shard: infer(shard).bound))[0])
