"""Large-sample approximations to ln p(x), from a single point. None is a reference."""

import numpy as np
from scipy.optimize import minimize

from emvb.arrays import Array, Rng
from emvb.bounds.posteriors import Conjugate, Transformed, log_joint
from emvb.bounds.relabelling import log_symmetrised
from emvb.bounds.rungs import APPROXIMATION, Nats, Rung
from emvb.fitting import Options, solve
from emvb.inference.density import Density
from emvb.inference.em import Ascent
from emvb.inference.gaussian_q import GaussianQ, laplace
from emvb.kernels.linalg import invert
from emvb.methods import METHODS, MOST_COORDINATES, objection
from emvb.models.labels import LabelJoint
from emvb.priors import Role
from emvb.priors.block import off_the_edge
from emvb.problem import Problem
from emvb.results import Fit

#: Laplace's approximation is left out if its Hessian would take more nanoseconds than this.
_LAPLACE_WORK = 5e9


def approximations(problem: Problem, seed: int | None, em: Fit | None = None) -> list[Rung]:
    """BIC, Laplace and Cheeseman-Stutz, as far as each exists. `em` saves fitting it again."""
    options, rungs, problem = Options(seed=seed), [], problem.collapsed
    if not problem.summable:
        return []
    if (em := em or _usable(problem, "em", options)) and em.usable and em.bic is not None:
        rungs.append(Rung(-em.bic / 2, 0.0, "BIC", APPROXIMATION))
    if mode := _usable(problem, "map", options):
        rungs += _laplace(problem.density(), mode, options.rng())
        if isinstance(joint := problem.joint(), LabelJoint) and joint.is_conjugate(problem.data):
            rungs.append(_cheeseman_stutz(problem, mode))
    return [rung for rung in rungs if np.isfinite(rung.value)]


def _usable(problem: Problem, method: str, options: Options) -> Fit | None:
    try:
        fit = None if objection(METHODS[method], problem) else solve(problem, method, options)
    except ValueError:  # Such as too few rows for a maximum of the likelihood to exist.
        return None
    return fit if fit and fit.usable else None


def _laplace(density: Density, mode: Fit, rng: Rng) -> list[Rung]:
    """A Gaussian at the mode in free coordinates, counted once for each distinct relabelling."""
    if density.joint.redundant or not density.size:
        return []
    work = (4 * density.size + 50) * density.sweep.work
    if work > _LAPLACE_WORK or density.size > MOST_COORDINATES:
        return []
    # The Jacobian keeps this mode off the edges, where MAP's own may lie.
    rough = laplace(density, density.coordinates(off_the_edge(density.blocks, mode.beliefs))[0])

    def loss(step: Array) -> tuple[float, Array]:
        value, slope = density.value_and_gradient((rough.mean + rough.root @ step)[None])
        if not np.isfinite(slope).all():
            return 1e300, 0 * step
        return -value[0], -slope[0] @ rough.root

    found = minimize(
        loss, np.zeros(density.size), jac=True, method="L-BFGS-B", options={"ftol": 1e-13}
    )
    centre = rough.mean + rough.root @ found.x
    covariance = invert(rough.root.T @ density.curvature(centre) @ rough.root)
    if not np.isfinite(covariance).all():
        return []
    gaussian = GaussianQ(centre, rough.root @ np.linalg.cholesky(covariance))
    q = Transformed(density, gaussian)
    points = q.sample(512, rng)
    copies = Nats.mean(q.log_density(points) - log_symmetrised(q, density, points, rng))
    value = -found.fun - gaussian.log_density(centre[None])[0] + density.joint.log_copies
    return [(Nats(float(value), 0.0) + copies).rung("Laplace, with symmetry", APPROXIMATION)]


def _cheeseman_stutz(problem: Problem, mode: Fit) -> Rung:
    """ln p(x, ẑ) + ln p(x | θ̂) − ln p(x, ẑ | θ̂), with ẑ the expected statistics at the mode.

    By Bayes' rule for the completed data, this is ln p(x, θ̂) − ln p(θ̂ | x, ẑ), at any θ̂ that
    gives those statistics.
    """
    density = problem.density()
    point = density.points(density.coordinates(mode.beliefs))
    statistics = Ascent(density.sweep).e_step(point).statistics
    completed = Conjugate(density, problem.joint(Role.POSTERIOR).update(statistics, point))
    value = log_joint(density, point) - completed.log_density(point)
    return Rung(float(value[0]), 0.0, "Cheeseman–Stutz", APPROXIMATION)
