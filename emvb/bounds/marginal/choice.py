"""Which route to take."""

import math
from collections.abc import Callable
from dataclasses import replace

from emvb import elimination
from emvb.arrays import Rng
from emvb.bounds.marginal import exact, filtering, importance, tempering
from emvb.bounds.marginal.quadrature import quadrature
from emvb.bounds.marginal.replicates import Effort, Estimate
from emvb.data.columns import suggestion
from emvb.errors import InputError
from emvb.priors.block import guesses
from emvb.problem import Problem
from emvb.tractability import routes

EXACT = {
    elimination.CLOSED_FORM: exact.enumeration,
    elimination.ENUMERATION: exact.enumeration,
    elimination.COUNT_RECURSION: exact.count_recursion,
    elimination.QUADRATURE: quadrature,
}
STOCHASTIC: dict[str, Callable[[Problem, Effort, Rng], Estimate | None]] = {
    filtering.NAME: filtering.collapsed_smc,
    tempering.NAME: tempering.tempered_smc,
    importance.NAME: importance.importance,
}

#: The share of the remaining work that a route may take while others wait their turn.
_TURN = 0.8


def attempts(problem: Problem, method: str | None, effort: Effort, rng: Rng) -> list[Estimate]:
    """The estimates of the routes that were tried, best first.

    Each takes its turn until one meets the target, and stops as soon as it is clear that it will
    not. If none does, the most promising has the rest of the work.
    """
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

    if problem.joint().redundant and not method:
        # Only SMC can follow a continuous symmetry, and if it succeeds at all, it does so early.
        effort = effort.share(0.3)
    found: list[Estimate] = []

    def meets_target(name: str, turn: Effort) -> bool:
        made = (
            EXACT[name](problem, name, rng)
            if name in EXACT
            else STOCHASTIC[name](problem, turn, rng)
        )
        found.extend([made] if made else [])
        return bool(made and not made.doubts and made.log_evidence_se <= effort.target_se)

    def left() -> Effort:
        return effort.after(sum(each.work for each in found))

    if method:
        meets_target(method, effort)
    else:
        names = [*affordable[:1], *_stochastic_routes(problem)]
        met = any(meets_target(name, replace(left().share(_TURN), patient=False)) for name in names)
        if not met and (promising := _most_promising(found)):
            meets_target(promising, left())
    if not found:
        doubt = "no route fits within the budget; raise `budget`"
        return [Estimate(method or "none", math.nan, math.nan, (doubt,))]
    return sorted(found, key=_rank)


def _rank(estimate: Estimate) -> tuple[bool, float]:
    """Sound estimates by their errors. The others tend to be too low, so by their heights."""
    value, error = estimate.log_evidence, estimate.log_evidence_se
    if estimate.doubts:
        return True, -value if math.isfinite(value) else math.inf
    return False, error


def _most_promising(found: list[Estimate]) -> str | None:
    """The sampler with the least variance for its work, among those that more work would help."""
    usable = [
        each
        for each in found
        if each.method in STOCHASTIC and not (each.method == importance.NAME and each.doubts)
    ]
    best = min(usable, key=lambda each: each.log_evidence_se**2 * each.work, default=None)
    return best.method if best else None


def _stochastic_routes(problem: Problem) -> list[str]:
    names = [filtering.NAME] if routes.obstacle_to_labellings(problem) is None else []
    names.append(tempering.NAME)
    # Only an SMC route explores the whole space, so one goes first unless n or θ is large.
    is_large = problem.data.n >= problem.joint().many_rows or problem.lifted
    names.insert(0 if is_large else 1, importance.NAME)
    return names


def _log_likelihood(problem: Problem) -> float:
    """With every block fixed, there is nothing to integrate."""
    sweep = problem.density().sweep
    return float(sweep.log_likelihood(guesses(sweep.joint.blocks))[0])
