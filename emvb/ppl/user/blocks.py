"""A user's θ as emvb's blocks: their prior, their symmetries, and the functions of them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.errors import InputError
from emvb.models.described import DescribedJoint
from emvb.ppl.user import routing
from emvb.ppl.user.analysis import Analysis
from emvb.ppl.user.coordinates import Coordinates, Function
from emvb.ppl.user.scores import Theta
from emvb.ppl.user.supports import Transformed
from emvb.ppl.user.symmetry import Swap, Symmetry
from emvb.ppl.user.tape.program import expand
from emvb.priors import Beliefs, Block, Point, Role
from emvb.priors.block import COMPONENT_DIMS, batch_size, guesses
from emvb.priors.part import Setting
from emvb.priors.supports import Positive, Real, Support

#: The prior chooses among the orders of up to this many components.
_RANKED = 6


def _unit(support: Support, value: Array, steps: Array) -> Array:
    """A large change in each entry of a value, given that in each of its coordinates."""
    if isinstance(support, Real):
        return steps.reshape(value.shape)
    if isinstance(support, Positive):
        return value
    if isinstance(support, Transformed):
        sizes = steps[support.straight] if support.straight.any() else np.abs(value) + 1e-300
        return np.full(value.shape, np.median(sizes))
    low, high = support.limits
    return np.full(value.shape, min(high - low, max(value.max(initial=-math.inf) - low, 1.0)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Blocks(DescribedJoint):
    """The half of a `UserJoint` that is about θ alone."""

    symmetry: Symmetry

    @property
    def analysis(self) -> Analysis:
        return self.symmetry.analysis

    def declare(self, setting: Setting) -> dict[str, Block]:
        analysis, blocks = self.analysis, dict[str, Block]()
        for index, variable in enumerate(analysis.reading.parameters):
            support, value = analysis.coordinates.supports[index], analysis.centre[index][0, 0]
            steps = analysis.pilot.newton.units[analysis.coordinates.slots[index]]
            # Only the axes that were found to be exchangeable may have the components' names.
            axes = self.symmetry.axes[index]
            own = dict(zip(axes, COMPONENT_DIMS, strict=False))
            dims = tuple(own.get(axis, f"axis {axis}") for axis in range(value.ndim))
            guess, unit = (
                x.mean(axes, keepdims=True) for x in (value, _unit(support, value, steps))
            )
            blocks |= setting.block(
                variable.name, None, support, dims, guess=guess, unit=unit, conjugate=False
            )
        return blocks

    def theta(self, beliefs: Beliefs) -> list[Array]:
        count, values = batch_size(beliefs), [beliefs[name].mean for name in self.blocks]
        return [(x if len(x) == count else x.repeat(count, axis=0))[:, None] for x in values]

    def points(self, theta: Theta) -> Beliefs:
        return {name: Point(values[:, 0]) for name, values in zip(self.blocks, theta, strict=True)}

    @cached_property
    def coordinates(self) -> Coordinates:
        held = {i: b.guess for i, b in enumerate(self.blocks.values()) if b.role is Role.FIXED}
        return replace(self.analysis.coordinates, held=held)

    def derive(self, values: Parameters) -> Parameters:
        theta, derived = self.theta({name: Point(values[name]) for name in self.blocks}), {}
        nodes = self.analysis.reading.derived.items()
        for (name, node), stored in zip(nodes, self.analysis.derive(*theta), strict=True):
            derived[name] = expand(stored, (len(theta[0]), 1, *node.shape))[:, 0].astype(float)
        return derived

    # The prior.

    @cached_property
    def priors(self) -> list[Function]:
        """As much of the prior as the blocks' roles count, if that is anything."""
        return self.analysis.prior.functions(self.named(Role.MODE))

    def penalty(self, beliefs: Beliefs) -> Array:
        return -self.analysis.prior.density(self.named(Role.MODE)).value(self.theta(beliefs))

    @cached_property
    def without_evidence(self) -> str | None:
        prior, names = self.analysis.prior, self.named(Role.MODE)
        reason = names and (prior.unknown_mass(names) or prior.draws.obstacle)
        return f"{reason}, so there is no evidence" if reason else None

    def prior_points(self, count: int, rng: Rng) -> Beliefs:
        if self.without_evidence:
            raise InputError(self.without_evidence)
        draws = self.analysis.prior.sample(count, rng)
        return guesses(self.blocks, count) | {n: Point(draws[n]) for n in self.named(Role.MODE)}

    # Symmetry.

    @cached_property
    def classes(self) -> list[Array]:
        return self.swappable(self.symmetry.pinned if self.k > 1 else ())

    @property
    def is_ranked(self) -> bool:
        """Whether only the prior tells the components apart."""
        return len(self.classes) > 1 and self.k <= _RANKED and len(self.swappable(())) == 1

    @property
    def _swap(self) -> Swap | None:
        """The exchange of two components with no axis, if the objective is the same after it."""
        swap, has_prior = self.symmetry.swap, bool(self.named(Role.MODE))
        is_broken = self.coordinates.held or (has_prior and not self.symmetry.prior_allows_swap)
        return None if is_broken else swap

    def _places(self, beliefs: Beliefs) -> Array:
        """(batch, k) the mean of the data that each component explains, or else its size."""
        assert self.analysis.exact
        labels = self.analysis.labels[0]
        chances = labels.chances(routing.posterior(self.analysis.exact, self.theta(beliefs)))
        return labels.centres(chances) if labels.features.size else chances.sum(axis=2)

    def canonical(self, beliefs: Beliefs) -> Beliefs:
        if not (swap := self._swap):
            return beliefs
        is_reversed = np.diff(self._places(beliefs))[:, 0] < 0
        return self.points(swap(self.theta(beliefs), is_reversed)) if is_reversed.any() else beliefs

    def nearest(self, beliefs: Beliefs, pivot: Beliefs) -> Beliefs:
        if not (swap := self._swap):
            return beliefs
        theta = self.theta(beliefs)
        return self.points(swap(theta, swap.is_nearer(theta, self.theta(pivot))))

    def order(self, beliefs: Beliefs) -> Array:
        """By the mean of the data that each explains, unless the prior says which is which."""
        orders, analysis = super().order(beliefs), self.analysis
        if self.is_ranked and not self.named(Role.MODE):
            return self.symmetry.likeliest_orders(self.theta(beliefs))
        if self.k > 1 and analysis.exact:
            keys = self._places(beliefs)
            for members in self.classes:
                orders[:, members] = members[np.argsort(keys[:, members], kind="stable")]
        return orders
