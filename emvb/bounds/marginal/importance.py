"""Importance and bridge sampling within one chamber, which count every relabelling at no cost."""

import math
from dataclasses import replace

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logsumexp, softmax, stdtrit

from emvb.arrays import Array, Rng
from emvb.bounds.marginal.coordinates import CALL_WORK, point_work, rounding_doubts
from emvb.bounds.marginal.modes import find_modes, laplace_work
from emvb.bounds.marginal.proposal import Proposal
from emvb.bounds.marginal.replicates import (
    ROUND,
    Draws,
    Effort,
    Estimate,
    Replicate,
    Sampler,
    draws_kept,
    effective_share,
    equally_weighted,
    pooled_draws,
    replicate,
)
from emvb.bounds.marginal.symmetry import Chamber, relabel_gaussian
from emvb.inference.density import Density
from emvb.problem import Problem

NAME = "importance"
#: With a smaller effective share of its draws, the proposal may well have missed some of the mass.
_NEARLY_GAUSSIAN = 0.4


def _log_ratios(chamber: Chamber, proposal: Proposal, u: Array) -> Array:
    """ln of copies × p(x, u) / q(u) inside the chamber, whose mean under q is p(x)."""
    logs = chamber.density(u) - proposal.log_density(u) + chamber.log_copies
    return np.where(chamber.contains(u), logs, -np.inf)


def importance(problem: Problem, effort: Effort, rng: Rng) -> Estimate | None:
    """Sample from t distributions at the modes. It suits large n, where those are Gaussian."""
    density = problem.density()
    if 2 * laplace_work(density) > effort.work:
        return None
    modes = find_modes(problem, effort.work / 2, rng)
    count = 100 + 4 * density.size
    chamber = Chamber.around(density, equally_weighted(modes[0].sample(count, rng)))
    folded = [relabel_gaussian(density, q, chamber.orders(q.mean[None])[0]) for q in modes]
    centres, scales = map(np.array, zip(*folded, strict=True))
    masses = density(centres) + [q.entropy for q in modes]
    weights = 0.95 * softmax(masses) + 0.05 / len(modes)
    if not np.isfinite(weights).all():
        return None
    proposal = Proposal(weights, centres, scales)

    def run(count: int, own: Rng) -> Replicate:
        logs = _log_ratios(chamber, proposal, u := proposal.sample(count, own))
        kept = slice(draws_kept(density.size))
        draws = Draws(u[kept], np.nan_to_num(softmax(logs[kept])))
        return Replicate(float(logsumexp(logs) - np.log(count)), count, draws)

    each, spent = (
        point_work(density) + proposal.work,
        min(effort.work / 2, 4 * laplace_work(density)),
    )
    first = int(np.clip(1e7 / each, 16, 256))
    sampler = Sampler(NAME, run, 4 * CALL_WORK, each, first, 8, 2**20 // density.size)
    if (estimate := replicate(sampler, effort.after(spent), rng)) is None:
        return None
    estimate = replace(estimate, work=estimate.work + spent).doubting(
        *rounding_doubts(density, rng)
    )
    if estimate.replicates:
        share = effective_share(pooled_draws(estimate.replicates).weights)
        if not share >= _NEARLY_GAUSSIAN:
            return estimate.doubting(
                f"the posterior is far from Gaussian ({share:.0%} of the draws are effective), "
                "so importance sampling may have missed some of it"
            )
    return estimate


def bridge(density: Density, estimate: Estimate, effort: Effort, rng: Rng) -> Estimate | None:
    """Meng and Wong's (1996) estimate, from another route's draws but not from its value.

    Half of the replicates shape the proposal. The other half are the posterior's side of the
    bridge, and their error is taken between replicates, since draws within one are related.
    """
    shaping, held = estimate.replicates[::2], estimate.replicates[1::2]
    if len(held) < ROUND // 2:
        return None
    (u, weights), (others, their_weights) = pooled_draws(shaping), pooled_draws(held)
    count = len(others)
    cost = 2 * count * (point_work(density) + 10 * density.size**2)
    if (
        cost > effort.work
        or len(u) < 20 * density.size
        or not np.isfinite([u.sum(), others.sum()]).all()
    ):
        return None
    if rounding_doubts(density, rng):
        return None
    chamber = Chamber.around(density, Draws(u, weights))
    proposal = Proposal.fit(Draws(chamber.fold(u), weights), rng)
    posterior = _log_ratios(chamber, proposal, chamber.fold(others))
    proposed = _log_ratios(chamber, proposal, proposal.sample(count, rng))

    def imbalance(value: float) -> float:
        return expit(proposed - value).mean() - their_weights @ expit(value - posterior)

    low, high = estimate.log_evidence - 100, estimate.log_evidence + 100
    if not imbalance(low) > 0 > imbalance(high):
        return None
    value = brentq(imbalance, low, high)
    forth, back = expit(proposed - value), expit(value - posterior)
    # With so little overlap the two sides' spreads would understate the error.
    if forth.sum() < 30:
        return None
    starts = np.cumsum([0, *(len(each.draws.weights) for each in held[:-1])])
    between = np.add.reduceat(their_weights * (back - forth.mean()), starts)
    variance = forth.var() / count + between @ between * len(held) / (len(held) - 1)
    error = math.sqrt(variance) / forth.mean() * stdtrit(len(held) - 1, 0.975) / 1.96
    return Estimate("bridge", value, float(error), work=cost)
