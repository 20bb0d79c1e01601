"""The local level: a random walk, seen through noise."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.data.columns import automatic_name
from emvb.errors import InputError
from emvb.joint import Joint
from emvb.kernels.kalman import System
from emvb.models.state_space.chain import Chain, ChainModel, noise_of, variance_block
from emvb.models.state_space.statistics import Statistics
from emvb.priors import Beliefs, Block, InverseGamma, Point
from emvb.priors.block import batch_size, take
from emvb.priors.part import Setting
from emvb.protocols import EXACT_Q, Fitted, Local, Q, Shard, Span
from emvb.tables import some

NOISE, LEVEL = "observation_variance", "level_variance"
_EQUATIONS = {NOISE: "outputs", LEVEL: "dynamics"}
#: The scan for starts tries as many ratios of the variances as make about this many rows in all.
_SCANNED, _FEWEST, _MOST = 20_000, 8, 20
#: The nudge that gives Newton's method its curvature, and the gain in nats at which it stops.
_NUDGE, _SETTLED = 1e-6, 1e-5


@dataclass(frozen=True)
class LocalLevel(ChainModel):
    """y_t = level_t + N(0, observation_variance), level_t+1 = level_t + N(0, level_variance).

    The level at each sequence's first row is N(initial_mean, initial_variance). Those two are keys
    of `prior` under every method, and are not estimated.
    """

    name: ClassVar[str] = "local-level"

    def check(self, data: Data) -> None:
        super().check(data)
        if len(data.columns) > 1:
            raise InputError(
                f"a local level follows one column, but there are {len(data.columns)} "
                f"({some(data.columns, 5)}); choose one with `columns`, or use a state-space model"
            )

    def assemble(self, setting: Setting) -> Joint:
        return Level().bind(setting)

    def blank_columns(self, stated: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        return {automatic_name(0): ()}


@dataclass(frozen=True, eq=False)
class Level(Chain):
    """The filter sees levels less `origin`, so that a far origin costs it no digits."""

    noise: ClassVar[str] = NOISE
    patience: ClassVar[int] = 0

    def declare(self, setting: Setting) -> dict[str, Block]:
        profile, unit = setting.profile, noise_of(setting.profile).reshape(())
        # A simulation has no data to follow, and starts at 0.
        blank = np.isnan(unit)
        setting.hyperparameter("initial_mean", 0.0 if blank else profile.mean[0], above=-np.inf)
        wide = 100 * np.maximum(profile.variance[0], unit)
        setting.hyperparameter("initial_variance", 0.0 if blank else wide)
        blocks = variance_block(setting, NOISE, "observation", unit, (), conjugate=True)
        return blocks | variance_block(setting, LEVEL, "level", unit, (), conjugate=True)

    @property
    def coords(self) -> dict[str, Any]:
        return {}

    @cached_property
    def origin(self) -> float:
        return 0.0 if np.isnan(mean := self.profile.mean[0]) else float(mean)

    def system(self, beliefs: Beliefs) -> System:
        """Under VB, each variance is 1 / E[1 / variance], which is what `typical` gives."""
        ones = np.ones((batch_size(beliefs), 1))
        return System(
            initial_mean=ones * (self.prior["initial_mean"] - self.origin),
            initial_covariance=ones[:, None] * self.prior["initial_variance"],
            transition=ones[:, None],
            drift=0 * ones,
            state_covariance=beliefs[LEVEL].typical[:, None, None].copy(),
            loadings=ones[:, None],
            offsets=ones * self.origin,
            observation_variances=beliefs[NOISE].typical[:, None].copy(),
        )

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        infer = super().local_step(beliefs, q)
        if all(isinstance(belief, Point) for belief in beliefs.values()):
            return infer
        # The filter counts ln(1 / E[1 / variance]) for each noise term, where F has E ln variance.
        cell, step = (
            np.nan_to_num(np.log(beliefs[name].typical) - beliefs[name].mean_log) / 2
            if isinstance(beliefs[name], InverseGamma)
            else 0.0
            for name in (NOISE, LEVEL)
        )

        def corrected(shard: Shard) -> Local:
            local, series = infer(shard), shard.encoded
            shares = np.outer(cell, series.seen) + np.outer(step, np.roll(series.linked, 1))
            bound = local.bound + shares @ shard.frequencies
            return local._replace(bound=bound, normalisers=local.normalisers + shares)

        return corrected

    def conditional(
        self, name: str, statistics: Statistics, beliefs: Beliefs, bold: bool = False
    ) -> InverseGamma:
        regression = getattr(statistics, _EQUATIONS[name])
        count, squares = regression.squares(bold=bold)
        return self.blocks[name].base.updated(count[:, 0], squares[:, 0])

    def leap(self, statistics: Statistics, beliefs: Beliefs) -> Beliefs:
        """MacKay's step, whose rate stays near ½ where EM's goes to 1 as a variance goes to 0."""
        if self.has_vb:
            return self.update(statistics, beliefs)
        return beliefs | {
            name: Point(self.conditional(name, statistics, beliefs, bold=True).mode)
            for name in self.free
        }

    def shortcut(
        self, points: Beliefs, e_step: Callable[[Beliefs], Any], most: int
    ) -> tuple[Beliefs, int]:
        """Newton's method in the standard deviations, where 0 is a point like any other.

        Where it would not climb, `leap` takes the step.
        """
        if self.has_vb or not (names := self.free):
            return points, 0
        nudges = 1 + _NUDGE * np.eye(len(names) + 1, len(names), -1)
        least, best = 1e-15 * np.sqrt(self.blocks[NOISE].unit), -np.inf
        batch = take(points, np.zeros(len(nudges), dtype=int))

        def roots(beliefs: Beliefs) -> Array:
            return np.sqrt([beliefs[name].mean[0] for name in names])

        def at(sds: Array) -> Beliefs:
            return {name: Point(own**2) for name, own in zip(names, sds.T, strict=True)}

        sds, retreat, spent = roots(points), None, 0
        while spent + len(nudges) <= most:
            value, _, statistics = e_step(trial := batch | at(tried := sds * nudges))
            spent += len(nudges)
            if not value[0] > best:
                if retreat is None:
                    break
                sds, retreat = roots(self.leap(*retreat)), None
                continue
            points, best = points | at(tried[:1]), value[0]
            slopes = 2 * tried * np.transpose([self._slope(n, statistics, trial) for n in names])
            # Steps are relative to each sd, so that a tiny one leaves the equations well scaled.
            slope, curvature = slopes[0] * sds, (slopes[0] - slopes[1:]) * sds / _NUDGE
            if not (curvature[0, 0] > 0 and np.linalg.det(curvature) > 0):
                sds, retreat = roots(self.leap(statistics, trial)), None
                continue
            step = np.linalg.solve(curvature.T, slope)
            sds = np.maximum(np.abs(sds * (1 + step)), least)
            if slope @ step < _SETTLED:
                return points | at(sds[None]), spent
            retreat = statistics, trial
        return points, spent

    def _slope(self, name: str, statistics: Statistics, points: Beliefs) -> Array:
        """That of F at the E-step's own θ. Unlike `gradient`, it keeps its digits next to 0."""
        variance, rows = points[name].mean, getattr(statistics, _EQUATIONS[name])
        own = rows.products[:, 0, -1, -1] / (2 * variance**2)
        return own + self.blocks[name].prior_gradient(variance)

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        """The peaks of the likelihood over the ratio of the variances. There can be two."""
        logs, values = self._scan(data.glimpse)
        before, after = np.append(-np.inf, values[:-1]), np.append(values[1:], -np.inf)
        peaks = (values >= before) & (values >= after)
        # A peak lies at the top of the parabola through it and its neighbours.
        offsets = (after - before) / (2 * values - before - after) / 2
        offsets = np.where(peaks & np.isfinite(offsets), offsets, 0)
        values = np.where(offsets != 0, values + offsets * (after - before) / 4, values)
        places = np.arange(len(values))
        chosen = (places + offsets)[np.lexsort((-values, ~peaks))[np.arange(count) % len(values)]]
        return {name: Point(np.exp(np.interp(chosen, places, own))) for name, own in logs.items()}

    def _scan(self, data: Data) -> tuple[Parameters, Array]:
        """The variances' logarithms along a grid of ratios, and the likelihood there."""
        n = len(data)
        size, step = min(max(_SCANNED // n, _FEWEST), _MOST), max(_SCANNED // n, 1)
        ratios = 100 * (1e-3 / n**2) ** (np.arange(size) / (size - 1))
        # Var(y_t+1 − y_t) = level variance + 2 × observation variance.
        noise = 2 * self.blocks[NOISE].unit / (2 + ratios)
        trials = {NOISE: noise, LEVEL: noise * ratios}
        trials |= {name: self.blocks[name].guess.repeat(size) for name in trials.keys() - self.free}
        whole = self.shard(data, Span(slice(0, n), self.layout.edges(data)))

        changes = whole.encoded.seen[:, 0] @ whole.frequencies - whole.encoded.weights.sum()
        rescales = len(self.free) == 2 and n < _SCANNED and changes > 0
        tried = {name: np.append(own, 2 * own) if rescales else own for name, own in trials.items()}
        pieces = (
            {name: Point(own[i : i + step]) for name, own in tried.items()}
            for i in range(0, len(tried[NOISE]), step)
        )
        values, scale = np.concatenate([self.local_step(own)(whole).bound for own in pieces]), 1.0
        if rescales:
            # With both variances times c, ln p = a − changes × (ln c + scale / c) / 2.
            values, doubled = values.reshape(2, size)
            scale = np.fmax(4 * (doubled - values) / changes + 2 * np.log(2), 0.1)
            values = values + changes * (scale - 1 - np.log(scale)) / 2
        return {name: np.log(scale * own) for name, own in trials.items()}, values

    def predict(self, fitted: Fitted, data: Data) -> Parameters:
        moments = self.moments(fitted, data)
        columns = (*moments["signal"], *moments["forecast"])
        names = ("level", "level_sd", "forecast", "forecast_sd")
        results = {name: column[:, 0] for name, column in zip(names, columns, strict=True)}
        return results | {"log_density": fitted.average(data)}

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        states, rows = super().sample(points, lengths, rng)
        return states[:, 0] + self.origin, rows
