"""`emvb.evidence`: ln p(x) by the best route for the model and the size of the data."""

import math
from dataclasses import replace
from typing import Any

from emvb.arrays import Parameters, Rng
from emvb.bounds.marginal import checks, choice, modes
from emvb.bounds.marginal.replicates import Draws, Effort, Estimate, pooled_draws
from emvb.bounds.marginal.result import Evidence
from emvb.bounds.marginal.sensitivity import follows_scale, vary
from emvb.bounds.marginal.symmetry import shuffle
from emvb.errors import InputError
from emvb.fitting.options import Options
from emvb.methods import METHODS, MOST_COORDINATES, target_of
from emvb.models import Model, Spec
from emvb.numerics import numerics
from emvb.priors import Role
from emvb.priors.block import public_values
from emvb.problem import Problem

__all__ = ["Draws", "Evidence", "estimate", "evidence"]

TARGET_SE = 0.05
BUDGET = 30.0


def evidence(
    model: Model | Spec,
    data: Any = None,
    *,
    method: str | None = None,
    target_se: float = TARGET_SE,
    budget: float = BUDGET,
    seed: int | None = 0,
    threads: int | None = None,
    sensitivity: bool = True,
    columns: Any = None,
    weights: Any = None,
    sequence: Any = None,
    labels: Any = None,
) -> Evidence:
    """The log marginal likelihood ln p(x), with its standard error.

    Args:
        method: A route to insist on: "closed form", "enumeration", "count recursion",
            "quadrature", "collapsed-smc", "tempered-smc" or "importance". By default, an exact one
            if `explain` finds any, and otherwise the others in turn until one meets the target.
        target_se: The standard error, in nats, at which to stop.
        budget: The most seconds of one core to spend on sampling. The work is estimated from sizes,
            so the answer depends on the seed, and not on the threads or the machine's load.
        sensitivity: Whether to add the evidence under narrower and wider default priors. It
            is left out if the estimate itself is not reliable.

    The other arguments are those of `emvb.fit`.
    """
    roles = {"columns": columns, "weights": weights, "sequence": sequence, "labels": labels}
    problem = Problem.of(model, data, threads, **roles)
    return estimate(
        problem,
        method=method,
        target_se=target_se,
        budget=budget,
        seed=seed,
        sensitivity=sensitivity,
    )


def estimate(
    problem: Problem,
    *,
    method: str | None = None,
    target_se: float = TARGET_SE,
    budget: float = BUDGET,
    seed: int | None = 0,
    sensitivity: bool = True,
    lower_bound: float | None = None,
) -> Evidence:
    """`evidence` for a prepared problem. `lower_bound` must have the same target; by default it is
    the ELBO of a quick VB fit."""
    if problem.model.only_method:
        raise InputError(f"{problem.model.name} has no evidence; use a spherical Gaussian mixture")
    problem = problem.collapsed
    if reason := _obstacle(problem):
        raise InputError(f"there is no route to the evidence: {reason}")
    rng, points = Options(seed=seed).rng(), problem.joint().named(Role.MAXIMUM)
    with numerics():
        effort = Effort.of(target_se, budget, problem.threads)
        held = _point_estimates(problem, effort.work / 10, rng)
        subject, problem = problem.fingerprint, problem.holding(held)
        problem = problem if problem.summable else problem.for_sampling
        best, *rivals = choice.attempts(problem, method, effort.share(0.7), rng)
        opinion = None
        if best.method in choice.STOCHASTIC:
            opinion = checks.second_opinion(problem, best, rivals, effort.share(0.05), rng)
            best, opinion = checks.corroborated(best, rivals, opinion, target_se)
            if lower_bound is None:
                fitted = modes.variational_optimum(problem, effort.work / 15, rng)
                lower_bound = fitted.value if fitted else None
        best = best.doubting(*checks.doubts(best, opinion, lower_bound, target_se))
        draws = _draws(problem, best, rng)

        def afresh(other: Problem) -> Estimate:
            rougher = replace(effort.share(0.1), target_se=3 * target_se)
            return choice.attempts(other, best.method, rougher, rng)[0]

        varied = sensitivity and not best.doubts
        variations = vary(problem, best, afresh) if varied else ()
    notes = [*best.doubts, *problem.data.notes]
    if target_se < best.log_evidence_se <= checks.FAR_ABOVE * target_se:
        notes.append(f"the budget ran out before the error reached {target_se:g}")
    if effort.overdue and best.method not in choice.EXACT:
        notes.append("the clock cut the work short, so the same seed may give another answer")
    return Evidence(
        model=str(problem.model),
        n=problem.data.n,
        log_evidence=best.log_evidence,
        log_evidence_se=best.log_evidence_se,
        method=best.method,
        reliable=not best.doubts,
        target=str(target_of(METHODS["vb"], points)),
        notes=tuple(notes),
        second_opinion=opinion,
        lower_bound=lower_bound,
        prior_follows_scale=follows_scale(problem),
        sensitivity=variations,
        held=held,
        draws=draws,
        subject=subject,
    )


def _obstacle(problem: Problem) -> str | None:
    if problem.summable:
        return problem.joint().without_evidence
    if not (lifted := problem.for_sampling).summable:
        return f"z cannot be summed out, since {problem.route.reason}"
    if (size := lifted.joint().size) > MOST_COORDINATES:
        return f"θ and z have {size:,} coordinates, past the limit of {MOST_COORDINATES:,}"
    return lifted.joint().without_evidence


def _point_estimates(problem: Problem, work: float, rng: Rng) -> Parameters:
    """The point blocks at VB's optimum if it applies, and otherwise at the mode."""
    if not (points := problem.joint().named(Role.MAXIMUM)):
        return {}
    role = modes.climbing_role(problem)
    blocks = {name: problem.joint().blocks[name] for name in points}
    values = public_values(blocks, modes.best_optimum(problem, role, work, rng).beliefs)
    return {name: value[0] for name, value in values.items()}


def _draws(problem: Problem, best: Estimate, rng: Rng) -> Draws | None:
    if not best.replicates or not math.isfinite(best.log_evidence):
        return None
    u, weights = pooled_draws(best.replicates)
    return Draws(shuffle(problem.density(), u, rng), weights)
