"""The M-step of the state-space model: three regressions, and then a change of frame."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import add
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.kernels.kalman import System
from emvb.kernels.linalg import invert, outer, whiten
from emvb.models.state_space import lead_in
from emvb.models.state_space.frames import reframe
from emvb.models.state_space.statistics import Regression, Statistics, coefficients_of
from emvb.priors import Block, Role

#: For each regression, the blocks that are its intercept, any slopes, and its noise.
EQUATIONS = {
    "outputs": ("offsets", "loadings", "observation_variances"),
    "dynamics": ("drift", "transition", "state_covariance"),
    "start": ("initial_mean", "initial_covariance"),
}
_EQUATION_OF = {name: equation for equation, names in EQUATIONS.items() for name in names}


def by_block(names: list[str], coefficients: Array) -> Parameters:
    """A regression's coefficients as its intercept's block and, if it has one, its slopes'."""
    return dict(zip(names, (coefficients[..., 0], coefficients[..., 1:]), strict=False))


@dataclass(frozen=True, eq=False)
class Steps:
    """The M-step and the gradient, for blocks in given roles."""

    blocks: Mapping[str, Block]

    @cached_property
    def free(self) -> set[str]:
        return {name for name, block in self.blocks.items() if block.role is not Role.FIXED}

    @cached_property
    def priors(self) -> dict[str, tuple[Array, Array, Array]]:
        """For each regression, which columns are free, and its prior's means and precisions."""
        tables: list[dict[str, Any]] = [{}, {}, {}]
        for *names, _ in EQUATIONS.values():
            for name in names:
                base, free = self.blocks[name].base, name in self.free
                values = np.full(base.mean.shape, free), base.mean, free * base.precision[..., 0, 0]
                for table, value in zip(tables, values, strict=True):
                    table[name] = value[None]
        frees, means, precisions = map(coefficients_of, tables)
        return {name: (frees[name][0, 0, 0], means[name], precisions[name]) for name in EQUATIONS}

    @cached_property
    def uses_prior(self) -> bool:
        return any(block.role.uses_prior for block in self.blocks.values())

    def prior_slope(self, name: str, system: System) -> Array:
        block, value = self.blocks[name], getattr(system, name)
        stored = value.reshape(-1, *block.support.shape)
        return (block.prior_gradient(stored) + 0 * stored).reshape(value.shape)

    @property
    def leads_in(self) -> bool:
        """Whether the first state's covariance follows from the dynamics: see `lead_in`."""
        return "initial_covariance" not in self.blocks

    def regressions(
        self, equation: str, statistics: Statistics, system: System
    ) -> list[Regression]:
        """All the rows that bear on an equation's blocks."""
        own = [getattr(statistics, equation)]
        if equation == "dynamics" and self.leads_in:
            own.append(lead_in.regression(statistics.start, system))
        return own

    def _noise(self, name: str, rows: list[Regression], system: System, bold: bool = False) -> Any:
        """The conditional distribution of a variance block, given the coefficients."""
        equation, belief = _EQUATION_OF[name], self.blocks[name].base
        coefficients = coefficients_of(system._asdict())[equation]
        for each in rows:
            if equation == "outputs":
                belief = belief.updated(*each.squares(coefficients, bold))
            else:
                belief = belief.updated(each.count[:, None], each.scatter(coefficients)[:, None])
        return belief

    def gradients(
        self, names: Collection[str], statistics: Statistics, system: System
    ) -> Parameters:
        """The slopes of Q + ln prior in some blocks."""
        slopes, coefficients = {}, coefficients_of(system._asdict())
        for equation in {_EQUATION_OF[name] for name in names}:
            *own, noise = EQUATIONS[equation]
            rows = self.regressions(equation, statistics, system)
            cross = reduce(add, (each.cross(coefficients[equation]) for each in rows))
            if equation == "outputs":
                slope = cross[:, :, 0] / system.observation_variances[..., None]
            else:
                slope = invert(getattr(system, noise)) @ cross[:, 0]
            for name, part in by_block(own, slope).items():
                slopes[name] = part + self.blocks[name].prior_gradient(getattr(system, name))
            if noise in names:
                stored = getattr(system, noise).reshape(-1, *self.blocks[noise].support.shape)
                slopes[noise] = self._noise(noise, rows, system).gradient(stored)
        return {name: slopes[name] for name in names}

    def maximise(self, statistics: Statistics, system: System, bold: bool = False) -> System:
        """Each regression's coefficients together, and then its noise."""

        def kept(name: str, value: Array) -> Array:
            """NaN means that no row bears on the entry, so any value is a maximiser."""
            value = value.reshape((old := getattr(system, name)).shape)
            return np.where(np.isnan(value), old, value)

        # The start goes first, since the lead-in's E-step takes its mean as given.
        for equation, (*names, noise) in reversed(EQUATIONS.items()):
            if not self.free.intersection(EQUATIONS[equation]):
                continue
            rows = reduce(add, self.regressions(equation, statistics, system))
            if self.free.intersection(names):
                solved = by_block(names, rows.solve(*self.priors[equation]))
                system = system._replace(**{name: kept(name, solved[name]) for name in names})
            if noise in self.free:
                mode = self._noise(noise, [rows], system, bold).mode
                system = system._replace(**{noise: kept(noise, mode)})
        return system

    def _is_movable(self, name: str) -> bool:
        return name in self.free or not self.blocks[name].guess.any()

    @cached_property
    def _can_shift(self) -> bool:
        return {"drift", "offsets"} <= self.free and "initial_mean" not in self.free

    @cached_property
    def can_scale(self) -> bool:
        return (
            {"transition", "loadings"} <= self.free
            and "state_covariance" not in self.free
            and all(map(self._is_movable, ("drift", "initial_mean")))
            and (self.leads_in or "initial_covariance" in self.free)
        )

    def expand(self, statistics: Statistics, system: System) -> System:
        """Parameter expansion (Liu, Rubin and Wu, 1998): estimate the held `initial_mean` and
        `state_covariance` after all, and then change the frame so that they are as they were.

        Only the free blocks of the result mean anything.
        """
        held, identity = system, np.eye(system.drift.shape[1])
        shift = self._shift(statistics, system) if self._can_shift else 0 * system.drift
        system = system._replace(initial_mean=held.initial_mean + shift)
        if "initial_covariance" in self.free:
            mode = self._noise("initial_covariance", [statistics.start], system).mode[:, 0, 0]
            system = system._replace(initial_covariance=mode)
        unshifted, system = system, reframe(system, identity, identity, shift)
        if self.can_scale:
            rows = self.regressions("dynamics", statistics, unshifted)
            coefficients = coefficients_of(unshifted._asdict())["dynamics"]
            scatter = sum(each.scatter(coefficients)[:, 0] for each in rows)
            count = sum(each.count[..., None] for each in rows)
            wanted = (scatter + self._prior_scatter(system)) / count
            # Only a change of scale keeps a q with separate coordinates in its family.
            mask = identity if statistics.separate else np.ones_like(identity)
            old, new = (whiten(each * mask)[0] for each in (held.state_covariance, wanted))
            inverse = held.state_covariance * mask @ old.mT @ new
            system = reframe(system, wanted * mask @ new.mT @ old, inverse)
        return system

    def _shift(self, statistics: Statistics, system: System) -> Array:
        """The best s in x = x' + s, which moves the first state's mean, the drift and offsets."""
        precision = invert(system.initial_covariance)
        gap = statistics.start.cross(system.initial_mean[:, None, :, None])[:, 0, :, 0]
        slope, curvature = np.matvec(precision, gap), statistics.start.count[..., None] * precision
        moves = {"offsets": system.loadings, "drift": system.transition - np.eye(gap.shape[1])}
        for name, move in moves.items():
            if (block := self.blocks[name]).role.uses_prior:
                slope = slope + np.matvec(move.mT, block.prior.gradient(getattr(system, name)))
                curvature = curvature + move.mT @ (block.prior.precision[..., 0] * move)
        return np.matvec(invert(curvature), slope)

    def _prior_scatter(self, system: System) -> Array | float:
        """The prior's slope in L at L = I, as the scatter that would pull as hard."""
        if not self.uses_prior:
            return 0.0
        slope = partial(self.prior_slope, system=system)
        by_transition = slope("transition")
        pull = system.loadings.mT @ slope("loadings") + system.transition.mT @ by_transition
        pull -= by_transition @ system.transition.mT
        pull -= sum(outer(slope(name), getattr(system, name)) for name in ("drift", "initial_mean"))
        if not self.leads_in:
            pull -= 2 * slope("initial_covariance") @ system.initial_covariance
        pull = system.state_covariance @ pull
        return (pull + pull.mT) / 2
