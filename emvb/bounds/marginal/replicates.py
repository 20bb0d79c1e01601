"""Independent unbiased estimates of p(x): how many to make, and what their spread says."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax, stdtrit

from emvb.arrays import Array, Rng
from emvb.errors import InputError
from emvb.inference.threads import available_threads

#: Replicates in a round. With many fewer, their spread says little about the error.
ROUND = 24
#: Rounds are sized for this share of the target error, so that one more is seldom needed.
_AIM = 0.8
_MOST_GROWTH = 4
#: Replicates this many times smaller than the latest add little but their long tails.
_OUTGROWN = 8
#: Above this variance of one replicate's logarithm, their mean rests on values too rare to be seen.
_MOST_SCATTER = 1.0
#: Threads pay only for replicates of this many nanoseconds, which are mostly spent in kernels.
_WORTH_A_THREAD = 5e7


@dataclass(frozen=True)
class Effort:
    """How hard to try.

    Attributes:
        work: The nanoseconds to spend, as estimated from sizes, so that load changes no answer.
        deadline: When to give up regardless, on `time.monotonic`'s clock.
        patient: Whether to go on when the target is out of reach.
    """

    target_se: float
    work: float
    deadline: float
    threads: int
    patient: bool = True

    @classmethod
    def of(cls, target_se: float, budget: float, threads: int | None) -> "Effort":
        """From a budget in seconds. The deadline leaves room for compiling, and for a busy host."""
        for name, value in {"target_se": target_se, "budget": budget}.items():
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf:
                raise InputError(f"{name} must be a positive number, not {value!r}")
        deadline = time.monotonic() + 4 * budget + 30
        return cls(target_se, budget * 1e9, deadline, threads or available_threads())

    def share(self, fraction: float) -> "Effort":
        return replace(self, work=self.work * fraction)

    def after(self, spent: float) -> "Effort":
        return replace(self, work=self.work - spent)

    @property
    def overdue(self) -> bool:
        return time.monotonic() > self.deadline


class Draws(NamedTuple):
    """Posterior draws (count, size) in a `Density`'s coordinates, and weights that sum to 1."""

    coordinates: Array
    weights: Array


class Replicate(NamedTuple):
    """One run: ln of an unbiased estimate of p(x), its number of particles, and some of those."""

    log_evidence: float
    particles: int
    draws: Draws


@dataclass(frozen=True, eq=False)
class Estimate:
    """What one route makes of ln p(x).

    Attributes:
        doubts: Reasons not to trust it.
        work: The nanoseconds of `Effort.work` that it took.
    """

    method: str
    log_evidence: float
    log_evidence_se: float
    doubts: tuple[str, ...] = ()
    replicates: Sequence[Replicate] = field(default=(), repr=False)
    work: float = 0.0

    def doubting(self, *doubts: str) -> "Estimate":
        return replace(self, doubts=(*self.doubts, *doubts))


class Sampler(NamedTuple):
    """A stochastic route.

    Attributes:
        run: `run(replicates, particles, rng)` makes that many replicates of that size.
        overhead, each: A replicate takes about overhead + particles × each nanoseconds.
        first, least, most: A replicate's particles: in the first round, and their limits.
        batch: How many particles one run may take at once, if that saves overhead.
    """

    name: str
    run: Callable[[int, int, Rng], list[Replicate]]
    overhead: float
    each: float
    first: int
    least: int
    most: int
    batch: int = 0

    def affordable(self, work: float) -> int:
        """The most particles for each replicate of a round."""
        return int(min((work / ROUND - self.overhead) / self.each, self.most))


def replicate(sampler: Sampler, effort: Effort, rng: Rng) -> Estimate | None:
    """Rounds of replicates, until the error meets the target or the work runs out.

    Returns None if not even one round is affordable.
    """
    particles = min(sampler.first, max(sampler.affordable(effort.work / 4), sampler.least))
    if sampler.affordable(effort.work) < particles:
        return None
    kept: list[Replicate] = []
    spent = 0.0
    while True:
        cost = sampler.overhead + particles * sampler.each
        # A stop that hangs on one round's own spread would favour spreads that are low by luck.
        wanted = effort.target_se if kept else effort.target_se / 2
        fresh = _round(
            sampler, particles, effort, cost > _WORTH_A_THREAD and not sampler.batch, rng
        )
        kept = [each for each in kept if each.particles * _OUTGROWN > particles or not fresh]
        kept, spent = kept + fresh, spent + ROUND * cost
        if len(kept) < 2:
            return None
        estimate = replace(pool(sampler.name, kept), work=spent)
        error, so_far = estimate.log_evidence_se, sum(each.particles for each in kept)
        if error <= wanted and not estimate.doubts:
            return estimate
        needed = so_far * (min(error / (_AIM * effort.target_se), 100) ** 2 - 1) / ROUND
        # Doubts call for larger replicates, and a near miss only for a few more particles.
        growth = np.clip(
            needed / particles, _MOST_GROWTH if estimate.doubts else 0.25, _MOST_GROWTH
        )
        room = sampler.affordable(effort.work - spent)
        hopeless = needed > 3 * room and not effort.patient
        if room < max(particles / 4, sampler.least) or hopeless or effort.overdue:
            return estimate
        particles = int(np.clip(particles * growth, sampler.least, room))


def _round(
    sampler: Sampler, particles: int, effort: Effort, threaded: bool, rng: Rng
) -> list[Replicate]:
    @np.errstate(all="ignore")
    def run(size: int, own: Rng) -> list[Replicate]:
        return [] if effort.overdue else sampler.run(size, particles, own)

    together = max(sampler.batch // particles, 1)
    sizes = np.diff([*range(0, ROUND, together), ROUND]).tolist()
    with ThreadPoolExecutor(effort.threads if threaded else 1) as threads:
        return [each for made in threads.map(run, sizes, rng.spawn(len(sizes))) for each in made]


def pool(method: str, replicates: Sequence[Replicate]) -> Estimate:
    """The mean on the scale of p(x), each replicate weighted by its particles.

    A replicate's relative variance is taken to be c / particles. The estimate of c is the larger
    of those from the ratios and from their logarithms, since a right-skewed sample that lacks its
    high values understates the first. The error is then widened so that ±1.96 of it is Student's
    95% interval.
    """
    logs = np.array([each.log_evidence for each in replicates])
    sizes = np.array([each.particles for each in replicates])
    mean, freedom = float(logsumexp(logs, b=sizes / sizes.sum())), len(logs) - 1
    if not math.isfinite(mean):
        return Estimate(method, math.nan, math.inf, ("no particle could explain the data",))
    # A replicate that lost every particle counts as one that is far too low.
    gaps = np.maximum(logs - mean, -100)
    c = max(sizes @ np.expm1(gaps) ** 2, sizes @ gaps**2) / freedom
    error = math.sqrt(c / sizes.sum()) * stdtrit(freedom, 0.975) / 1.96
    estimate = Estimate(method, mean, max(float(error), 1e-14 * abs(mean)), (), replicates)
    if len(logs) < ROUND:
        return estimate.doubting(f"only {len(logs)} replicates were finished in time")
    if c / sizes.max() > _MOST_SCATTER or shares(replicates).max() > 0.25:
        return estimate.doubting(
            f"the replicates disagree, by up to {np.ptp(logs):.3g} nats, so the estimate is "
            "probably too low"
        )
    return estimate


def shares(replicates: Sequence[Replicate]) -> Array:
    """Each replicate's share of the pooled estimate."""
    return softmax([each.log_evidence + math.log(each.particles) for each in replicates])


def pooled_draws(replicates: Sequence[Replicate]) -> Draws:
    """The draws of all the replicates, weighted for the posterior."""
    pairs = zip(shares(replicates), replicates, strict=True)
    weights = np.concatenate([share * each.draws.weights for share, each in pairs])
    return Draws(np.concatenate([each.draws.coordinates for each in replicates]), weights)


def effective_share(weights: Array) -> float:
    """The effective sample size, as a share of the actual one."""
    return float(weights.mean() ** 2 / (weights**2).mean())


def largest_power(logs: Array, most: float, kept: float) -> float:
    """The power, up to `most`, at which the weights that are not 0 have effective share `kept`."""
    gaps = logs[np.isfinite(logs)] - logs.max()
    if effective_share(np.exp(most * gaps)) >= kept:
        return most
    low, high = np.log(most) - 200, np.log(most)
    for _ in range(20):
        middle = (low + high) / 2
        enough = effective_share(np.exp(np.exp(middle) * gaps)) >= kept
        low, high = (middle, high) if enough else (low, middle)
    return float(np.exp(low))


def resample(weights: Array, count: int, rng: Rng) -> Array:
    """Indices by systematic resampling."""
    cumulative = np.cumsum(weights)
    return np.searchsorted(cumulative, (np.arange(count) + rng.random()) * (cumulative[-1] / count))


def equally_weighted(coordinates: Array) -> Draws:
    return Draws(coordinates, np.full(len(coordinates), 1 / len(coordinates)))


def draws_kept(size: int, replicates: int = ROUND) -> int:
    """How many draws each replicate keeps: some thousands in all, unless they are very long."""
    return max(1, min(4096, 2**21 // max(size, 1)) // replicates)
