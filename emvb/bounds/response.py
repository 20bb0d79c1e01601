"""Linear response: posterior variances from how far q moves when the posterior is tilted.

Multiply the posterior by exp(tᵀu). Its mean moves by Cov(u) t, exactly. A variational q, whose mean
is usually good, moves by H⁻¹ t, where H is the curvature of ln p(x, u) averaged over q with z
summed out. So H⁻¹ estimates Cov(u), and restores what factorising over z or over coordinates took
away (after Giordano, Broderick and Jordan, 2015, with q's location as the part that responds).
"""

import math
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.inference.density import Density
from emvb.kernels.linalg import invert, whiten
from emvb.methods import MOST_COORDINATES
from emvb.priors import Beliefs
from emvb.priors.supports import flatten
from emvb.results import Fit

#: Draws are added until the curvature has this relative error, within a number and nanoseconds.
_NOISE, _MOST_DRAWS, _WORK = 0.005, 4000, 3e9


class Response(NamedTuple):
    """The corrected standard deviations, and KL(q ‖ the corrected q) if both were Gaussian."""

    deviations: Parameters
    divergence: float


class _Regression(NamedTuple):
    """The slopes of ln p(x, u) regressed on draws of u, in coordinates where those are white.

    Attributes:
        white: (draws, size) the `points` in those coordinates.
        curvature: (size, size) H.
        noise: Roughly the relative standard error of H's smallest eigenvalue.
    """

    points: Beliefs
    white: Array
    curvature: Array
    noise: float


def _regress(density: Density, points: Beliefs) -> _Regression | None:
    u = density.locate(points)
    _, slopes = density.value_and_gradient(u)
    if len(u) < 2 * density.size or not np.isfinite(slopes).all():
        return None
    centred = u - u.mean(axis=0)
    factor, _ = whiten(centred.T @ centred / len(u))
    if not np.isfinite(factor).all():
        return None
    white, slopes = centred @ factor.T, np.linalg.solve(factor.T, slopes.T)
    pull = slopes @ white / len(u)
    curvature, scatter = -(pull + pull.T) / 2, (slopes - pull @ white.T).std(axis=1).max()
    least = abs(np.linalg.eigvalsh(curvature)[0])
    return _Regression(points, white, curvature, scatter / np.sqrt(len(u)) / least)


def linear_response(fit: Fit, rng: Rng) -> Response | None:
    """The correction; None if q is at no maximum, or the cost is too high."""
    density = fit.conditional_problem.density()
    fewest, affordable = 4 * density.size + 64, int(_WORK / 3 / density.work)
    if density.size > MOST_COORDINATES or fewest > 5 * affordable:
        return None
    # The slopes of a nearly Gaussian posterior are nearly linear, and then few draws will do.
    found, most = _regress(density, fit.predictor.draws(fewest, rng)), min(affordable, _MOST_DRAWS)
    if found and found.noise > _NOISE and most > fewest:
        count = min(fewest * (found.noise / _NOISE) ** 2, most)
        found = _regress(density, fit.predictor.draws(math.ceil(count), rng))
    if not found or not np.isfinite(covariance := invert(found.curvature)).all():
        return None

    deviations = {}
    for name, reported in fit.joint.report(found.points).items():
        values = flatten(reported)
        loadings = (values - values.mean(axis=0)).T @ found.white / len(values)
        # Only the part that is linear in u responds. The rest keeps the variance that q gave it.
        added = (loadings @ covariance * loadings).sum(axis=1) - (loadings**2).sum(axis=1)
        growth = np.nan_to_num(1 + added / values.var(axis=0), nan=1.0)
        own = (fit.posterior_sd or {})[name]
        deviations[name] = own * np.sqrt(growth).reshape(own.shape)
    shares = 1 / np.linalg.eigvalsh(covariance)
    return Response(deviations, float((shares - 1 - np.log(shares)).sum() / 2))
