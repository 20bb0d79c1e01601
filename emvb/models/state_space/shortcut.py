"""A way past EM's crawl to a maximum at which the state has no noise in some direction.

Such maxima are usual when k is generous. EM cannot move a row of the transition that has no noise,
and with Q held at I the maximum is even at infinity. In the roots of the covariances, with Q set
free, it is an ordinary point, and a quasi-Newton method goes straight to it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from emvb.arrays import Array
from emvb.kernels.kalman import System
from emvb.kernels.linalg import invert, whiten
from emvb.models.state_space.frames import principal_axes, reframe, responses
from emvb.models.state_space.statistics import Regression, Statistics, coefficients_of
from emvb.models.state_space.steps import EQUATIONS, Steps, by_block

#: The least noise, as a share of what the rows could notice. It keeps each covariance invertible.
_FLOOR = 1e-11

#: ln p(y; θ) and the statistics of the exact E-step, for a batch of one.
type Evaluate = Callable[[System], tuple[Array, Statistics]]


@dataclass(frozen=True, eq=False)
class _Chart:
    """Coordinates Z for one regression, in which the observed information is roughly I:

        [coefficients, root of the noise] = centre + left Z right

    Arrays are (groups, ·, ·). `right` has a row for each free column only.
    """

    centre: Array
    left: Array
    right: Array

    @classmethod
    def of(cls, regression: Regression, free: Array) -> "_Chart":
        noise, count = regression.noise[0], regression.count[0, :, None, None]
        groups, r, p = regression.origin[0].shape
        precision = invert(noise)
        left = whiten(precision @ regression.resolved[0] @ precision / count)[0].mT
        right = np.zeros((groups, p + r, p + r))
        gram = regression.products[0, :, :p, :p]
        right[:, :p, :p] = whiten(np.where(free[:p] & free[:p, None], gram, np.eye(p)))[0]
        right[:, p:, p:] = np.eye(r) / np.sqrt(2 * count)
        # A root of exactly 0 is a stationary point, which would never be left.
        noise = noise + free[-1] * 1e-4 * left @ left.mT / count
        centre = np.concatenate([regression.origin[0], noise @ whiten(noise)[0].mT], axis=-1)
        return cls(centre, left, right[:, free])

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.centre.shape[:2], self.right.shape[1]

    def at(self, z: Array) -> tuple[Array, Array]:
        """The coefficients and the root."""
        both, r = self.centre + self.left @ z.reshape(self.shape) @ self.right, self.shape[1]
        return both[..., :-r], both[..., -r:]

    def noise(self, root: Array) -> Array:
        return root @ root.mT + _FLOOR * self.left @ self.left.mT


def climb(steps: Steps, system: System, evaluate: Evaluate, most: int) -> tuple[System, int]:
    """L-BFGS on the likelihood from one system. Returns where it ended, and the E-steps it took.

    If it could not take even one step, that says nothing about convergence, and the count is 0.
    """
    from scipy.optimize import minimize

    expanded = steps.can_scale and not steps.uses_prior
    free = steps.free | ({"state_covariance"} if expanded else set())
    _, statistics = evaluate(system)
    charts = {}
    for equation, (*_, noise) in EQUATIONS.items():
        regression = getattr(statistics, equation)
        roots = np.full(regression.noise.shape[-1], noise in free)
        if (columns := np.append(steps.priors[equation][0], roots)).any():
            charts[equation] = _Chart.of(regression, columns)
    ends = np.cumsum([np.prod(chart.shape) for chart in charts.values()])

    def place(z: Array) -> tuple[System, list[Array]]:
        new: dict[str, Array] = {}
        roots = []
        for (equation, chart), own in zip(charts.items(), np.split(z, ends[:-1]), strict=True):
            coefficients, root = chart.at(own)
            *names, noise = EQUATIONS[equation]
            new |= by_block(names, coefficients)
            new[noise] = chart.noise(root)
            roots.append(root)
        shaped = {name: new[name].reshape(getattr(system, name).shape) for name in free}
        return system._replace(**shaped), roots

    def loss(z: Array) -> tuple[float, Array]:
        here, roots = place(z)
        value, statistics = evaluate(here)
        slopes, coefficients = [], coefficients_of(here._asdict())
        for (equation, chart), root in zip(charts.items(), roots, strict=True):
            _, mean, precision = steps.priors[equation]
            rows = reduce(add, steps.regressions(equation, statistics, here))
            by_coefficients, by_noise = rows.slopes()
            by_coefficients += precision * (mean - coefficients[equation])
            if (noise := EQUATIONS[equation][-1]) in steps.free:
                by_noise += steps.prior_slope(noise, here).reshape(by_noise.shape)
            both = np.concatenate([by_coefficients[0], 2 * by_noise[0] @ root], axis=-1)
            slopes.append((chart.left.mT @ both @ chart.right.mT).ravel())
        slope = np.concatenate(slopes)
        if not np.isfinite(value[0] + slope.sum()):
            return 1e100, np.zeros_like(z)
        return -value[0], -slope

    options = {"maxfun": most, "maxiter": most, "maxcor": 50, "ftol": 1e-15, "gtol": 1e-5}
    result = minimize(loss, np.zeros(ends[-1]), jac=True, method="L-BFGS-B", options=options)
    if not result.nit and not result.success:
        return system, 0
    found, _ = place(result.x)
    if expanded and np.isfinite(found.state_covariance).all():
        found = _with_shocks(found, system.state_covariance, steps)
    return found, result.nfev + 1


def _with_shocks(system: System, covariance: Array, steps: Steps) -> System:
    """The same system, in a frame where its `state_covariance` is the given one.

    A direction with next to no noise becomes a huge coordinate, and the filter loses all its digits
    if that is mixed into the others. So it gets an axis of its own, and the last: the triangular
    changes of frame in `Steps.expand` add each coordinate only to later ones.
    """
    sizes, axes = np.linalg.eigh(system.state_covariance)
    sds, held = np.sqrt(sizes)[:, None], whiten(covariance)[0]
    seen = responses(system, steps.blocks["observation_variances"].unit, least=sizes.shape[1])
    turn = principal_axes(seen @ (axes * sds))
    return reframe(system, axes * sds @ turn @ held, covariance @ held.mT @ (axes / sds @ turn).mT)
