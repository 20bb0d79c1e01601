"""Any q(θ), as something to draw from and to evaluate: VB's, ADVI's, or a user's own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.errors import InputError
from emvb.inference.density import Density
from emvb.inference.gaussian_q import GaussianQ
from emvb.priors import Beliefs, Point
from emvb.priors.block import batch_size, draw, guesses, public_values
from emvb.priors.supports import flatten
from emvb.results import Fit


class Approximation(Protocol):
    """Densities are in the prior's own coordinates: all weights but the last, for example."""

    def sample(self, count: int, rng: Rng) -> Beliefs: ...

    def log_density(self, points: Beliefs) -> Array: ...


@dataclass(frozen=True, eq=False)
class Conjugate:
    """VB's q(θ): a distribution for each free block."""

    density: Density
    beliefs: Beliefs

    def sample(self, count: int, rng: Rng) -> Beliefs:
        return draw(self.density.blocks, self.beliefs, count, rng)

    def log_density(self, points: Beliefs) -> Array:
        total = np.zeros(batch_size(points))
        for name in self.density.slots:
            belief = self.beliefs[name].given(points.get(self.density.blocks[name].parent or ""))
            total += flatten(belief.log_density(points[name].mean)).sum(axis=1)
        return total


@dataclass(frozen=True, eq=False)
class Transformed:
    """A Gaussian in free coordinates."""

    density: Density
    q: GaussianQ

    def sample(self, count: int, rng: Rng) -> Beliefs:
        return self.density.points(self.q.sample(count, rng))

    def log_density(self, points: Beliefs) -> Array:
        jacobian, _ = self.density.log_jacobian(points)
        return self.q.log_density(self.density.locate(points)) - jacobian


@dataclass(frozen=True, eq=False)
class Supplied:
    """A user's q, which speaks in arrays shaped like `Fit.parameters` with a leading axis."""

    density: Density
    q: Any

    def sample(self, count: int, rng: Rng) -> Beliefs:
        drawn, points = self.q.sample(count, rng), guesses(self.density.blocks, count)
        for name in self.density.slots:
            support = self.density.blocks[name].support
            shape = (count, *support.public_shape)
            if not isinstance(drawn, Mapping) or np.size(drawn.get(name, ())) != np.prod(shape):
                if not support.size:
                    continue
                raise InputError(f"q.sample must return a dict with {name!r} of shape {shape}")
            values = support.absorb(np.reshape(np.asarray(drawn[name], dtype=float), shape))
            if not support.contains(values):
                raise InputError(f"the draws of {name} must be {support.description}")
            points[name] = Point(values)
        return points

    def log_density(self, points: Beliefs) -> Array:
        values: Parameters = public_values(self.density.blocks, points)
        found = np.asarray(self.q.log_density(values), dtype=float)
        if found.shape != (batch_size(points),):
            raise InputError("q.log_density must return one number for each draw")
        return found


def of_fit(fit: Fit) -> Approximation:
    """The q(θ) that a variational fit ended with."""
    density = fit.conditional_problem.density()
    if fit.q is not None:
        return Transformed(density, fit.q)
    return Conjugate(density, fit.beliefs)


def log_joint(density: Density, points: Beliefs) -> Array:
    """ln p(x | θ) + ln p(θ), with z summed out."""

    def one(members: Array) -> tuple[Array]:
        some = {name: Point(point.mean[members]) for name, point in points.items()}
        return (density.sweep.log_likelihood(some) - density.joint.penalty(some),)

    return density.sweep.in_pieces(one, np.arange(batch_size(points)))[0]
