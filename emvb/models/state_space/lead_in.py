"""The default covariance of the first state: that of k shocks, as if it had been known k rows ago.

    δ_0 = 0,    δ_i+1 = A δ_i + w_i,    x_1 = m + δ_k

Unlike the stationary covariance it exists for every A. With fewer shocks, the estimate of m could
fit the first rows without any error, and the likelihood would have no maximum.
"""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.kalman import System
from emvb.kernels.linalg import invert
from emvb.models.state_space.statistics import Regression, coefficients_of


def covariances(transition: Array, shock: Array) -> list[Array]:
    """Cov δ_i for i from 0 to k."""
    steps = [np.zeros_like(shock), shock]
    while len(steps) <= shock.shape[-1]:
        steps.append(transition @ steps[-1] @ transition.mT + shock)
    return steps


def regression(start: Regression, system: System) -> Regression:
    """The k steps as more rows of the dynamics, without drift: an E-step for δ, given q(x_1).

    With G the excess scatter of x_1 between two of its precisions, any z that is jointly Gaussian
    with it has E[z zᵀ] = Cov z + Cov(z, x_1) G Cov(x_1, z).
    """
    transition, shock = system.transition, system.state_covariance
    *earlier, first = covariances(transition, shock)
    origins, count, k = coefficients_of(system._asdict()), start.count[..., None], len(earlier)
    excess = start.excess(origins["start"])[:, 0] + count * (start.noise[:, 0] - first)
    precision = invert(first)
    surprise = precision @ excess @ precision
    products = np.zeros((len(surprise), 1, 2 * k + 1, 2 * k + 1))
    for own in reversed(earlier):
        link = np.concatenate([transition @ own, shock], axis=-1)
        products[:, 0, 1:, 1:] += link.mT @ surprise @ link
        products[:, 0, 1 : k + 1, 1 : k + 1] += count * own
        surprise = transition.mT @ surprise @ transition
    noise = shock[:, None]
    return Regression(k * start.count, products, 0 * noise, origins["dynamics"], noise)
