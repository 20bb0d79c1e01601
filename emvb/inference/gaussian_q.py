"""The best Gaussian q(u) for a density: ADVI's objective, climbed without its noise.

    ELBO(m, L) = E ln p(x, m + L ε) + ln |L| + (size / 2)(1 + ln 2π),    ε ~ N(0, I)

The expectation is taken over fixed draws, so that L-BFGS applies. The draws are antithetic and
whitened, which makes it exact for a Gaussian posterior. They are renewed and multiplied until new
ones no longer move the optimum, and the ELBO that is reported comes from yet others.
"""

from dataclasses import dataclass
from functools import cached_property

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
        return GaussianQ(mean, lower_root(ends - mean))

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
    """The end of an optimisation.

    Attributes:
        history: (evaluations, 2) their numbers, and the objective on the fixed draws.
        hessian: That of ln p(x, u), averaged over the last draws.
    """

    q: GaussianQ
    converged: bool
    history: Array
    hessian: Array | None = None


def lower_root(rows: Array) -> Array:
    """The Cholesky factor of rowsᵀ rows, without the loss of digits in forming that."""
    root = np.linalg.qr(rows, mode="r").T
    return root * np.sign(root.diagonal())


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
    work, converged, hessian = effort.work, False, None
    for turn in range(12):
        each = count * (density.sweep.work + 1000 + 300 * density.size)
        allowed = (effort.max_iter or max(len(values) + int(work / each), 60)) - len(values)
        if allowed < 1:
            break
        stage = _Stage(density, q, geometry, balanced_noise(count, density.size, rng), full_rank)
        q, hessian, climbed = _climb(stage, allowed, effort.settled)
        geometry, values = q.root if full_rank else geometry, values + climbed
        work, cheap = work - len(climbed) * each, count * density.sweep.work < _PATIENCE / 50
        # Two stages can agree by luck, so cheap problems are held to more draws.
        enough = turn > 0 and (count * effort.settled >= 10 or not cheap)
        is_settled = len(climbed) < allowed and climbed[-1] - climbed[0] < effort.settled
        converged = bool(enough and is_settled)
        if converged or count >= MOST_DRAWS:
            break
        count = min(MOST_DRAWS, count * (4 if cheap else 2))
    return Climb(q, converged, np.column_stack([np.arange(len(values)), values]), hessian)


@dataclass(frozen=True, eq=False)
class _Stage:
    """The ELBO on one set of draws, as a function of x = (a, T).

    The mean is q.mean + geometry a, and the root is q.root T. T is lower triangular or diagonal,
    and its diagonal is in logarithms.
    """

    density: Density
    q: GaussianQ
    geometry: Array
    noise: Array
    full_rank: bool

    @cached_property
    def cells(self) -> tuple[Array, ...]:
        return (np.tril_indices if self.full_rank else np.diag_indices)(self.density.size)

    def unpack(self, x: Array) -> tuple[GaussianQ, Array]:
        """The Gaussian at x, and T's entries."""
        (shift, free), factor = np.split(x, [self.density.size]), np.zeros_like(self.q.root)
        factor[self.cells] = entries = np.where(np.equal(*self.cells), np.exp(free), free)
        root = self.q.root @ factor if self.full_rank else self.q.root * factor
        return GaussianQ(self.q.mean + self.geometry @ shift, root), entries

    def __call__(self, x: Array) -> tuple[float, Array, Array]:
        """The ELBO, its gradient in x, and that of ln p(x, u) at each draw."""
        (trial, entries), noise = self.unpack(x), self.noise
        offsets = noise @ trial.root.T if self.full_rank else noise * trial.root.diagonal()
        heights, slopes = self.density.value_and_gradient(trial.mean + offsets)
        if self.full_rank:
            by_entry = ((slopes @ self.q.root).T @ noise)[self.cells] / len(noise)
        else:
            by_entry = self.q.root.diagonal() * (slopes * noise).mean(axis=0)
        by_entry = np.where(np.equal(*self.cells), by_entry * entries + 1, by_entry)
        gradient = np.concatenate([slopes.mean(axis=0) @ self.geometry, by_entry])
        return heights.mean() + trial.entropy, gradient, slopes


def _climb(stage: _Stage, evaluations: int, settled: float) -> tuple[GaussianQ, Array, list[float]]:
    """L-BFGS from x = 0. Returns the best q, the average Hessian there (which by Stein's identity
    is E[gradient εᵀ] root⁻¹), and the best ELBO so far at each evaluation."""
    start, values = np.zeros(stage.density.size + len(stage.cells[0])), list[float]()
    best, best_slopes = start, stage.noise

    def loss(x: Array) -> tuple[float, Array]:
        nonlocal best, best_slopes
        elbo, gradient, slopes = stage(x)
        sound = np.isfinite(elbo) and np.isfinite(gradient).all()
        if is_best := not values or (sound and elbo > values[-1]):
            best, best_slopes = x.copy(), slopes
        values.append(elbo if is_best else values[-1])
        # A step into overflow looks like a steep wall, from which the line search backs away.
        return (values[0] - elbo, -gradient) if sound else (1e3, np.zeros_like(x))

    def stop_on_a_plateau(_: Array) -> None:
        if len(values) > _WINDOW and values[-1] - values[-_WINDOW] < settled / 4:
            raise StopIteration

    limits = {"maxfun": evaluations, "maxiter": evaluations, "maxcor": 30}
    options = limits | {"gtol": np.sqrt(settled / 200 / len(start)), "ftol": 1e-9}
    minimize(loss, start, jac=True, method="L-BFGS-B", options=options, callback=stop_on_a_plateau)
    q, pull = stage.unpack(best)[0], stage.noise.T @ best_slopes / len(stage.noise)
    return q, solve_triangular(q.root.T, np.nan_to_num(pull)), values


def estimate_elbo(
    density: Density, q: GaussianQ, rng: Rng, target: float = 0.01, hessian: Array | None = None
) -> tuple[float, float]:
    """The ELBO on fresh draws, and its standard error: the `target`, if that is affordable.

    Antithetic pairs cancel the odd part of ln p(x, u). Most of the rest is quadratic, and has a
    known mean: q's own, and with a `hessian` also the correlations that a mean field leaves out.
    """
    size = len(q.mean)
    links = np.zeros((size, size)) if hessian is None else q.root.T @ hessian @ q.root
    np.fill_diagonal(links, 0)
    ratios, controls, count = np.empty(0), np.empty(0), 256
    while True:
        noise = rng.standard_normal((count // 2, size))
        offsets = noise @ q.root.T
        pairs = density(q.mean + np.concatenate([offsets, -offsets])).reshape(2, -1).mean(axis=0)
        ratios = np.append(ratios, pairs + q.entropy + (np.vecdot(noise, noise) - size) / 2)
        controls = np.append(controls, np.vecdot(noise @ links, noise) / 2)
        # The plain estimate is the better one if the Hessian is mostly noise.
        terms = min(ratios, ratios - controls, key=np.var)
        error, drawn = terms.std(ddof=1) / np.sqrt(len(terms)), 2 * len(terms)
        # Few draws can miss a long tail, so they must meet the target with more to spare.
        is_met = not error > target * min(1, drawn * target / 40) ** 0.5
        if is_met or drawn >= MOST_DRAWS or drawn * density.work > _PATIENCE:
            return float(terms.mean()), float(error)
        count = drawn
