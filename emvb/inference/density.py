"""The model with z summed out, as a smooth function of free coordinates u.

This is the density of the PyMC model, in the same coordinates and order. Its gradient costs one
E-step: by Fisher's identity, ∇ ln p(x; θ) = ∇ Q(θ, θ_old) at θ = θ_old.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.inference.em import Ascent
from emvb.inference.sweep import Sweep
from emvb.priors import Beliefs, Point, Role
from emvb.priors.block import batch_size, guesses, parents_first, permuted
from emvb.priors.hierarchical import Child
from emvb.priors.supports import flatten
from emvb.protocols import EXACT_Q, Q

_NUDGE = 1e-4
#: The logit of the largest double below 1.
_LAST_LOGIT = 36.0


class Stencil:
    """The points `u` a small nudge to either side of a centre, along each coordinate in turn."""

    def __init__(self, centre: Array, steps: Array) -> None:
        self.steps, nudges = steps, np.diag(_NUDGE * steps)
        above, below = centre + nudges, centre - nudges
        self.u, self._widths = np.concatenate([above, below]), (above - below).diagonal()[:, None]

    def derivatives(self, values: Array) -> Array:
        """(size, outputs) central differences of a function's values at `u`."""
        values, size = flatten(values), len(self.steps)
        return (values[:size] - values[size:]) / self._widths


def downwards(hessian: Array) -> Array:
    """Minus a Hessian from differences of gradients, made symmetric."""
    return -(hessian + hessian.T) / 2


class Density:
    """Functions of a batch of coordinates (batch, size). Priors count as the blocks' roles say."""

    def __init__(self, sweep: Sweep, q: Q = EXACT_Q) -> None:
        """Under a restricted family `q`, its bound stands in for the likelihood."""
        self.ascent = Ascent(sweep, q)
        self.sweep, self.joint, self.blocks = sweep, sweep.joint, sweep.joint.blocks
        self.slots: dict[str, slice] = {}
        self.size = 0
        for name in parents_first(self.blocks):
            if self.blocks[name].role is not Role.FIXED:
                self.slots[name] = slice(self.size, self.size + self.blocks[name].support.size)
                self.size = self.slots[name].stop

    def points(self, u: Array) -> Beliefs:
        """θ at each row of u."""
        return guesses(self.blocks, len(u)) | {
            name: Point(self.blocks[name].support.constrain(u[:, slot]))
            for name, slot in self.slots.items()
        }

    def coordinates(self, beliefs: Beliefs) -> Array:
        """u at a batch of points, or at the centres of distributions."""
        u = np.empty((batch_size(beliefs), self.size))
        for name, slot in self.slots.items():
            block = self.blocks[name]
            inside = block.support.interior(beliefs[name].typical, block.unit)
            u[:, slot] = block.support.unconstrain(inside)
        return u

    def locate(self, points: Beliefs) -> Array:
        """The coordinates of draws. Unlike `coordinates`, it moves none off an edge."""
        u = np.empty((batch_size(points), self.size))
        for name, slot in self.slots.items():
            u[:, slot] = self.blocks[name].support.unconstrain(points[name].mean)
        return np.where(np.isinf(u), np.sign(u) * _LAST_LOGIT, u)

    def relabel(self, u: Array, orders: Array) -> Array:
        """Each point with the components of its free blocks in a new order (points, k)."""
        return self.locate(permuted(self.blocks, self.points(u), orders))

    @property
    def work(self) -> float:
        """Roughly the nanoseconds for the value at each point. A gradient takes three times."""
        return 2.0 * self.sweep.work + 150 * self.size

    def log_jacobian(self, points: Beliefs) -> tuple[Array, Array]:
        """ln |dθ/du| and its gradient."""
        value, gradient = np.zeros(size := batch_size(points)), np.empty((size, self.size))
        for name, slot in self.slots.items():
            term, gradient[:, slot] = self.blocks[name].support.log_jacobian(points[name].mean)
            value += term
        return value, gradient

    def terms(self, u: Array) -> tuple[Array, ...]:
        """ln p(x | θ), and the prior's log-density in u. Overflow gives −∞."""

        def one(piece: Array) -> tuple[Array, Array]:
            likelihood = self.sweep.log_likelihood(points := self.points(piece), self.ascent.q)
            prior = self.log_jacobian(points)[0] - self.joint.penalty(points)
            return _or_impossible(likelihood), _or_impossible(prior)

        return self.sweep.in_pieces(one, u)

    def __call__(self, u: Array) -> Array:
        """ln p(x, u)."""
        likelihood, prior = self.terms(u)
        return likelihood + prior

    def slope(self, statistics: Any, points: Beliefs) -> Array:
        """The gradient in u of Q + ln prior, with no Jacobian term."""
        gradient = np.empty((batch_size(points), self.size))
        for name, natural in self.joint.gradients(self.slots, statistics, points).items():
            support = self.blocks[name].support
            gradient[:, self.slots[name]] = support.pull_back(points[name].mean, natural)
        return gradient

    def value_and_gradient(self, u: Array, jacobian: bool = True) -> tuple[Array, ...]:
        """ln p(x, u) or, without the Jacobian, what `em` and `map` maximise; and its gradient."""

        def one(piece: Array) -> tuple[Array, Array]:
            value, _, statistics = self.ascent.e_step(points := self.points(piece))
            gradient = self.slope(statistics, points)
            if jacobian:
                term, slope = self.log_jacobian(points)
                value, gradient = value + term, gradient + slope
            return _or_impossible(value), gradient

        return self.sweep.in_pieces(one, u)

    def steps(self, centre: Array) -> Array:
        """(size,) a change in each coordinate that alters the model appreciably at `centre`."""
        points, steps = self.points(centre[None]), np.empty(self.size)
        units = self.joint.units(points)
        for name, slot in self.slots.items():
            block = self.blocks[name]
            scaled = block.parent and not isinstance(block.prior, Child)
            unit = (
                np.sqrt(block.column_variances(points)) if scaled else units.get(name, block.unit)
            )
            steps[slot] = block.support.steps(points[name].mean, unit)[0]
        return steps

    def differentiate(self, function: Callable[[Array], Array], centre: Array) -> Array:
        """(size, outputs) the derivatives of a batched function, by central differences."""
        stencil = Stencil(centre, self.steps(centre))
        return stencil.derivatives(function(stencil.u))

    def curvature(self, centre: Array) -> Array:
        """Minus the Hessian of ln p(x, u)."""
        return downwards(self.differentiate(lambda u: self.value_and_gradient(u)[1], centre))


def _or_impossible(values: Array) -> Array:
    return np.where(np.isfinite(values), values, -np.inf)
