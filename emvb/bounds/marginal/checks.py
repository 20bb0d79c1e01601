"""Whether to believe a stochastic estimate: a second opinion, its error, and a lower bound."""

import math
from dataclasses import replace

from emvb.arrays import Rng
from emvb.bounds.marginal import importance
from emvb.bounds.marginal.replicates import Effort, Estimate
from emvb.bounds.marginal.result import Opinion
from emvb.problem import Problem

#: Two figures disagree when they are more than this many joint standard errors apart.
_ERRORS = 4
#: An error of this many times the target is no longer the answer that was asked for.
FAR_ABOVE = 4


def second_opinion(
    problem: Problem, best: Estimate, rivals: list[Estimate], effort: Effort, rng: Rng
) -> Opinion | None:
    """A route that disagrees if there is one; otherwise the bridge, or the next best route.

    A route in doubt is likely to be too low, so it has a say only if it is higher.
    """
    rivals = [each for each in rivals if each.method != best.method]
    others = [each for each in rivals if not each.doubts or each.log_evidence > best.log_evidence]
    if best.method != importance.NAME:
        bridged = importance.bridge(problem.density(), best, effort, rng)
        others = [bridged, *others] if bridged else others
    opinions = []
    for other in others:
        allowed = _ERRORS * math.hypot(best.log_evidence_se, other.log_evidence_se)
        agrees = abs(other.log_evidence - best.log_evidence) <= max(allowed, effort.target_se)
        opinions.append(Opinion(other.method, other.log_evidence, other.log_evidence_se, agrees))
    return min(opinions, key=lambda opinion: opinion.agrees, default=None)


def corroborated(
    best: Estimate, rivals: list[Estimate], opinion: Opinion | None, target_se: float
) -> tuple[Estimate, Opinion | None]:
    """Importance sampling in place of a noisy SMC route, if the bridge from that route confirms it.

    Its one doubt was that it might have missed mass. SMC's draws come from the whole space, so such
    mass would have raised the bridge.
    """
    noisy = best.doubts or best.log_evidence_se > FAR_ABOVE * target_se
    sampled = next((each for each in rivals if each.method == importance.NAME), None)
    if not (
        noisy and sampled and opinion and opinion.method == importance.BRIDGE and opinion.agrees
    ):
        return best, opinion
    error = math.hypot(sampled.log_evidence_se, opinion.log_evidence_se)
    close = abs(sampled.log_evidence - opinion.log_evidence) < 2 * error < 4 * target_se
    if close and all(doubt.startswith(importance.NOT_GAUSSIAN) for doubt in sampled.doubts):
        return replace(sampled, doubts=(), log_evidence_se=error), opinion
    return best, opinion


def doubts(
    best: Estimate, opinion: Opinion | None, lower_bound: float | None, target_se: float
) -> list[str]:
    """Reasons not to trust an estimate, beyond those that its own route gives."""
    value, error, found = best.log_evidence, best.log_evidence_se, []
    if error > FAR_ABOVE * target_se:
        found.append(
            f"the error, {error:.2g}, is far above the target of {target_se:g}; raise `budget`"
        )
    if opinion and not opinion.agrees:
        found.append(
            f"the second opinion ({opinion.method}) differs by {opinion.log_evidence - value:+.3g} "
            "nats, which the errors do not explain"
        )
    highest = value + _ERRORS * error + 1e-6 + 1e-10 * abs(value)
    if lower_bound is not None and highest < lower_bound:
        found.append(
            f"the estimate is {lower_bound - value:.3g} nats below a lower bound, the ELBO"
        )
    return found
