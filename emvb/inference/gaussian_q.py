"""The best Gaussian q(u) for a density: ADVI's objective, climbed without its noise.

    ELBO(m, L) = E ln p(x, m + L ε) + ln |L| + (size / 2)(1 + ln 2π),    ε ~ N(0, I)

The expectation is taken over fixed draws, so that L-BFGS applies. The draws are antithetic and
whitened, which makes it exact for a Gaussian posterior. They are renewed and multiplied until new
ones no longer move the optimum, and the ELBO that is reported comes from yet others.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize

from emvb.arrays import Array, Rng
from emvb.inference.density import Density
from emvb.priors.normal import LOG_TWO_PI

MOST_DRAWS = 2**15
_WINDOW = 10
#: Monte Carlo effort stops growing when one more step would pass about this many nanoseconds.
_PATIENCE = 2e9


@dataclass(frozen=True, eq=False)
class GaussianQ:
    """u ~ N(mean, root rootᵀ), with `root` lower triangular, and diagonal for mean field."""

    mean: Array
    root: Array

    def sample(self, count: int, rng: Rng) -> Array:
        return self.mean + rng.standard_normal((count, len(self.mean))) @ self.root.T

    def log_density(self, u: Array) -> Array:
        noise = solve_triangular(self.root, (u - self.mean).T, lower=True, check_finite=False)
        return (len(self.mean) - (noise**2).sum(axis=0)) / 2 - self.entropy

    def relabelled(self, density: Density, order: Array) -> "GaussianQ":
        """With the components in a new order, which is a linear map of u."""
        points = np.vstack([self.mean, self.mean + self.root.T])
        mean, *ends = density.relabel(points, np.tile(order, (len(points), 1)))
        root = np.linalg.qr(ends - mean, mode="r").T
        return GaussianQ(mean, root * np.sign(root.diagonal()))

    @property
    def is_mean_field(self) -> bool:
        return bool(
            (np.abs(np.tril(self.root, -1)).max(axis=1) <= 1e-5 * self.root.diagonal()).all()
        )

    @property
    def entropy(self) -> float:
        return float(np.log(self.root.diagonal()).sum() + len(self.mean) * (1 + LOG_TWO_PI) / 2)


@dataclass(frozen=True, eq=False)
class Climb:
    """The end of an optimisation; `history` is (evaluations, objective on the fixed draws)."""

    q: GaussianQ
    converged: bool
    history: Array


def laplace(density: Density, centre: Array) -> GaussianQ:
    """A Gaussian with the curvature at `centre`, made no wider than a natural step anywhere."""
    steps = density.steps(centre)
    curvature = np.nan_to_num(density.curvature(centre) * np.outer(steps, steps))
    sizes, axes = np.linalg.eigh(curvature)
    covariance = axes / np.maximum(np.abs(sizes), 1) @ axes.T
    return GaussianQ(centre, steps[:, None] * np.linalg.cholesky(covariance))


def balanced_noise(count: int, size: int, rng: Rng) -> Array:
    """(count, size) draws with no odd moments and exactly the identity for their covariance."""
    half = rng.standard_normal((count // 2, size))
    half = solve_triangular(np.linalg.cholesky(half.T @ half / len(half)), half.T, lower=True).T
    return np.concatenate([half, -half])


@dataclass(frozen=True)
class Effort:
    """When ADVI stops.

    Attributes:
        settled: q is final when fitting it to new draws gains fewer nats than this.
        work: The nanoseconds to spend, as estimated from sizes; but 60 gradients are allowed.
        max_iter: A number of gradients, which replaces `work`.
    """

    settled: float
    work: float
    max_iter: int | None = None


def mean_field(q: GaussianQ) -> GaussianQ:
    """The best mean field for a Gaussian posterior, which has its conditional variances."""
    inverse = solve_triangular(q.root, np.eye(len(q.root)), lower=True)
    return GaussianQ(q.mean, np.diag((inverse**2).sum(axis=0) ** -0.5))


def optimise(
    density: Density, start: GaussianQ, full_rank: bool, effort: Effort, rng: Rng
) -> Climb:
    """Climb from `start`, whose shape also sets the scale of the search."""
    q, geometry = start if full_rank else mean_field(start), start.root
    count, values = max(32, 2 * density.size + 16), list[float]()
    work, converged = effort.work, False
    for stage in range(12):
        before, each = len(values), count * (density.sweep.work + 1000 + 300 * density.size)
        allowed = (effort.max_iter or max(before + int(work / each), 60)) - before
        if allowed < 1:
            break
        noise = balanced_noise(count, density.size, rng)
        q = _climb(density, q, geometry, noise, full_rank, allowed, effort.settled, values)
        geometry, used = q.root if full_rank else geometry, len(values) - before
        work, cheap = work - used * each, count * density.sweep.work < _PATIENCE / 50
        # Two stages can agree by luck, so cheap problems are held to more draws.
        enough = stage > 0 and (count * effort.settled >= 10 or not cheap)
        converged = bool(enough and used < allowed and values[-1] - values[before] < effort.settled)
        if converged or count >= MOST_DRAWS:
            break
        count = min(MOST_DRAWS, count * (4 if cheap else 2))
    return Climb(q, converged, np.column_stack([np.arange(len(values)), values]))


def _climb(
    density: Density,
    q: GaussianQ,
    geometry: Array,
    noise: Array,
    full_rank: bool,
    evaluations: int,
    settled: float,
    values: list[float],
) -> GaussianQ:
    """L-BFGS over the mean q.mean + geometry a and the root q.root T, with T's diagonal in logs."""
    size = density.size
    cells = np.tril_indices(size) if full_rank else np.diag_indices(size)
    on_diagonal = cells[0] == cells[1]

    def unpack(x: Array) -> tuple[GaussianQ, Array]:
        entries, factor = np.where(on_diagonal, np.exp(x[size:]), x[size:]), np.zeros((size, size))
        factor[cells] = entries
        return GaussianQ(q.mean + geometry @ x[:size], q.root @ factor), entries

    def loss(x: Array) -> tuple[float, Array]:
        trial, entries = unpack(x)
        heights, slopes = density.value_and_gradient(trial.mean + noise @ trial.root.T)
        elbo = heights.mean() + trial.entropy
        by_factor = ((slopes @ q.root).T @ noise / len(noise))[cells]
        by_entry = np.where(on_diagonal, by_factor * entries + 1, by_factor)
        gradient = np.concatenate([slopes.mean(axis=0) @ geometry, by_entry])
        sound = np.isfinite(elbo) and np.isfinite(gradient).all()
        if len(values) == first:
            values.append(elbo)
        else:
            values.append(max(values[-1], elbo) if sound else values[-1])
        # A step into overflow looks like a steep wall, from which the line search backs away.
        return (values[first] - elbo, -gradient) if sound else (1e3, np.zeros_like(x))

    first, start = len(values), np.zeros(size + len(on_diagonal))
    limits = {"maxfun": evaluations, "maxiter": evaluations, "maxcor": 30}
    options = limits | {"gtol": np.sqrt(settled / 200 / len(start)), "ftol": 1e-9}

    def stop_on_a_plateau(intermediate_result: object) -> None:
        if len(values) - first > _WINDOW and values[-1] - values[-_WINDOW] < settled / 4:
            raise StopIteration

    found = minimize(
        loss, start, jac=True, method="L-BFGS-B", options=options, callback=stop_on_a_plateau
    )
    return unpack(found.x)[0]


def estimate_elbo(
    density: Density, q: GaussianQ, rng: Rng, target: float = 0.01
) -> tuple[float, float]:
    """The ELBO on fresh draws, and its standard error: the `target`, if that is affordable."""
    ratios, count = np.empty(0), 256
    while True:
        # Antithetic pairs cancel the odd part of the log ratio, and are independent of each other.
        u = q.sample(count // 2, rng)
        pairs = density(np.concatenate([u, 2 * q.mean - u])).reshape(2, -1).mean(axis=0)
        ratios = np.append(ratios, pairs - q.log_density(u))
        error, drawn = ratios.std(ddof=1) / np.sqrt(len(ratios)), 2 * len(ratios)
        costly = drawn >= MOST_DRAWS or drawn * density.sweep.work > _PATIENCE
        if costly or (drawn * target >= 40 and not error > target):
            return float(ratios.mean()), float(error)
        count = drawn
