"""The local level: a random walk, seen through noise."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
from emvb.priors.block import batch_size, guesses, take
from emvb.priors.part import Setting
from emvb.protocols import EXACT_Q, Fitted, Local, Q, Shard, Span
from emvb.tables import some

NOISE, LEVEL = "observation_variance", "level_variance"
#: Starts are chosen among ratios of the two variances that are this far apart, on this many rows.
_SPACING, _SCANNED = 3.0, 20_000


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

    def declare(self, setting: Setting) -> dict[str, Block]:
        profile, unit = setting.profile, noise_of(setting.profile).reshape(())
        # A simulation has no data to follow, and starts at 0.
        setting.hyperparameter("initial_mean", np.nan_to_num(profile.mean[0]), above=-np.inf)
        wide = 100 * np.maximum(profile.variance[0], unit)
        setting.hyperparameter("initial_variance", np.nan_to_num(wide))
        blocks = variance_block(setting, NOISE, "observation", unit, (), conjugate=True)
        return blocks | variance_block(setting, LEVEL, "level", unit, (), conjugate=True)

    @property
    def coords(self) -> dict[str, Any]:
        return {}

    @property
    def origin(self) -> float:
        return float(np.nan_to_num(self.profile.mean[0]))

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
        regression = statistics.outputs if name == NOISE else statistics.dynamics
        count, squares = regression.squares(regression.origin, bold)
        return self.blocks[name].base.updated(count[:, 0], squares[:, 0])

    def leap(self, statistics: Statistics, beliefs: Beliefs) -> Beliefs:
        """MacKay's step, whose rate stays near ½ where EM's goes to 1 as a variance goes to 0."""
        if self.has_vb:
            return self.update(statistics, beliefs)
        return beliefs | {
            name: Point(self.conditional(name, statistics, beliefs, bold=True).mode)
            for name in self.free
        }

    @property
    def restarts(self) -> int:
        return 2

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        """The peaks of the likelihood along Var(y_t+1 − y_t) = level + 2 × observation variance.

        There can be two, one of them at a level that never moves.
        """
        data = self.subsample(data, _SCANNED, rng) if len(data) > _SCANNED else data
        ratios = np.exp(np.arange(np.log(100), -2 * np.log(len(data)), -np.log(_SPACING)))
        noise = 2 * self.blocks[NOISE].unit / (2 + ratios)
        trials = {NOISE: Point(noise), LEVEL: Point(noise * ratios)}
        grid = guesses(self.blocks, len(ratios)) | {name: trials[name] for name in self.free}
        whole = self.shard(data, Span(slice(0, len(data)), self.layout.edges(data)))
        values = np.nan_to_num(self.local_step(grid)(whole).bound, nan=-np.inf)
        around = np.pad(values, 1, constant_values=-np.inf)
        peaks = (values >= around[:-2]) & (values >= around[2:])
        return take(grid, np.resize(np.lexsort((-values, ~peaks)), count))

    def predict(self, fitted: Fitted, data: Data) -> Parameters:
        moments = self.moments(fitted, data)
        columns = (*moments["signal"], *moments["forecast"])
        names = ("level", "level_sd", "forecast", "forecast_sd")
        return {name: column[:, 0] for name, column in zip(names, columns, strict=True)}

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        states, rows = super().sample(points, lengths, rng)
        return states[:, 0] + self.origin, rows
