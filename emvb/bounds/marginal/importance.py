"""Importance and bridge sampling within one chamber, which count every relabelling at no cost."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logsumexp, softmax, stdtrit

from emvb.arrays import Array, Rng
from emvb.bounds.marginal.conditioned import Conditioned
from emvb.bounds.marginal.coordinates import CALL_WORK, prior_draws, rounding_doubts
from emvb.bounds.marginal.modes import (
    find_modes,
    laplace_work,
    mirrors,
    twin_orders,
    twins,
    variational_optimum,
)
from emvb.bounds.marginal.proposal import Proposal, Variational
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
    largest_power,
    pooled_draws,
    replicate,
)
from emvb.bounds.marginal.symmetry import Chamber
from emvb.inference import gaussian_q
from emvb.inference.density import Density
from emvb.problem import Problem

NAME, BRIDGE = "importance", "bridge"
NOT_GAUSSIAN = "the posterior is far from Gaussian"
#: With a smaller effective share of its draws, the proposal may well have missed some of the mass.
_NEARLY_GAUSSIAN = 0.4
_NEARLY_EXACT = 0.85
_ADAPTATIONS = 5
_DEFENSIVE = 0.1


class _Design(NamedTuple):
    """A proposal, mixed with a little of the prior so that no weight is unbounded."""

    chamber: Chamber
    proposal: Proposal | Variational | Conditioned

    def sample(self, count: int, rng: Rng) -> Array:
        u, defensive = self.proposal.sample(count, rng), rng.random(count) < _DEFENSIVE
        if defensive.any():
            density = self.chamber.density
            u[defensive] = self.chamber.fold(prior_draws(density, int(defensive.sum()), rng))
        return u

    def log_ratios(self, u: Array) -> Array:
        """ln of copies × p(x, u) / q(u) inside the chamber, whose mean under q is p(x)."""
        likelihood, prior = self.chamber.density.terms(u)
        prior = prior + self.chamber.log_copies
        own = np.log1p(-_DEFENSIVE) + self.proposal.log_density(u)
        logs = likelihood + prior - np.logaddexp(own, np.log(_DEFENSIVE) + prior)
        return np.where(self.chamber.contains(u) & ~np.isnan(logs), logs, -np.inf)

    @property
    def work(self) -> float:
        return self.chamber.density.work + self.proposal.work


def _efficiency(weights: Array) -> float:
    """The effective share among the draws that count, since those outside the chamber only cost."""
    return effective_share(weights[weights > 0]) if (weights > 0).any() else 0.0


def _from_vb(problem: Problem, work: float, rng: Rng) -> _Design | None:
    """VB's posterior, if it is nearly exact. It alone copes with hundreds of coordinates."""
    if problem.lifted or (fitted := variational_optimum(problem, work / 2, rng)) is None:
        return None
    q = Variational(density := problem.density(), fitted.beliefs)
    u = q.sample(int(np.clip(work / 2 / (density.work + q.work), 32, 512)), rng)
    if twin_orders(density, centre := u.mean(axis=0)) != [] or mirrors(density, centre) != []:
        return None
    design = _Design(Chamber.around(density, equally_weighted(u)), q)
    return design if _efficiency(softmax(design.log_ratios(u))) > _NEARLY_EXACT else None


def _conditioned(problem: Problem, work: float, rng: Rng) -> _Design | None:
    """For a lifted joint whose z can be drawn given θ."""
    if (q := Conditioned.of(problem, work / 2, rng)) is None or 400 * q.work > work:
        return None
    design = _Design(Chamber.around(q.density, equally_weighted(q.sample(8, rng))), q)
    return _adapted(design, work / 2, rng, len(q.theta), q.refitted)


def _from_modes(problem: Problem, work: float, rng: Rng) -> _Design | None:
    """A part at each mode, with the curvature there and about its share of the mass."""
    density = problem.density()
    # Fitting a full-rank Gaussian takes at least 60 gradients, each on two draws a coordinate.
    fitting = 120 * density.size * density.work * problem.lifted
    if laplace_work(density) > work / 2 or fitting > 2 * work:
        return None
    modes = find_modes(problem, work / 2, rng)
    if problem.lifted:  # The joint mode of θ and z is far from their mass.
        rough = gaussian_q.Effort(0.2, work / 2)
        modes = [gaussian_q.optimise(density, modes[0], True, rough, rng).q]
    if (copies := twins(density, modes[0], work / 4)) is None:
        return None
    modes += copies
    heights = density(np.array([q.mean for q in modes]))
    if not np.isfinite(heights).all():
        return None
    near = modes[0].sample(100 + 4 * density.size, rng)
    chamber = Chamber.around(density, equally_weighted(near))
    folded = [q.relabelled(density, chamber.orders(q.mean[None])[0]) for q in modes]
    weights = 0.95 * softmax(heights + np.array([q.entropy for q in modes])) + 0.05 / len(modes)
    centres, scales = zip(*((q.mean, q.root @ q.root.T) for q in folded), strict=True)
    design = _Design(chamber, Proposal(weights, np.array(centres), np.array(scales)))
    # A refitted proposal has too few parts to keep every twin.
    return design if copies else _adapted(design, work / 2, rng, density.size, Proposal.fit)


def _adapted(
    design: _Design, work: float, rng: Rng, size: int, fit: Callable[[Draws, Rng], Any]
) -> _Design:
    """The best of a few proposals, each `fit` in `size` coordinates to the one before's draws."""
    best, best_share = design, 0.0
    count = int(min(work / design.work / _ADAPTATIONS, 2000 + 20 * size**2, 2**22 // size))
    for _ in range(_ADAPTATIONS if count > 2 * size**2 + 100 else 0):
        logs = design.log_ratios(u := design.sample(count, rng))
        if (share := _efficiency(softmax(logs))) > best_share:
            best, best_share = design, share
        if not share < _NEARLY_EXACT:
            break
        # Flattened weights move the proposal part of the way, so that no few draws dictate it.
        weights = softmax(logs * largest_power(logs, 1.0, 0.3))
        design = design._replace(proposal=fit(Draws(u[weights > 0], weights[weights > 0]), rng))
    return best


def importance(problem: Problem, effort: Effort, rng: Rng) -> Estimate | None:
    """Sample near the best optima. It suits large n, where nothing else has any mass."""
    density = problem.density()
    design = (
        _from_vb(problem, effort.work / 8, rng)
        or _conditioned(problem, effort.work / 3, rng)
        or _from_modes(problem, effort.work / 3, rng)
    )
    if design is None:
        return None
    spent = min(effort.work / 3, 1000 * laplace_work(density))

    def one(u: Array, logs: Array) -> Replicate:
        kept = slice(draws_kept(density.size))
        draws = Draws(u[kept], np.nan_to_num(softmax(logs[kept])))
        return Replicate(float(logsumexp(logs) - np.log(len(u))), len(u), draws)

    def run(replicates: int, count: int, own: Rng) -> list[Replicate]:
        logs = design.log_ratios(u := design.sample(replicates * count, own))
        return list(map(one, np.split(u, replicates), np.split(logs, replicates)))

    each, most = design.work, max(2**20 // density.size, 16)
    first, batch = int(np.clip(3e7 / each, 16, 256)), min(int(1e9 / each) + 1, most)
    sampler = Sampler(NAME, run, CALL_WORK, each, first, 8, most, batch)
    if (estimate := replicate(sampler, effort.after(spent), rng)) is None:
        return None
    doubts = rounding_doubts(density, rng)
    if density.joint.redundant:
        doubts.append("the posterior has a continuous symmetry, of which this route sees one point")
    share = _efficiency(pooled_draws(estimate.replicates).weights) if estimate.replicates else 0
    if not share >= _NEARLY_GAUSSIAN:
        doubts.append(
            f"{NOT_GAUSSIAN} (only {share:.0%} of the draws are effective), so "
            "importance sampling may have missed some of it"
        )
    return replace(estimate, work=estimate.work + spent).doubting(*doubts)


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
    cost = 2 * count * (density.work + 10 * density.size**2)
    if (
        cost > effort.work
        or len(u) < 20 * density.size
        or not np.isfinite([u.sum(), others.sum()]).all()
    ):
        return None
    if density.joint.redundant or rounding_doubts(density, rng):
        return None
    chamber = Chamber.around(density, Draws(u, weights))
    design = _Design(chamber, Proposal.fit(Draws(chamber.fold(u), weights), rng))
    posterior = design.log_ratios(chamber.fold(others))
    proposed = design.log_ratios(design.sample(count, rng))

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
    return Estimate(BRIDGE, value, float(error), work=cost)
