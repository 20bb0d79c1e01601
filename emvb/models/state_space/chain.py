"""What the two models share: all that follows from their parameters as a Kalman `System`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.data.profile import Profile
from emvb.errors import InputError
from emvb.graph import Factor, Form, Graph, Variable, each, neighbours
from emvb.joint import Joint
from emvb.kernels import kalman, paths
from emvb.kernels.kalman import System
from emvb.kernels.linalg import diagonal, whiten
from emvb.layouts import Layout, Sequences, cut, edges_of
from emvb.models.base import Model
from emvb.models.state_space import posteriors
from emvb.models.state_space.posteriors import LINKS, Series
from emvb.priors import Beliefs, Block, InverseGamma, Role
from emvb.priors.block import batch_size, take
from emvb.priors.part import Setting
from emvb.priors.supports import Positive
from emvb.protocols import DRAWS, EXACT, EXACT_Q, Fitted, Local, Q, Shard, Span

#: The most numbers, rows × k², in the covariances of one sequence's states.
MOST_COVARIANCES = 2**28
#: Predictions average over up to this many draws of θ, and fewer past so many nanoseconds.
_DRAWS, _WORK = 200, 2e9
#: A forecast is exact when its variance is below this share of that of the column's changes.
_EXACT = 1e-11


@dataclass(frozen=True)
class ChainModel(Model):
    layout: ClassVar[Layout] = Sequences()

    def profile(self, data: Data) -> Profile:
        """Adds the scale of each column's changes, which a trend inflates less than its variance.

        `noise` is half the mean square of the differences between successive values, and `trend`
        is their mean.
        """
        profile = super().profile(data)
        count, first, second = sum(data.map(_changes), np.zeros((3, 1)))
        noise = np.where(second > 0, second / count / 2, profile.variance)
        return replace(profile, extras={"noise": noise, "trend": first / np.maximum(count, 1e-300)})


def _changes(data: Data) -> Array:
    """(3, columns) the number, sum and sum of squares of the changes within sequences."""
    edges, sums = edges_of(data), np.empty((3, len(data.columns)))
    sequence, weights = np.arange(len(edges) - 1).repeat(np.diff(edges)), data.frequencies()
    for j, column in enumerate(data.values.T):
        seen = np.flatnonzero(~np.isnan(column)) if data.missing else slice(None)
        changes = np.diff(column[seen].astype(float))
        shares = weights[seen][1:] * (np.diff(sequence[seen]) == 0)
        sums[:, j] = shares.sum(), shares @ changes, shares @ changes**2
    return sums


def noise_of(profile: Profile) -> Array:
    """(columns,) a variance of the size of the changes: 1 if there are none, NaN without data."""
    noise = profile.extras.get("noise", profile.variance)
    return np.where(noise == 0, 1.0, noise)


def variance_block(
    setting: Setting, name: str, key: str, unit: Array, dims: tuple[str, ...], conjugate: bool
) -> dict[str, Block]:
    """Variances of up to about `unit`, under a prior that reaches as low as n rows can see."""
    shape = setting.hyperparameter(f"{key}_shape", np.full(unit.shape, 0.25))
    scale = setting.hyperparameter(f"{key}_scale", unit / max(setting.profile.n, 10))
    prior, support = InverseGamma(shape, scale), Positive(unit.shape)
    return setting.block(name, prior, support, dims, guess=unit / 2, unit=unit, conjugate=conjugate)


@dataclass(frozen=True, eq=False)
class Chain(Joint):
    """
    Attributes:
        dimension: The number of coordinates of the state.
    """

    dimension: int = 1

    #: The block that holds the variances of the observation noise.
    noise: ClassVar[str]

    def system(self, beliefs: Beliefs) -> System:
        raise NotImplementedError

    def shown_system(self, points: Beliefs) -> System:
        """The system with its states on the axes that the reported parameters use."""
        return self.system(points)

    @property
    def families(self) -> tuple[str, ...]:
        """With one coordinate, the other restricted families are the exact one and "time"."""
        return (EXACT, *LINKS) if self.dimension > 1 else (EXACT, "time", DRAWS)

    def graph(self, data: Data) -> Graph:
        k, d, listed = self.dimension, self.width, min(len(data), 6)
        dynamics = Factor(
            "p(x_t+1 | x_t)", {"states": neighbours(listed)}, Form.GAUSSIAN, 20 + k * k
        )
        outputs = Factor("p(y_t | x_t)", {"states": each(listed)}, Form.GAUSSIAN, d * (10 + 3 * k))
        states = Variable("states", listed, dimension=k)
        return Graph([states], [dynamics, outputs], len(data) / listed)

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        k, d, n = self.dimension, self.width, len(data)
        sequences = 1 if data.lengths is None else len(data.lengths)
        unsettled = min(n, 40 * (sequences + data.missing))
        work = n * (50 + 8 * k * k + d * (10 + 4 * k))
        work += unsettled * (500 + 12 * k**3 + d * (200 + 20 * k * k))
        if q.family != EXACT:
            work += n * (150 + 60 * k * k + 10 * d + q.draws * (20 + 25 * k))
        return work

    @property
    def scratch(self) -> int:
        return self.width + self.dimension * (self.dimension + 2)

    def shard(self, data: Data, span: Span) -> Shard:
        assert span.edges is not None
        if (n := int(span.edges[-1])) * self.dimension**2 > MOST_COVARIANCES:
            raise InputError(
                f"a sequence of {n:,} rows with k = {self.dimension} is past the limit, "
                f"rows × k² = {MOST_COVARIANCES:,}; lower k, or cut it into sequences"
            )
        rows = np.require(data.values[span.rows], np.float64, ["C", "W"])
        frequencies = data.frequencies(span.rows)
        weights = frequencies[span.edges[:-1]].astype(float)
        return Shard(span, Series(rows, span.edges, weights), frequencies)

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        system = self.system(beliefs)
        if q.family != EXACT and self._noiseless:
            raise InputError(
                f"with {self._noiseless[0]} fixed at 0 the states have no density, which vem and "
                "mcem need; use em"
            )

        def infer(shard: Shard) -> Local:
            if q.family == EXACT:
                shares, statistics = posteriors.exact(system, shard.encoded)
            elif q.family == DRAWS:
                shares, statistics = posteriors.drawn(system, shard.encoded, q.draws, q.rng(shard))
            else:
                shares, statistics = posteriors.restricted(system, shard.encoded, q.family)
            # A pairwise sum leaves less rounding error for the stopping rule to mistake for gain.
            return Local((shares * shard.frequencies).sum(axis=1), statistics, shares)

        return infer

    def subsample(self, data: Data, rows: int, rng: Rng, favoured: Array | None = None) -> Data:
        """Sequences are cut short but never split, since their starts are part of the model."""
        edges = edges_of(data)
        count = min(len(edges) - 1, max(rows * (len(edges) - 1) // len(data), 1))
        chosen = np.sort(rng.choice(len(edges) - 1, count, replace=False))
        short = cut(data, edges[chosen], np.minimum(np.diff(edges)[chosen], rows))
        return data if np.isnan(short.values).mean(axis=0).max() > 0.99 else short

    @cached_property
    def _noiseless(self) -> list[str]:
        variances = {n: b for n, b in self.blocks.items() if isinstance(b.support, Positive)}
        return [n for n, b in variances.items() if b.role is Role.FIXED and not b.guess.all()]

    @property
    def _unguarded(self) -> bool:
        """Whether nothing stops the noise of a column from going to 0."""
        return self.blocks[self.noise].role is Role.MAXIMUM

    def check_estimable(self, data: Data) -> None:
        for name, variance in zip(self.profile.columns, self.profile.variance, strict=True):
            if variance == 0 and self._unguarded:
                raise InputError(
                    f"column {name!r} is constant, so its likelihood has no maximum; leave it out "
                    "with `columns`"
                )
        cells, size = data.n * self.profile.seen.sum(), self.size - self.redundant
        if self._unguarded and cells < size:
            raise InputError(
                f"{cells:.6g} observed value(s) cannot determine {size} parameters; use more rows, "
                "a smaller model, or map"
            )
        if self.free and max(data.map(lambda part: np.diff(edges_of(part)).max())) == 1:
            raise InputError(
                "every sequence has one row, which says nothing of how the state moves; check "
                "`sequence`, or use factor analysis"
            )

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        """The likelihood is unbounded where a cell's forecast has no error at all."""
        system, scale = self.system(beliefs), noise_of(self.profile)
        noiseless = ~(system.observation_variances > _EXACT * scale) & self._unguarded
        reasons = [""] * len(noiseless)
        if noiseless.any():
            rows = np.zeros((self.dimension + 1, self.width))
            _, path = kalman.forward(system, rows, np.array([0, len(rows)]), every_row=True)
        for member in np.flatnonzero(noiseless.any(axis=1)):
            columns = np.flatnonzero(noiseless[member])
            loadings = system.loadings[member, columns]
            forecast = loadings @ path.covariances[member, -1] @ loadings.T
            forecast += np.diag(system.observation_variances[member, columns])
            exact = ~(diagonal(whiten(forecast)[0]) ** -2.0 > _EXACT * scale[columns])
            if exact.any():
                name = self.profile.columns[columns[exact.argmax()]]
                reasons[member] = (
                    f"column {name!r} is predicted without error from earlier rows or other columns"
                )
        return reasons

    def moments(
        self, fitted: Fitted, data: Data, family: str = EXACT
    ) -> dict[str, tuple[Array, Array]]:
        """Means and sds (rows, ·) of the states and the signal C x + c under a family of q, and of
        each row given those before it. They include the fit's uncertainty about θ."""
        count = int(np.clip(_WORK / (5 * self.work(data)), 10, _DRAWS))
        draws, parts = fitted.draws(count, np.random.default_rng(0)), []
        size = batch_size(draws)
        # A q with separate coordinates has its own axes, which no rotation may change.
        place = self.system if not LINKS.get(family, (True, True))[1] else self.shown_system
        systems = [place(take(draws, slice(i, i + 1))) for i in range(size)]
        for span in self.spans(data, 2**16):
            series = self.shard(data, span).encoded
            mean, variance = posteriors.row_moments(systems[0], series, family)
            for seen, system in enumerate(systems[1:], start=2):
                own, spread = posteriors.row_moments(system, series, family)
                variance += spread + (own - mean) ** 2 * (1 - 1 / seen)
                mean += (own - mean) / seen
            parts.append((mean, np.sqrt(np.maximum(variance / size, 0))))
        cuts = [self.dimension, self.dimension + self.width]
        means, sds = (
            np.split(np.concatenate(part), cuts, axis=1) for part in zip(*parts, strict=True)
        )
        return dict(zip(("state", "signal", "forecast"), zip(means, sds, strict=True), strict=True))

    def predict(self, fitted: Fitted, data: Data) -> Parameters:
        results: Parameters = {}
        for name, (mean, sd) in self.moments(fitted, data).items():
            results |= {name: mean, f"{name}_sd": sd}
        return results | {"log_density": fitted.average(data)}

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        system = System(*(each[0] for each in self.shown_system(take(points, slice(1)))))
        edges = np.cumsum([0, *lengths])

        def normal(mean: Array, covariance: Array, count: int) -> Array:
            root = np.linalg.cholesky(covariance) if covariance.any() else covariance
            return mean + rng.standard_normal((count, len(mean))) @ root.T

        states = normal(system.drift, system.state_covariance, edges[-1])
        states[edges[:-1]] = normal(system.initial_mean, system.initial_covariance, len(lengths))
        paths.walk(system.transition, states, posteriors.links(edges))
        if not np.isfinite(states).all():
            raise InputError(
                "the transition is explosive, and the states overflow; draw fewer rows"
            )
        noise = rng.normal(0, np.sqrt(system.observation_variances), (len(states), self.width))
        return states, system.offsets + states @ system.loadings.T + noise
