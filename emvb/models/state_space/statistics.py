"""Given the states, the model is three regressions. These are their expected sums of squares.

    outputs     y_tj     on (1, x_t), one regression for each column
    dynamics    x_t+1    on (1, x_t)
    start       x_1      on 1

Sums are taken of residuals from the parameters of the E-step, so that none cancel.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.kernels import paths
from emvb.kernels.kalman import Spread, System
from emvb.kernels.linalg import diagonal, invert


@dataclass(frozen=True, eq=False)
class Regression:
    """Groups of regressions, each of r responses on p regressors u, the first for an intercept.

    Attributes:
        count: (batch, groups) the number of rows.
        products: (batch, groups, p + r, p + r) Σ E[z zᵀ] for z = (u, e), where e is the residual
            from `origin`, less count × `noise` in the corner that e has to itself.
        resolved: (batch, groups, r, r) Σ (`noise` − Cov e): how much of the noise the rows reveal.
        origin: (batch, groups, r, p) the E-step's coefficients.
        noise: (batch, groups, r, r) the E-step's covariance of e.
    """

    count: Array
    products: Array
    resolved: Array
    origin: Array
    noise: Array

    def __add__(self, other: "Regression") -> "Regression":
        products, resolved = self.products + other.products, self.resolved + other.resolved
        return Regression(self.count + other.count, products, resolved, self.origin, self.noise)

    def cross(self, coefficients: Array) -> Array:
        """Σ E[e uᵀ] for the residuals e from any coefficients."""
        p, move = self.origin.shape[-1], coefficients - self.origin
        return self.products[..., p:, :p] - move @ self.products[..., :p, :p]

    def excess(self, coefficients: Array) -> Array:
        """`scatter` less count × `noise`, with all its digits."""
        p, move = self.origin.shape[-1], coefficients - self.origin
        old, new = self.products[..., :p, p:], self.cross(coefficients)
        return self.products[..., p:, p:] - move @ old - new @ move.mT

    def scatter(self, coefficients: Array) -> Array:
        """Σ E[e eᵀ] for the residuals e from any coefficients."""
        scatter = self.excess(coefficients) + self.count[..., None, None] * self.noise
        return (scatter + scatter.mT) / 2

    def slopes(self) -> tuple[Array, Array]:
        """The slopes of the likelihood in the E-step's coefficients and in its noise."""
        p, precision = self.origin.shape[-1], invert(self.noise)
        by_noise = precision @ self.products[..., p:, p:] @ precision / 2
        return precision @ self.products[..., p:, :p], by_noise

    def squares(self, coefficients: Array | None = None, bold: bool = False) -> tuple[Array, Array]:
        """A count and a sum of squares (batch, groups), whose ratio updates a scalar variance.

        EM's count is the number of residuals, most of which only repeat the old variance when that
        is small. MacKay (1992) takes the same amount off both, which leaves the fixed point alone:
        the `bold` count is Σ (1 − Var e / variance), and the squares are Σ (E e)².
        """
        excess = self.products if coefficients is None else self.excess(coefficients)
        count, excess, noise = self.count, excess[..., -1, -1], self.noise[..., 0, 0]
        if bold:
            effective = self.resolved[..., 0, 0] / noise
            # The variance falls at most tenfold, since the other blocks may yet call it back.
            enough = np.maximum(effective, -excess / (0.9 * noise))
            count = np.where(effective > 0, np.minimum(enough, count), count)
        return count, excess + count * noise

    def solve(self, free: Array, mean: Array, precision: Array) -> Array:
        """The coefficients with their `free` (p,) columns at the maximum of Q + ln prior.

        The prior makes each entry N(`mean`, 1 / `precision`), and is flat where that is 0.
        """
        r, p = self.origin.shape[-2:]
        slope, curvature = self.cross(self.origin), self.products[..., None, :p, :p]
        if precision.any():
            weights = invert(self.noise)
            slope = weights @ slope + precision * (mean - self.origin)
            if (self.noise * (1 - np.eye(r))).any():
                # Correlated noise and a prior together tie the responses into one system.
                product = weights[..., None, :, None] * curvature[..., None, :]
                curvature = product.reshape(*slope.shape[:2], 1, r * p, r * p)
                slope, free = slope.reshape(curvature.shape[:-1]), np.tile(free, r)
                precision = precision.reshape(-1, 1, r * p)
            else:
                curvature = diagonal(weights)[..., None, None] * curvature
            curvature = curvature + precision[..., None] * np.eye(len(free))
        if not free.all():
            curvature = np.where(free & free[:, None], curvature, np.eye(len(free)))
        move = invert(curvature) @ (slope * free)[..., None]
        return self.origin + move.reshape(self.origin.shape)


@dataclass(frozen=True, eq=False)
class Statistics:
    """The three regressions, and whether q(x) keeps the state's coordinates independent."""

    outputs: Regression
    dynamics: Regression
    start: Regression
    separate: bool = False

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(
            self.outputs + other.outputs,
            self.dynamics + other.dynamics,
            self.start + other.start,
            self.separate,
        )


class Means(NamedTuple):
    """The means under q(x) of x_t, v_t and w_t, as `paths.add_products` takes them."""

    states: Array
    errors: Array
    shocks: Array


def coefficients_of(blocks: Parameters) -> Parameters:
    """The coefficients (batch, groups, r, p) of each regression, from batches of the blocks."""
    outputs = np.concatenate([blocks["offsets"][..., None], blocks["loadings"]], axis=-1)
    dynamics = np.concatenate([blocks["drift"][..., None], blocks["transition"]], axis=-1)
    start = blocks["initial_mean"][:, None, :, None]
    return {"outputs": outputs[:, :, None], "dynamics": dynamics[:, None], "start": start}


def summarise(
    system: System, means: Means, spread: Spread, edges: Array, weights: Array, separate: bool
) -> Statistics:
    """The statistics of q(x), from its means and its summed covariances."""
    size, d, k = system.loadings.shape
    outputs, dynamics = np.zeros((size, d, k + 2, k + 2)), np.zeros((size, 1, 2 * k + 1, 2 * k + 1))
    start = np.zeros((size, 1, k + 1, k + 1))
    sums = outputs, dynamics[:, 0], start[:, 0]
    paths.add_products(*means, system.initial_mean, edges, weights, *sums)
    initial = spread.start - weights.sum() * system.initial_covariance

    def regression(products: Array, covariance: Array, origin: Array, noise: Array) -> Regression:
        products[..., 1:, 1:] += covariance
        r = noise.shape[-1]
        return Regression(products[..., 0, 0], products, -covariance[..., -r:, -r:], origin, noise)

    origins, noise = coefficients_of(system._asdict()), system.observation_variances
    shock, first_covariance = system.state_covariance[:, None], system.initial_covariance[:, None]
    return Statistics(
        regression(outputs, spread.outputs, origins["outputs"], noise[..., None, None]),
        regression(dynamics, spread.dynamics[:, None], origins["dynamics"], shock),
        regression(start, initial[:, None], origins["start"], first_covariance),
        separate,
    )
