"""The state-space model's joint distribution: its steps, its starts and its symmetries."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import islice
from operator import add
from typing import Any, ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.joint import Quantity
from emvb.kernels.kalman import System
from emvb.kernels.linalg import diagonal, whiten
from emvb.models.state_space import blocks, frames, lead_in, shortcut
from emvb.models.state_space.chain import Chain, noise_of
from emvb.models.state_space.starts import starts
from emvb.models.state_space.statistics import Statistics
from emvb.models.state_space.steps import Steps
from emvb.priors import Beliefs, Block, Point, Role
from emvb.priors.block import guesses
from emvb.priors.part import Setting
from emvb.priors.supports import Covariance, Positive
from emvb.protocols import Fitted

#: Starts are made from at most about this many rows.
_SEARCHED = 15_000


@dataclass(frozen=True, eq=False)
class Linear(Chain):
    """
    Attributes:
        leads_in: Whether `initial_covariance` follows from the dynamics, and so is not a block.
    """

    leads_in: bool = True

    noise: ClassVar[str] = "observation_variances"

    def declare(self, setting: Setting) -> dict[str, Block]:
        return blocks.declare(setting, self.dimension, self.leads_in)

    @property
    def coords(self) -> dict[str, Any]:
        numbered = dict.fromkeys((*blocks.SQUARE, "eigenvalue"), np.arange(self.dimension))
        return numbered | {"column": list(self.profile.columns)}

    def system(self, beliefs: Beliefs) -> System:
        return self._system({name: belief.mean for name, belief in beliefs.items()})

    def _system(self, values: Parameters) -> System:
        public = {name: block.support.publish(values[name]) for name, block in self.blocks.items()}
        for name in {"state_covariance", "initial_covariance"}.intersection(self.free):
            # The filter would accept a slightly indefinite matrix, so it is made to fail here.
            public[name] = public[name] + 0 * whiten(public[name])[1][:, None, None]
        if self.leads_in:
            dynamics = public["transition"], public["state_covariance"]
            public["initial_covariance"] = lead_in.covariances(*dynamics)[-1]
        return System(**{name: np.array(value, order="C") for name, value in public.items()})

    def _points(self, system: System, held: Beliefs, names: Collection[str] = ()) -> Beliefs:
        """`held`, with the system's values for the named blocks, or else for the free ones."""
        own = {n: self.blocks[n].support.absorb(getattr(system, n)) for n in names or self.free}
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

    def shortcut(
        self, points: Beliefs, e_step: Callable[[Beliefs], Any], most: int
    ) -> tuple[Beliefs, int]:
        def evaluate(system: System) -> tuple[Array, Statistics]:
            value, _, statistics = e_step(self._points(system, points, self.blocks))
            return value, statistics

        system, spent = shortcut.climb(self._steps, self.system(points), evaluate, most)
        return self._points(system, points), spent

    def gradient(self, name: str, statistics: Statistics, points: Beliefs) -> Array:
        return self.gradients([name], statistics, points)[name]

    def gradients(
        self, names: Iterable[str], statistics: Statistics, points: Beliefs
    ) -> Parameters:
        return self._steps.gradients(list(names), statistics, self.system(points))

    # The search.

    @property
    def restarts(self) -> int:
        return 4 if self.dimension == 1 else 8

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        data = data.glimpse
        data = self.subsample(data, _SEARCHED, rng) if len(data) > _SEARCHED else data
        made = starts(data, self.profile, self.system(guesses(self.blocks)), self.free, rng)
        system = System(*map(np.concatenate, zip(*islice(made, count), strict=True)))
        return self._points(system, guesses(self.blocks, count))

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        return [*self._silent(fitted, data), *self._scattered(fitted, data.glimpse)]

    def _silent(self, fitted: Fitted, data: Data) -> Iterator[str]:
        """Even summed over all the rows, some direction's shocks would not show."""
        seen = self._responses(fitted.centre)
        if self.blocks["loadings"].role is not Role.MAXIMUM or not np.isfinite(seen).all():
            return
        if np.linalg.svdvals(seen).min() < min(0.3 / data.n, 0.02):
            yield (
                "the maximum is on the boundary: in some direction the state has no noise, so "
                "entries of transition, drift and loadings have arbitrary sizes, though "
                "eigenvalue_moduli and predictions stand. A smaller k, or map, avoids this"
            )

    def _scattered(self, fitted: Fitted, data: Data) -> Iterator[str]:
        if data.lengths is None or len(data.lengths) < 2 or "initial_covariance" in self.free:
            return
        start = reduce(
            add, (own.statistics().start for _, own in fitted.infer(data, fitted.centre))
        )
        spread = diagonal(start.scatter(start.origin)) / diagonal(start.noise)
        if spread.max() > 3 * start.count.item() + 10:
            yield (
                "the sequences start much further apart than initial_covariance allows, which "
                "biases the other blocks; give a larger one in `fixed`"
            )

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
        system, rng = self.system(guesses(self.blocks)), np.random.default_rng(0)
        generic = {name: rng.standard_normal(getattr(system, name).shape) for name in self.free}
        return frames.count_symmetries(system._replace(**generic), self._held)

    def _standard(self, system: System, rotate: bool, pivot: System | None = None) -> System:
        noise = noise_of(self.profile)
        seen = frames.responses(system, noise)
        axes = frames.principal_axes(seen) if rotate else np.eye(self.dimension)
        seen = seen @ axes
        towards = seen**2 if pivot is None else frames.responses(pivot, noise)
        axes = axes * frames.signs((seen * towards).sum(axis=1), self._mirrors)[:, None]
        return System(*map(np.ascontiguousarray, frames.reframe(system, axes, axes.mT)))

    def canonical(self, beliefs: Beliefs) -> Beliefs:
        """Only signs are set: a rotation changes the bound of a q with separate coordinates."""
        return self._signed(beliefs, None)

    def nearest(self, beliefs: Beliefs, pivot: Beliefs) -> Beliefs:
        return self._signed(beliefs, self.system(pivot))

    def _signed(self, beliefs: Beliefs, pivot: System | None) -> Beliefs:
        if not len(self._mirrors):
            return beliefs
        return self._points(self._standard(self.system(beliefs), False, pivot), beliefs)

    def shown_system(self, points: Beliefs) -> System:
        system = self.system(points)
        return self._standard(system, rotate=True) if self._rotates else system

    def units(self, points: Beliefs) -> Mapping[str, Array]:
        sizes = np.ones(self.dimension)
        if "loadings" in self.free:
            # A coordinate with little noise of its own is large, and the columns see it faintly.
            shown = np.linalg.norm(self._responses(points), axis=0) * self.blocks["drift"].unit
            sizes = np.where(shown > 0, np.maximum(0.1 / shown, 1), 1)
        # Only the first rows tell the origin of the state, however many follow.
        vague = np.sqrt(self.profile.n)
        scales = {"transition": sizes[:, None] / sizes, "loadings": 1 / sizes}
        scales |= {"drift": vague * sizes, "offsets": vague, "initial_mean": vague * sizes}
        return {name: self.blocks[name].unit * scale for name, scale in scales.items()}

    def _responses(self, points: Beliefs) -> Array:
        return frames.responses(self.system(points), noise_of(self.profile), self.dimension)[0]

    # What a fit reports.

    @cached_property
    def derived(self) -> Mapping[str, Quantity]:
        k = self.dimension
        turned = [
            name for name in self.free if self._rotates and "coordinate" in self.blocks[name].dims
        ]
        derived = {
            name: Quantity(self.blocks[name].support, self.blocks[name].dims) for name in turned
        }
        if self.leads_in:
            derived["initial_covariance"] = Quantity(Covariance.of(k), blocks.SQUARE)
        return derived | {"eigenvalue_moduli": Quantity(Positive((k,)), ("eigenvalue",))}

    def derive(self, values: Parameters) -> Parameters:
        system = self._system(values)
        sound = np.isfinite(system.transition).all(axis=(1, 2))
        moduli = np.full_like(system.drift, np.nan)
        moduli[sound] = -np.sort(-np.abs(np.linalg.eigvals(system.transition[sound])))
        system = self._standard(system, rotate=True) if self._rotates else system
        turned = {name: getattr(system, name) for name in self.derived if name in System._fields}
        return turned | {"eigenvalue_moduli": moduli}

    @property
    def shown(self) -> list[str]:
        return ["eigenvalue_moduli"] * ("transition" in self.free) + self.free
