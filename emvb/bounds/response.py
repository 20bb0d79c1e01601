"""Linear response: posterior variances from how far q moves when the posterior is tilted.

Multiply the posterior by exp(tᵀu). Its mean moves by Cov(u) t, exactly. A variational q, whose mean
is usually good, moves by H⁻¹ t, where H is the curvature of ln p(x, u) averaged over q with z
summed out. So H⁻¹ estimates Cov(u), and restores what factorising over z or over coordinates took
away (after Giordano, Broderick and Jordan, 2015, with q's location as the part that responds).
"""

from typing import NamedTuple

import numpy as np

from emvb.arrays import Parameters, Rng
from emvb.kernels.linalg import invert, whiten
from emvb.priors.supports import flatten
from emvb.results import Fit

_WORK = 3e9
_MOST_COORDINATES = 1000


class Response(NamedTuple):
    """The corrected standard deviations, and KL(q ‖ the corrected q) if both were Gaussian."""

    deviations: Parameters
    divergence: float


def linear_response(fit: Fit, rng: Rng) -> Response | None:
    """The correction; None if q is at no maximum, or the cost is too high."""
    density = fit.conditional_problem.density()
    fewest, affordable = 4 * density.size + 64, int(_WORK / 3 / density.work)
    if density.size > _MOST_COORDINATES or fewest > 5 * affordable:
        return None
    points = fit.predictor.draws(max(fewest, min(affordable, 4000)), rng)
    u = density.locate(points)
    _, slopes = density.value_and_gradient(u)
    if len(u) < 2 * density.size or not np.isfinite(slopes).all():
        return None

    # In coordinates where the draws are white, a regression on them is a product with them.
    centred = u - u.mean(axis=0)
    factor, _ = whiten(centred.T @ centred / len(u))
    white = centred @ factor.T
    pull = np.linalg.solve(factor.T, slopes.T @ white / len(u))
    covariance = invert(-(pull + pull.T) / 2)
    if not np.isfinite(covariance).all():
        return None

    deviations = {}
    for name, reported in fit.joint.report(points).items():
        values = flatten(reported)
        loadings = (values - values.mean(axis=0)).T @ white / len(u)
        # Only the part that is linear in u responds. The rest keeps the variance that q gave it.
        added = (loadings @ covariance * loadings).sum(axis=1) - (loadings**2).sum(axis=1)
        growth = np.nan_to_num(1 + added / values.var(axis=0), nan=1.0)
        own = (fit.posterior_sd or {})[name]
        deviations[name] = own * np.sqrt(growth).reshape(own.shape)
    shares = 1 / np.linalg.eigvalsh(covariance)
    return Response(deviations, float((shares - 1 - np.log(shares)).sum() / 2))
