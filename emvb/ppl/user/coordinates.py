"""θ as one vector of free coordinates, and functions of θ as functions of that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np

from emvb.arrays import Array, Rng
from emvb.ppl.user.newton import Objective
from emvb.ppl.user.scores import Theta
from emvb.ppl.user.supports import straight_coordinates
from emvb.priors.supports import Support

#: (θ, which run each point belongs to) to values, and gradients in each parameter.
type Function = Callable[[Theta, Array], tuple[Array, list[Array]]]


@dataclass(frozen=True, eq=False)
class Coordinates:
    """
    Attributes:
        held: The values of any parameters, by position, that the coordinates do not move.
    """

    supports: Sequence[Support]
    held: Mapping[int, Array] = field(default_factory=dict)

    @cached_property
    def slots(self) -> list[slice]:
        ends = np.cumsum([0, *(support.size for support in self.supports)]).tolist()
        return list(map(slice, ends, ends[1:]))

    @cached_property
    def straight(self) -> Array:
        """For each coordinate, whether it is in a parameter's units, or like a logarithm."""
        return np.concatenate(list(map(straight_coordinates, self.supports)))

    def theta(self, u: Array) -> list[Array]:
        return [
            self.held[i].repeat(len(u), axis=0)[:, None]
            if i in self.held
            else s.constrain(u[:, own])[:, None]
            for i, (s, own) in enumerate(zip(self.supports, self.slots, strict=True))
        ]

    def of(self, theta: Theta) -> Array:
        """The coordinates of points, which are moved off any edge that they are on."""
        pieces = []
        for support, values in zip(self.supports, theta, strict=True):
            u = support.unconstrain(values[:, 0])
            if not np.isfinite(u).all():
                inside = support.unconstrain(support.interior(values[:, 0], np.ones(())))
                u = np.where(np.isfinite(u).all(axis=1, keepdims=True), u, inside)
            pieces.append(u)
        return np.concatenate(pieces, axis=1)

    def objective(self, *functions: Function) -> Objective:
        """The sum of some functions, with no Jacobian term."""

        def evaluate(u: Array, runs: Array) -> tuple[Array, Array]:
            theta, gradient = self.theta(u), np.zeros(u.shape)
            values, slopes = zip(*(function(theta, runs) for function in functions), strict=True)
            for i, (support, own) in enumerate(zip(self.supports, self.slots, strict=True)):
                if i not in self.held:
                    slope = reduce(np.add, (each[i] for each in slopes))
                    gradient[:, own] = support.pull_back(theta[i][:, 0], slope[:, 0])
            return reduce(np.add, values), gradient

        return evaluate

    def anchored(self, objective: Objective, centres: Array, strength: float) -> Objective:
        """With a weak pull on the logarithms, which keeps a start off the edges of its range."""
        pull = strength * ~self.straight

        def evaluate(u: Array, runs: Array) -> tuple[Array, Array]:
            (value, gradient), gaps = objective(u, runs), u - centres
            return value - gaps**2 @ pull / 2, gradient - gaps * pull

        return evaluate

    def anywhere(self, count: int, rng: Rng, digits: float = 12) -> list[Array]:
        """Values of every size, from all over the supports."""
        shape, boldness = (count, len(self.straight)), rng.random((count, 1))
        sizes = 10 ** (boldness * rng.uniform(-3, digits, shape))
        return self.theta(np.where(self.straight, sizes, 30 * boldness) * rng.uniform(-1, 1, shape))
