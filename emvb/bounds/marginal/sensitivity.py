"""How much the evidence owes to the hyperparameters that the user did not state."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp, softmax

from emvb.arrays import Array, Parameters
from emvb.bounds.marginal.replicates import Estimate, effective_share, pool, pooled_draws
from emvb.data.profile import Profile
from emvb.priors import Role
from emvb.problem import Problem

#: A wider prior has about this many times the standard deviation, and a narrower one this fraction.
FACTOR = 2.0
#: The power of that factor for each hyperparameter, by the last word of its key.
_POWERS = {
    "precision": -2,
    "scale": 2,
    "sd": 1,
    "rate": -1,
    "concentration": -1,
    "alpha": -1,
    "beta": -1,
}


@dataclass(frozen=True)
class Variation:
    """The evidence under another prior.

    Attributes:
        prior: "narrower" or "wider".
        factors: What each default hyperparameter was multiplied by.
        change: The difference from the evidence under the prior as it stands.
    """

    prior: str
    factors: dict[str, float]
    log_evidence: float
    log_evidence_se: float
    change: float
    method: str
    reliable: bool


def _with_prior(problem: Problem, values: Parameters) -> Problem:
    return problem.with_model(replace(problem.model, prior={**problem.model.prior, **values}))


def defaults(problem: Problem) -> Parameters:
    """The hyperparameters that were not stated and that bear on some free block."""
    joint, stated = problem.joint(), problem.model.prior
    unstated = {
        key: value
        for key, value in joint.prior.items()
        if key not in stated and key.rpartition(".")[2] not in stated
    }
    if len(joint.free) == len(joint.blocks):
        return unstated

    def matters(key: str) -> bool:
        nudged = {**stated, key: unstated[key] * 1.5 + (unstated[key].ndim < 2)}
        model = replace(problem.model, prior=nudged)
        other = model.bind(problem.profile, Role.MODE, (), problem.lifted).blocks
        return any(
            not np.array_equal(mine, theirs)
            for name in joint.free
            for mine, theirs in zip(
                _arrays(joint.blocks[name].prior), _arrays(other[name].prior), strict=True
            )
        )

    return {key: value for key, value in unstated.items() if matters(key)}


def _arrays(prior: object) -> list[Array]:
    arrays: list[Array] = []
    prior.map(arrays.append)  # type: ignore[attr-defined]
    return arrays


def follows_scale(problem: Problem) -> bool:
    """Whether any free block's prior is derived from the data, as it is if no data make it NaN."""
    if not problem.joint().has_labels:
        return problem.model.scaled_prior and bool(defaults(problem))
    blank = Profile.blank(problem.profile.columns, problem.profile.levels)
    joint = problem.model.bind(blank, Role.MODE)
    arrays = (array for name in joint.free for array in _arrays(joint.blocks[name].prior))
    return any(np.isnan(array).any() for array in arrays)


def vary(
    problem: Problem, estimate: Estimate, afresh: Callable[[Problem], Estimate]
) -> tuple[Variation, ...]:
    """The evidence under a narrower and a wider prior; nothing if all of the prior is stated."""
    values = defaults(problem)
    words = {key: key.replace(".", "_").rpartition("_")[2] for key in values}
    powers = {key: _POWERS[word] for key, word in words.items() if word in _POWERS}
    rows = []
    for name, factor in (("narrower", 1 / FACTOR), ("wider", FACTOR)) if powers else ():
        factors = {key: factor**power for key, power in powers.items()}
        other = _with_prior(problem, {key: v * factors.get(key, 1) for key, v in values.items()})
        found = _reweighted(problem, other, estimate) or afresh(other)
        value, error = found.log_evidence, found.log_evidence_se
        change = value - estimate.log_evidence
        rows.append(Variation(name, factors, value, error, change, found.method, not found.doubts))
    return tuple(rows)


def _reweighted(problem: Problem, other: Problem, estimate: Estimate) -> Estimate | None:
    """p'(x) = p(x) E[p'(θ) / p(θ) | x], in each replicate; or None if few draws would count."""
    if len(estimate.replicates) < 2:
        return None
    density, (u, weights) = problem.density(), pooled_draws(estimate.replicates)
    points = density.points(u)
    ratios = density.joint.penalty(points) - other.joint().penalty(points)
    shifted = softmax(ratios + np.log(weights))
    kept = effective_share(shifted) / effective_share(weights)
    if not (kept > 0.5 or (kept > 0.1 and shifted.max() < 0.02)):
        return None
    ends = np.cumsum([len(each.draws.weights) for each in estimate.replicates])
    replicates = [
        each._replace(log_evidence=each.log_evidence + logsumexp(own, b=each.draws.weights))
        for each, own in zip(estimate.replicates, np.split(ratios, ends[:-1]), strict=True)
    ]
    found = pool("reweighting", replicates)
    return None if found.doubts else found.doubting(*estimate.doubts)
