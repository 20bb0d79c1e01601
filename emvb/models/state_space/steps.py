"""The M-step of the state-space model: three regressions, and then a change of frame."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.kernels.kalman import System
from emvb.kernels.linalg import invert, outer, whiten
from emvb.models.state_space.frames import reframe, times
from emvb.models.state_space.statistics import Statistics, coefficients_of
from emvb.priors import Block, Role

#: For each regression, the blocks that are its intercept, any slopes, and its noise.
EQUATIONS = {
    "outputs": ("offsets", "loadings", "observation_variances"),
    "dynamics": ("drift", "transition", "state_covariance"),
    "start": ("initial_mean", "initial_covariance"),
}
_EQUATION_OF = {name: equation for equation, names in EQUATIONS.items() for name in names}


@dataclass(frozen=True, eq=False)
class Steps:
    blocks: Mapping[str, Block]

    @cached_property
    def _free(self) -> set[str]:
        return {name for name, block in self.blocks.items() if block.role is not Role.FIXED}

    @cached_property
    def _priors(self) -> dict[str, tuple[Array, Array, Array]]:
        """For each regression, which columns are free, and its prior's means and precisions."""
        tables: list[dict[str, Any]] = [{}, {}, {}]
        for *names, _ in EQUATIONS.values():
            for name in names:
                base, free = self.blocks[name].base, name in self._free
                values = np.full(base.mean.shape, free), base.mean, free * base.precision[..., 0, 0]
                for table, value in zip(tables, values, strict=True):
                    table[name] = value[None]
        frees, means, precisions = map(coefficients_of, tables)
        return {name: (frees[name][0, 0, 0], means[name], precisions[name]) for name in EQUATIONS}

    def noise(self, name: str, statistics: Statistics, system: System, bold: bool = False) -> Any:
        """The conditional distribution of a variance block, given the coefficients."""
        equation, base = _EQUATION_OF[name], self.blocks[name].base
        regression = getattr(statistics, equation)
        coefficients = coefficients_of(system._asdict())[equation]
        if equation == "outputs":
            return base.updated(*regression.squares(coefficients, bold))
        return base.updated(regression.count[:, None], regression.scatter(coefficients)[:, None])

    def gradient(self, name: str, statistics: Statistics, system: System) -> Array:
        """The slope of Q + ln prior in one block."""
        equation, value = _EQUATION_OF[name], getattr(system, name)
        intercept, *_, noise = EQUATIONS[equation]
        if name == noise:
            stored = value.reshape(-1, *self.blocks[name].support.shape)
            return self.noise(name, statistics, system).gradient(stored)
        cross = getattr(statistics, equation).cross(coefficients_of(system._asdict())[equation])
        if equation == "outputs":
            slope = cross[:, :, 0] / system.observation_variances[..., None]
        else:
            slope = invert(getattr(system, noise)) @ cross[:, 0]
        own = slope[..., 0] if name == intercept else slope[..., 1:]
        return own + self.blocks[name].prior_gradient(value)

    def maximise(self, statistics: Statistics, system: System, bold: bool = False) -> System:
        """Each regression's coefficients together, and then its noise."""
        new, old = {}, coefficients_of(system._asdict())
        for equation, (*names, _) in EQUATIONS.items():
            if self._free.intersection(names):
                solved = getattr(statistics, equation).solve(old[equation], *self._priors[equation])
                # NaN means that no row bears on the entry, so any value is a maximiser.
                solved = np.where(np.isnan(solved), old[equation], solved)
                for name, part in zip(names, (solved[..., 0], solved[..., 1:]), strict=False):
                    new[name] = part.reshape(getattr(system, name).shape)
        system = system._replace(**new)
        for *_, name in EQUATIONS.values():
            if name in self._free:
                before, mode = (
                    getattr(system, name),
                    self.noise(name, statistics, system, bold).mode,
                )
                mode = mode.reshape(before.shape)
                new[name] = np.where(np.isnan(mode), before, mode)
        return system._replace(**new)

    def _is_movable(self, name: str) -> bool:
        return name in self._free or not self.blocks[name].guess.any()

    @cached_property
    def _can_shift(self) -> bool:
        return {"drift", "offsets"} <= self._free and "initial_mean" not in self._free

    @cached_property
    def _can_scale(self) -> bool:
        shock, first = (self.blocks[f"{name}_covariance"].guess for name in ("state", "initial"))
        return (
            {"transition", "loadings"} <= self._free
            and "state_covariance" not in self._free
            and all(map(self._is_movable, ("drift", "initial_mean")))
            and ("initial_covariance" in self._free or np.array_equal(shock, first))
        )

    def expand(self, statistics: Statistics, system: System) -> System:
        """Parameter expansion (Liu, Rubin and Wu, 1998): estimate the held `initial_mean` and
        `state_covariance` after all, and then change the frame so that they are as they were."""
        k, start = system.drift.shape[1], statistics.start
        held, identity = system, np.eye(k)
        if self._can_shift:
            shift = self._shift(statistics, system)
            system = system._replace(initial_mean=held.initial_mean + shift)
            if "initial_covariance" in self._free:
                mode = self.noise("initial_covariance", statistics, system).mode[:, 0, 0]
                system = system._replace(initial_covariance=mode)
        coefficients = coefficients_of(system._asdict())
        if self._can_shift:
            system = reframe(system, identity, identity, shift)
        if self._can_scale:
            scatter = statistics.dynamics.scatter(coefficients["dynamics"])[:, 0]
            count = statistics.dynamics.count
            if "initial_covariance" not in self._free:
                scatter = scatter + start.scatter(coefficients["start"])[:, 0]
                count = count + start.count
            wanted = (scatter + self._prior_scatter(system)) / count[..., None]
            # Any change but one of scale would take a q with separate coordinates out of its family.
            mask = identity if statistics.separate else 1.0
            old, new = (whiten(each * mask)[0] for each in (held.state_covariance, wanted))
            inverse = held.state_covariance * mask @ old.mT @ new
            system = reframe(system, wanted * mask @ new.mT @ old, inverse)
        return system._replace(**{n: getattr(held, n) for n in self.blocks if n not in self._free})

    def _shift(self, statistics: Statistics, system: System) -> Array:
        """The best s in x = x' + s, which moves the first state's mean, the drift and offsets."""
        precision = invert(system.initial_covariance)
        gap = statistics.start.cross(system.initial_mean[:, None, :, None])[:, 0, :, 0]
        slope, curvature = times(precision, gap), statistics.start.count[..., None] * precision
        moves = {"offsets": system.loadings, "drift": system.transition - np.eye(gap.shape[1])}
        for name, move in moves.items():
            if (block := self.blocks[name]).role.uses_prior:
                slope = slope + times(move.mT, block.prior.gradient(getattr(system, name)))
                curvature = curvature + move.mT @ (block.prior.precision[..., 0] * move)
        return times(invert(curvature), slope)

    def _prior_scatter(self, system: System) -> Array | float:
        """The prior's slope in L at L = I, as the scatter that would pull as hard."""
        if not any(block.role.uses_prior for block in self.blocks.values()):
            return 0.0

        def slope(name: str) -> Array:
            block, value = self.blocks[name], getattr(system, name)
            stored = value.reshape(-1, *block.support.shape)
            return (block.prior_gradient(stored) + 0 * stored).reshape(value.shape)

        by_transition = slope("transition")
        pull = system.loadings.mT @ slope("loadings") + system.transition.mT @ by_transition
        pull -= by_transition @ system.transition.mT
        pull -= sum(outer(slope(name), getattr(system, name)) for name in ("drift", "initial_mean"))
        pull -= 2 * slope("initial_covariance") @ system.initial_covariance
        pull = system.state_covariance @ pull
        return (pull + pull.mT) / 2
