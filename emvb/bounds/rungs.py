"""The ladder: bounds on ln p(x), and estimates of it, from the weights w = p(x, θ) / q(θ)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp, softmax

from emvb.arrays import Array, Rng
from emvb.bounds.marginal import Draws
from emvb.bounds.posteriors import Approximation, log_joint
from emvb.bounds.relabelling import log_other_copies, log_symmetrised, symmetrising_work
from emvb.inference.density import Density
from emvb.tables import nats

LOWER, ESTIMATE, APPROXIMATION = "lower bound", "estimate", "approximation"

#: Draws come in this many independent batches, whose spread gives each standard error.
_BATCHES = 32
_MOST_EACH, _FEWEST_EACH = 128, 8
_WORK = 2e9
#: The thermodynamic integrand rises fastest near 0, so the steps are shortest there.
_TEMPERATURES = np.linspace(0, 1, 9) ** 2


@dataclass(frozen=True)
class Nats:
    """A figure and its Monte Carlo error. Sums and differences take the errors as independent."""

    value: float
    se: float

    @classmethod
    def mean(cls, values: Array) -> "Nats":
        """Of independent values."""
        return cls(float(values.mean()), float(values.std(ddof=1) / np.sqrt(values.size)))

    def __str__(self) -> str:
        return nats(self.value, self.se)

    def __add__(self, other: "Nats") -> "Nats":
        return Nats(self.value + other.value, math.hypot(self.se, other.se))

    def __sub__(self, other: "Nats") -> "Nats":
        return self + Nats(-other.value, other.se)

    def rung(self, name: str, kind: str) -> "Rung":
        return Rung(self.value, self.se, name, kind)


@dataclass(frozen=True)
class Rung(Nats):
    """A figure on the ladder, and how it stands to ln p(x)."""

    name: str
    kind: str


@dataclass(frozen=True, eq=False)
class Weights:
    """ln w for draws from q, as (batches, draws): `plain` divides by q, and `symmetric` by q′."""

    plain: Array
    symmetric: Array

    @classmethod
    def draw(cls, q: Approximation, density: Density, rng: Rng) -> "Weights":
        work = density.work + symmetrising_work(density)
        each = int(np.clip(_WORK / _BATCHES / work, _FEWEST_EACH, _MOST_EACH))
        points = q.sample(_BATCHES * each, rng)
        joint = np.nan_to_num(log_joint(density, points), nan=-np.inf, neginf=-np.inf)
        averaged = log_symmetrised(q, density, points, rng) - log_other_copies(density, points)
        under = q.log_density(points), averaged
        return cls(*((joint - height).reshape(_BATCHES, each) for height in under))

    @cached_property
    def pareto_k(self) -> float:
        """The tail index of w: below 0.5 its variance is finite, and above 0.7 it is of no use."""
        from arviz_stats.base import array_stats

        logs = self.symmetric[np.isfinite(self.symmetric)]
        if len(logs) < self.symmetric.size / 2:
            return np.inf
        # Equal weights have no tail at all: q is the posterior.
        if logs.max() - np.quantile(logs, 0.9) < 1e-6 + 1e-13 * abs(logs.max()):
            return -np.inf
        # psislw expects log-likelihoods, which it negates to make log ratios.
        return float(array_stats.psislw(-logs)[1])


def _power_mean(logs: Array, power: float) -> Array:
    """(1 / power) ln mean w^power, along the last axis."""
    return (logsumexp(power * logs, axis=-1) - np.log(logs.shape[-1])) / power


def _thermodynamic(logs: Array) -> Array:
    """ln p(x) = ∫₀¹ E_β[ln w] dβ under q w^β. The integrand rises, so a left sum falls short."""
    heights = [(softmax(beta * logs, axis=-1) * logs).sum(axis=-1) for beta in _TEMPERATURES[:-1]]
    return np.diff(_TEMPERATURES) @ np.array(heights)


def lower_bounds(weights: Weights) -> Iterator[Rung]:
    """Each is a lower bound in expectation at its own number of draws, however poor q is."""
    each = weights.symmetric.shape[1]
    recipes: dict[str, Callable[[Array], Array]] = {
        "Rényi, α = 0.5": lambda logs: _power_mean(logs, 0.5),
        "thermodynamic": _thermodynamic,
        f"importance-weighted, {each} draws": lambda logs: _power_mean(logs, 1),
    }
    for name, recipe in recipes.items():
        yield Nats.mean(recipe(weights.symmetric)).rung(name, LOWER)


def upper_estimates(
    q: Approximation, density: Density, weights: Weights, posterior: Draws | None, rng: Rng
) -> Iterator[Rung]:
    """EUBO and CUBO. Both are upper bounds, but their estimates can fall below ln p(x)."""
    logs = weights.symmetric
    if posterior is None:
        yield _jackknife(lambda w: softmax(w) @ np.nan_to_num(w), logs).rung("EUBO", ESTIMATE)
    else:
        chosen = rng.choice(len(posterior.weights), min(logs.size, 1024), p=posterior.weights)
        distinct, repeats = np.unique(chosen, return_counts=True)
        points, shares = density.points(posterior.coordinates[distinct]), repeats / len(chosen)
        ratios = log_joint(density, points) - log_symmetrised(q, density, points, rng, from_q=False)
        value = float(shares @ ratios)
        yield Rung(value, float(np.linalg.norm(shares * (ratios - value))), "EUBO", ESTIMATE)
    yield _jackknife(lambda w: _power_mean(w, 2), logs).rung("CUBO", ESTIMATE)


def _jackknife(statistic: Callable[[Array], Array], batches: Array) -> Nats:
    """A statistic of all the draws, and its error from leaving out each batch in turn."""
    others = np.array([statistic(np.delete(batches, i, 0).ravel()) for i in range(len(batches))])
    return Nats(float(statistic(batches.ravel())), float(others.std() * np.sqrt(len(batches) - 1)))
