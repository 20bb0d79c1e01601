"""Tempered SMC, through the densities p(u) p(x | u)^β from β = 0 to 1.

A pilot run chooses the temperatures and tunes the moves. The replicates then follow its plan
unchanged, because a run that adapts to its own particles is biased in a way no spread reveals.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from emvb.arrays import Array, Rng
from emvb.bounds.marginal.coordinates import CALL_WORK, prior_draws, rounding_doubts
from emvb.bounds.marginal.proposal import Proposal
from emvb.bounds.marginal.replicates import (
    ROUND,
    Draws,
    Effort,
    Estimate,
    Replicate,
    Sampler,
    draws_kept,
    equally_weighted,
    largest_power,
    replicate,
    resample,
)
from emvb.bounds.marginal.symmetry import Chamber
from emvb.inference.density import Density
from emvb.inference.sweep import Sweep
from emvb.priors.distribution import IMPOSSIBLE, reveal
from emvb.problem import Problem

NAME = "tempered-smc"
#: Each rise in β keeps this share of the effective particles.
_KEPT = 0.7
_LEAPFROGS = 5
#: Replicates are moved together, up to this many particles.
_BATCH = 4096
_MOST_MOVES = 12
#: A stage's moves stop when the particles' likelihoods are this little correlated with the old.
_FORGOTTEN = 0.15


class _Particles(NamedTuple):
    """Points, and the tempered density at each."""

    u: Array
    heights: Array


@dataclass(frozen=True, eq=False)
class Stage:
    """One temperature and its Metropolis-Hastings moves, none of which leaves the chamber.

    Attributes:
        strides: For each move, the step of a Hamiltonian trajectory, or 0 for an independent jump.
    """

    beta: float
    chamber: Chamber
    proposal: Proposal
    strides: tuple[float, ...] = ()

    def tempered(self) -> Density:
        """Rows with β times their frequencies. Its slope only steers moves, so it need not be
        exact, as it is not where rows share their latent variables."""
        sweep = self.chamber.density.sweep
        data = replace(sweep.data, weights=self.beta * sweep.data.frequencies())
        return Density(Sweep(sweep.joint, data, sweep.threads))

    def heights(self, u: Array) -> Array:
        """ln p(u) + β ln p(x | u)."""
        likelihood, prior = self.chamber.density.terms(u)
        return prior + self.beta * likelihood

    def move(self, u: Array, rng: Rng) -> Array:
        density, u = self.tempered(), self.chamber.fold(u)
        particles = _Particles(u, self.heights(u))
        for stride in self.strides:
            particles, _ = self.step(density, particles, stride, rng)
        return particles.u

    def step(
        self, density: Density, old: _Particles, stride: float, rng: Rng
    ) -> tuple[_Particles, float]:
        """One move of each particle, and the share that were accepted."""
        if stride:
            new, correction = self._trajectory(density, old.u, stride, rng)
        else:
            u = self.proposal.sample(len(old.u), rng)
            new = _Particles(u, self.heights(u))
            correction = self.proposal.log_density(old.u) - self.proposal.log_density(u)
        taken = new.heights - old.heights + correction > -rng.exponential(size=len(old.u))
        taken &= self.chamber.contains(new.u)
        u = np.where(taken[:, None], new.u, old.u)
        return _Particles(u, np.where(taken, new.heights, old.heights)), float(taken.mean())

    def _trajectory(
        self, density: Density, u: Array, stride: float, rng: Rng
    ) -> tuple[_Particles, Array]:
        """Leapfrog steps, and the fall in kinetic energy. Steps vary, to suit narrow places too."""
        root = np.linalg.cholesky(np.tensordot(self.proposal.weights, self.proposal.scales, 1))
        steps = stride * np.exp(rng.uniform(-1, 0.5, (len(u), 1)))
        first = rng.standard_normal(u.shape)
        momenta = first + steps / 2 * (density.value_and_gradient(u)[1] @ root)
        for remaining in reversed(range(_LEAPFROGS)):
            u = u + steps * momenta @ root.T
            _, slopes = density.value_and_gradient(u)
            momenta = momenta + steps / (1 if remaining else 2) * (slopes @ root)
        return _Particles(u, self.heights(u)), (first**2 - momenta**2).sum(axis=1) / 2

    def work(self, particles: int) -> float:
        """Roughly the nanoseconds that the stage takes."""
        one = CALL_WORK + particles * self.chamber.density.work
        jump = one + CALL_WORK + 2 * particles * self.proposal.work
        return 3 * one + sum(1.3 * (_LEAPFROGS + 1) * one if s else jump for s in self.strides)


def log_likelihoods(density: Density, u: Array) -> Array:
    return reveal(density.terms(u)[0])


def rises(stages: list[Stage]) -> list[tuple[Stage, float]]:
    """Each stage, and the rise in β that leads to it."""
    return list(zip(stages, np.diff([0, *(stage.beta for stage in stages)]), strict=True))


def plan(density: Density, effort: Effort, rng: Rng) -> tuple[list[Stage], float] | None:
    """The stages, and the work that it took to find them; or None if that is too much."""
    likely_stages = 2 + np.sqrt(density.size) * np.log1p(density.sweep.data.n) / 2
    affordable = effort.work / (likely_stages * 30 * density.work)
    count = int(min(affordable, 500 + 150 * density.size))
    if count < 50 + 5 * density.size:
        return None
    u, stages, spent = prior_draws(density, count, rng), list[Stage](), 0.0
    beta, stride = 0.0, density.size**-0.25
    while beta < 1:
        likelihoods = log_likelihoods(density, u)
        if spent > 2 * effort.work or effort.overdue or not np.isfinite(likelihoods).any():
            return None
        rise = largest_power(likelihoods, 1 - beta, _KEPT)
        beta = 1.0 if rise == 1 - beta else beta + rise
        weights = softmax(rise * likelihoods)
        u, weights = u[weights > 0], weights[weights > 0]
        chamber = Chamber.around(density, Draws(u, weights))
        u = chamber.fold(u)
        stage = Stage(beta, chamber, Proposal.fit(Draws(u, weights), rng))
        stage, u, stride = _tune(stage, u[resample(weights, count, rng)], stride, rng)
        stages.append(stage)
        spent += 1.2 * stage.work(count)
    return stages, spent


def _tune(stage: Stage, u: Array, stride: float, rng: Rng) -> tuple[Stage, Array, float]:
    """Add moves until the particles forget where they were: jumps, and trajectories if need be."""
    density, strides = stage.tempered(), list[float]()
    particles, jumps_taken = _Particles(u, stage.heights(u)), 1.0
    before = particles.heights.argsort().argsort()
    while len(strides) < _MOST_MOVES:
        jump = jumps_taken > 0.3 or strides[-1] > 0
        strides.append(0.0 if jump else stride)
        particles, taken = stage.step(density, particles, strides[-1], rng)
        jumps_taken = taken if jump else jumps_taken
        stride *= 1 if jump else np.exp(taken - 0.6)
        if np.corrcoef(before, particles.heights.argsort().argsort())[0, 1] < _FORGOTTEN:
            break
    return replace(stage, strides=tuple(strides)), particles.u, stride


def tempered_smc(problem: Problem, effort: Effort, rng: Rng) -> Estimate | None:
    """Replicates of the planned run: reweight, resample and move at each temperature."""
    density = problem.density()
    if (planned := plan(density, effort.share(0.2), rng)) is None:
        return None
    stages, spent = planned

    def run(replicates: int, count: int, own: Rng) -> list[Replicate]:
        u, values = prior_draws(density, replicates * count, own), np.zeros(replicates)
        for stage, rise in rises(stages):
            logs = rise * log_likelihoods(density, u).reshape(replicates, count)
            values += logsumexp(logs, axis=1) - np.log(count)
            weights = softmax(np.maximum(logs, IMPOSSIBLE), axis=1)
            chosen = [i * count + resample(each, count, own) for i, each in enumerate(weights)]
            u = stage.move(u[np.concatenate(chosen)], own)
        kept = u.reshape(replicates, count, -1)[:, own.permutation(count)[: draws_kept(u.shape[1])]]
        return [Replicate(v, count, equally_weighted(d)) for v, d in zip(values, kept, strict=True)]

    calls, with_one = (sum(stage.work(count) for stage in stages) for count in (0, 1))
    each, most = with_one - calls + calls / _BATCH, 2**20 // density.size
    sampler = Sampler(NAME, run, calls / ROUND, each, 128, 16, most, min(_BATCH, most))
    if (estimate := replicate(sampler, effort.after(spent), rng)) is None:
        return None
    return replace(estimate, work=estimate.work + spent).doubting(*rounding_doubts(density, rng))
