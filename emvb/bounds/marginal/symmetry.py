"""Relabellings, without listing them.

The posterior has one copy of itself for each relabelling of the exchangeable components. A chamber
holds exactly one copy of every θ, so p(x) = copies × ∫_chamber p(x, u) du, and within it the
posterior is simple enough to approximate.
"""

import math
from dataclasses import dataclass, replace
from itertools import permutations, product

import numpy as np
from scipy.optimize import linear_sum_assignment

from emvb.arrays import Array, Rng
from emvb.bounds.marginal.replicates import Draws
from emvb.inference.density import Density
from emvb.priors import Beliefs
from emvb.priors.block import by_component


def log_relabellings(classes: list[Array]) -> float:
    """ln of the number of orders that keep each class of exchangeable components in its places."""
    return sum(math.lgamma(len(members) + 1) for members in classes)


def every_order(classes: list[Array]) -> list[Array]:
    """Those orders, for classes that hold every component between them."""
    places = np.argsort(np.concatenate(classes))
    return [np.concatenate(choice)[places] for choice in product(*map(permutations, classes))]


def shuffle(density: Density, u: Array, rng: Rng) -> Array:
    """Each point under a relabelling of its own, chosen uniformly."""
    orders = np.tile(np.arange(density.joint.k), (len(u), 1))
    for members in density.joint.classes:
        orders[:, members] = rng.permuted(orders[:, members], axis=1)
    return density.relabel(u, orders)


def component_traits(density: Density, u: Array) -> Array:
    """(points, k, traits) each component's own parameters, free of units and of long tails."""
    points, k = density.points(u), density.joint.k
    traits = [np.empty((len(u), k, 0))]
    for name in density.joint.free:
        block = density.blocks[name]
        values = np.arcsinh((points[name].mean - block.guess) / block.unit)
        traits.append(by_component(block.dims, values, k))
    return np.nan_to_num(np.concatenate(traits, axis=2), posinf=0, neginf=0)


@dataclass(frozen=True, eq=False)
class Chamber:
    """The θ whose components match the rows of `pivot` (k, traits) best in their given order.

    Under any other finite symmetry, they are also the copies that are nearest to `near`.
    """

    density: Density
    pivot: Array
    near: Beliefs

    @classmethod
    def around(cls, density: Density, draws: Draws) -> "Chamber":
        """A chamber whose walls the draws avoid, found as k-means finds clusters."""
        u, weights = draws
        chamber = cls(density, np.empty(0), density.points(u[[np.argmax(weights)]]))
        if chamber._has_others:
            chamber = replace(chamber, near=density.points(weights[None] @ chamber._nearest(u)))
        traits = component_traits(density, chamber._nearest(u))
        chamber = replace(chamber, pivot=traits[np.argmax(weights)] - traits.mean(axis=(0, 1)))
        for _ in range(3):
            traits = np.take_along_axis(traits, chamber._orders(traits)[..., None], axis=1)
            centres = np.tensordot(weights, traits, 1)
            spread = np.tensordot(weights, (traits - centres) ** 2, 1).mean(axis=0)
            chamber = replace(chamber, pivot=(centres - centres.mean(axis=0)) / (spread + 1e-6))
        return chamber

    @property
    def _classes(self) -> list[Array]:
        """Without traits, a relabelling changes nothing."""
        return [c for c in self.density.joint.classes if len(c) > 1 and self.pivot.size]

    @property
    def log_copies(self) -> float:
        return log_relabellings(self._classes) + self.density.joint.log_copies * self._has_others

    @property
    def _has_others(self) -> bool:
        """Whether the model has a finite number of other copies, of which one is `nearest`."""
        return bool(self.density.joint.log_copies and not self.density.joint.redundant)

    def _nearest(self, u: Array) -> Array:
        if not self._has_others:
            return u
        return self.density.locate(self.density.joint.nearest(self.density.points(u), self.near))

    def contains(self, u: Array) -> Array:
        inside = self._in_order(component_traits(self.density, u))
        if self._has_others:
            inside &= np.isclose(self._nearest(u), u, rtol=1e-6, atol=1e-6).all(axis=1)
        return inside

    def orders(self, u: Array) -> Array:
        """(points, k) the relabelling that takes each point into the chamber."""
        return self._orders(component_traits(self.density, u))

    def fold(self, u: Array) -> Array:
        """The copy of each point that lies in the chamber."""
        orders = self.orders(u := self._nearest(u))
        moved, folded = (orders != np.arange(orders.shape[1])).any(axis=1), u.copy()
        if moved.any():
            folded[moved] = self.density.relabel(u[moved], orders[moved])
        return folded

    def _in_order(self, traits: Array) -> Array:
        """An assignment is the best if no cycle of moves improves it: Floyd and Warshall's test."""
        best = np.ones(len(traits), dtype=bool)
        for members in self._classes:
            matches = np.tensordot(self.pivot[members], traits[:, members].T, 1)
            losses = matches.diagonal().T[:, None] - matches
            for via in range(len(members)):
                losses = np.minimum(losses, losses[:, via, None] + losses[via])
            best &= (losses.diagonal() >= 0).all(axis=1)
        return best

    def _orders(self, traits: Array) -> Array:
        orders = np.tile(np.arange(len(self.pivot)), (len(traits), 1))
        astray = np.flatnonzero(~self._in_order(traits))
        for members in self._classes if len(astray) else ():
            costs = -self.pivot[members] @ traits[astray][:, members].mT
            best = [linear_sum_assignment(each)[1] for each in costs]
            orders[astray[:, None], members] = members[np.array(best)]
        return orders
