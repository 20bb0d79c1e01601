"""Relabellings of the components that leave the likelihood as it is, found numerically."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations, permutations, product
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.ppl.user import routing, search
from emvb.ppl.user.analysis import Analysis
from emvb.ppl.user.scores import Theta
from emvb.ppl.user.summing import Summation
from emvb.ppl.user.supports import Transformed
from emvb.priors.supports import flatten

#: For each parameter, the axes that run over the components.
type Axes = Sequence[tuple[int, ...]]
type Height = Callable[[Theta], Array]

_MOST_CHOICES = 512


def joined(points: Sequence[Theta]) -> list[Array]:
    """Several batches as one."""
    return list(map(np.concatenate, zip(*points, strict=True)))


def unchanged(height: Height, theta: Theta, others: Sequence[Theta]) -> Array:
    """For each other point, whether a function has the value there that it has at θ."""
    values = height(joined([theta, *others]))
    return np.abs(values[1:] - values[0]) < 1e-10 * (10 + abs(values[0]))


def relabelled(theta: Theta, axes: Axes, order: Array) -> list[Array]:
    """θ with its components in a new order."""
    moved = []
    for values, own in zip(theta, axes, strict=True):
        for axis in own:
            values = values.take(order, axis=2 + axis)
        moved.append(values)
    return moved


class Swap(NamedTuple):
    """An exchange of two components that takes each entry of θ from another, or 1 less that.

    Attributes:
        variances: For each entry, about what one row leaves of it. They set the distance.
    """

    sources: Array
    complements: Array
    variances: Array

    def __call__(self, theta: Theta, chosen: Array | bool = True) -> list[Array]:
        """The points, with the other copy in place of those `chosen`."""
        values = _entries(theta)
        values = np.where(np.reshape(chosen, (-1, 1)), self._other(values), values)
        pieces = np.split(values, np.cumsum([each[0].size for each in theta])[:-1], axis=1)
        return [piece.reshape(each.shape) for piece, each in zip(pieces, theta, strict=True)]

    def _other(self, values: Array) -> Array:
        return np.where(self.complements, 1 - values[:, self.sources], values[:, self.sources])

    def is_nearer(self, theta: Theta, pivot: Theta) -> Array:
        """For each point, whether its other copy is nearer to a pivot."""
        values, centre = _entries(theta), _entries(pivot)
        direction = (centre - self._other(centre))[0] / self.variances
        return (self._other(values) - values) @ direction > 0


def _entries(theta: Theta) -> Array:
    return np.concatenate(list(map(flatten, theta)), axis=1)


@dataclass(frozen=True, eq=False)
class Symmetry:
    """Only the commonest kind of label is looked at. `mirrors` deals with what that leaves."""

    analysis: Analysis

    @cached_property
    def generic(self) -> list[Array]:
        """A θ with no two entries alike."""
        return self.analysis.coordinates.theta(
            self.analysis.nearby(1, 0.5, np.random.default_rng(0))
        )

    @cached_property
    def likelihood(self) -> Height:
        assert self.analysis.exact
        return partial(routing.log_likelihood, self.analysis.exact)

    @cached_property
    def prior(self) -> Height:
        return self.analysis.prior.density([v.name for v in self.analysis.reading.parameters]).value

    @property
    def k(self) -> int:
        return self.analysis.labels[0].k if any(self.axes) else 1

    @cached_property
    def axes(self) -> Axes:
        """Axes whose permutation changes no likelihood. Of several such choices, one that changes
        no prior either is taken, and then the largest."""
        analysis = self.analysis
        parameters = analysis.reading.parameters
        nothing = [()] * len(parameters)
        if not (analysis.exact and analysis.labels):
            return nothing
        k, movable = analysis.labels[0].k, []
        for each in parameters:
            # The entries along a transform's own axis, such as ordered ones, cannot change places.
            shape = each.node.shape[: -1 if isinstance(each.support, Transformed) else None]
            movable.append(tuple(axis for axis, length in enumerate(shape) if length == k))
        options = [[own for size in range(3) for own in combinations(a, size)] for a in movable]
        if np.prod(list(map(len, options)), dtype=float) > _MOST_CHOICES:
            options = [list(dict.fromkeys([(), own[:1], own[:2]])) for own in movable]
        if np.prod(list(map(len, options)), dtype=float) > _MOST_CHOICES:
            return nothing
        felt = [each in analysis.felt for each in parameters]
        choices = [
            c for c in product(*options) if any(a and f for a, f in zip(c, felt, strict=True))
        ]

        def invariant(height: Height, choices: list) -> list:
            # These two permutations generate all the others.
            for order in (np.roll(np.arange(k), 1), np.array([1, 0, *range(2, k)]))[: k - 1]:
                others = [relabelled(self.generic, choice, order) for choice in choices]
                choices = [
                    choices[i] for i in np.flatnonzero(unchanged(height, self.generic, others))
                ]
            return choices

        found = invariant(self.likelihood, sorted(choices, key=lambda c: -sum(map(len, c))))
        return next(iter(invariant(self.prior, found) or found), nothing)

    @cached_property
    def pinned(self) -> list[int]:
        """The components that the prior tells from the first."""
        orders = np.tile(np.arange(self.k), (self.k, 1))
        orders[np.arange(self.k), np.arange(self.k)], orders[:, 0] = 0, np.arange(self.k)
        others = [relabelled(self.generic, self.axes, order) for order in orders]
        return [int(j) for j in np.flatnonzero(~unchanged(self.prior, self.generic, others)) if j]

    def likeliest_orders(self, theta: Theta) -> Array:
        """(batch, k) the order of the components that the prior likes best."""
        orders = np.array(list(permutations(range(self.k))))
        heights = [self.prior(relabelled(theta, self.axes, order)) for order in orders]
        return orders[np.argmax(np.nan_to_num(heights, nan=-np.inf), axis=0)]

    @cached_property
    def swap(self) -> Swap | None:
        """For two components with no axis: what exchanging the labels does to an M-step."""
        analysis = self.analysis
        if self.k > 1 or not (isinstance(analysis.exact, Summation) and analysis.labels):
            return None
        labels, rng = analysis.labels[0], np.random.default_rng(0)
        if labels.k != 2 or not (labels.features.size and len(analysis.pilot.centre)):
            return None
        leanings = np.zeros((2, analysis.sites.radices.max(), analysis.sites.count))
        guess = 2 * labels.guess(0, rng) + rng.random((2, len(labels.own)))
        leanings[:, :2, labels.own] = guess, guess[::-1]
        u = search.maximised(analysis, analysis.coordinates, leanings, anchor=0)
        values, other = _entries(analysis.coordinates.theta(u))
        gaps = np.abs(other[:, None] - np.append(values, 1 - values))
        gaps[np.diag_indices(len(values))] -= 1e-9 * np.abs(values)
        complements, sources = np.divmod(gaps.argmin(axis=1), len(values))
        variances = _entries(analysis.coordinates.theta(analysis.nearby(64, 1.0, rng))).var(axis=0)
        swap = Swap(sources, complements == 1, variances + variances[sources] + 1e-300)
        is_match = (sources[sources] == np.arange(len(values))).all() and (
            gaps.min(axis=1) <= 1e-5 * np.abs(other)
        ).all()
        theta = swap(self.generic)
        supports = zip(analysis.coordinates.supports, theta, strict=True)
        is_inside = is_match and all(support.contains(x[:, 0]) for support, x in supports)
        return swap if is_inside and unchanged(self.likelihood, self.generic, [theta])[0] else None

    @cached_property
    def prior_allows_swap(self) -> bool:
        other = self.swap(self.generic) if self.swap else None
        return bool(other and unchanged(self.prior, self.generic, [other])[0])
