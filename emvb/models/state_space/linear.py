"""The state-space model's joint distribution: its steps, its starts and its symmetries."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.joint import Quantity
from emvb.kernels.kalman import System
from emvb.kernels.linalg import diagonal
from emvb.models.state_space import blocks, frames
from emvb.models.state_space.chain import Chain, noise_of
from emvb.models.state_space.starts import starts
from emvb.models.state_space.statistics import Statistics
from emvb.models.state_space.steps import Steps
from emvb.priors import Beliefs, Block, Point
from emvb.priors.block import guesses
from emvb.priors.part import Setting
from emvb.priors.supports import Positive
from emvb.protocols import Fitted

#: Starts are made from at most about this many rows.
_SEARCHED = 15_000


@dataclass(frozen=True, eq=False)
class Linear(Chain):
    noise: ClassVar[str] = "observation_variances"

    def declare(self, setting: Setting) -> dict[str, Block]:
        return blocks.declare(setting, self.dimension)

    @property
    def coords(self) -> dict[str, Any]:
        numbered = dict.fromkeys((*blocks.SQUARE, "eigenvalue"), np.arange(self.dimension))
        return numbered | {"column": list(self.profile.columns)}

    def system(self, beliefs: Beliefs) -> System:
        return self._system({name: belief.mean for name, belief in beliefs.items()})

    def _system(self, values: Parameters) -> System:
        public = {name: block.support.publish(values[name]) for name, block in self.blocks.items()}
        return System(**{name: np.array(value, order="C") for name, value in public.items()})

    def _points(self, system: System, held: Beliefs) -> Beliefs:
        own = {name: self.blocks[name].support.absorb(getattr(system, name)) for name in self.free}
        return held | {name: Point(value) for name, value in own.items()}

    # The M-step.

    @cached_property
    def _steps(self) -> Steps:
        return Steps(self.blocks)

    def update(self, statistics: Statistics, beliefs: Beliefs) -> Beliefs:
        return self._points(self._steps.maximise(statistics, self.system(beliefs)), beliefs)

    def leap(self, statistics: Statistics, beliefs: Beliefs) -> Beliefs:
        system = self._steps.maximise(statistics, self.system(beliefs), bold=True)
        return self._points(self._steps.expand(statistics, system), beliefs)

    def gradient(self, name: str, statistics: Statistics, points: Beliefs) -> Array:
        return self._steps.gradient(name, statistics, self.system(points))

    # The search.

    @property
    def restarts(self) -> int:
        return 4 if self.dimension == 1 else 8

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        data = self.subsample(data, _SEARCHED, rng) if len(data) > _SEARCHED else data
        made = starts(data, self.profile, self.system(guesses(self.blocks)), self.free, rng)
        system = System(*map(np.concatenate, zip(*islice(made, count), strict=True)))
        return self._points(system, guesses(self.blocks, count))

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        if data.lengths is None or len(data.lengths) < 2 or "initial_covariance" in self.free:
            return []
        firsts = [local.statistics().start for _, local in fitted.infer(data, fitted.centre)]
        start = sum(firsts[1:], firsts[0])
        spread = diagonal(start.scatter(start.origin)) / diagonal(start.noise)
        if not spread.max() > 4 * start.count.item() + 10:
            return []
        return [
            "the sequences start much further apart than initial_covariance allows, which biases "
            "the rest; give a larger one in `fixed`"
        ]

    # Symmetries.

    @cached_property
    def _held(self) -> list[str]:
        return [name for name in self.blocks if name not in self.free]

    def _is_symmetry(self, axes: Array) -> bool:
        """Whether neither a fixed block nor the prior can tell a change of axes from none."""
        variances = [
            block.prior.variance / block.unit**2
            for name, block in self.blocks.items()
            if name in self.free and name in ("transition", "drift", "loadings", "initial_mean")
        ]
        blind = np.array_equal(np.abs(axes), np.eye(len(axes))) or not any(
            np.ptp(each, axis=-1).max() > 1e-9 * each.max() for each in variances
        )
        return blind and frames.preserves(self.system(guesses(self.blocks)), self._held, axes)

    @cached_property
    def _rotates(self) -> bool:
        k = self.dimension
        turn = np.linalg.qr(np.cos(np.arange(k * k) ** 2.0).reshape(k, k))[0]
        return k > 1 and self._is_symmetry(turn)

    @cached_property
    def _mirrors(self) -> Array:
        """(·, k) the groups of coordinates whose sign is arbitrary."""
        k = self.dimension
        for groups in (np.eye(k), np.ones((1, k))):
            if chosen := [each for each in groups if self._is_symmetry(np.diag(1 - 2 * each))]:
                return np.array(chosen)
        return np.empty((0, k))

    @property
    def log_copies(self) -> float:
        return np.log(2) * (0 if self._rotates else len(self._mirrors))

    @cached_property
    def redundant(self) -> int:
        k, moved = self.dimension, set(self._held) - {self.noise}
        if self._rotates and {"state_covariance", "initial_mean"} <= moved:
            return k * (k - 1) // 2
        return frames.count_symmetries(self.system(guesses(self.blocks)), self._held)

    def _standard(self, system: System, rotate: bool) -> System:
        seen = frames.responses(system, noise_of(self.profile))
        axes = frames.principal_axes(seen) if rotate else np.eye(self.dimension)
        axes = axes * frames.signs(seen @ axes, self._mirrors)[:, None]
        return System(*map(np.ascontiguousarray, frames.reframe(system, axes, axes.mT)))

    def canonical(self, beliefs: Beliefs) -> Beliefs:
        """Only signs are set, since a rotation changes the bound of a q with separate coordinates."""
        if not len(self._mirrors):
            return beliefs
        return self._points(self._standard(self.system(beliefs), rotate=False), beliefs)

    def shown_system(self, points: Beliefs) -> System:
        system = self.system(points)
        return self._standard(system, rotate=True) if self._rotates else system

    # What a fit reports.

    @cached_property
    def derived(self) -> Mapping[str, Quantity]:
        turned = [name for name in self.free if "coordinate" in self.blocks[name].dims]
        return {
            name: Quantity(self.blocks[name].support, self.blocks[name].dims)
            for name in (turned if self._rotates else ())
        } | {"eigenvalue_moduli": Quantity(Positive((self.dimension,)), ("eigenvalue",))}

    def derive(self, values: Parameters) -> Parameters:
        system = self._system(values)
        sound = np.isfinite(system.transition).all(axis=(1, 2))
        moduli = np.full_like(system.drift, np.nan)
        moduli[sound] = -np.sort(-np.abs(np.linalg.eigvals(system.transition[sound])))
        system = self._standard(system, rotate=True) if self._rotates else system
        turned = {name: getattr(system, name) for name in self.derived if name in self.blocks}
        return turned | {"eigenvalue_moduli": moduli}

    @property
    def shown(self) -> list[str]:
        return ["eigenvalue_moduli"] * ("transition" in self.free) + self.free
